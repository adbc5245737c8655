package framework_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sirupsen/logrus"
	logtest "github.com/sirupsen/logrus/hooks/test"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/internal/sock"
	"github.com/berth/berth/framework/kubelettest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	accel = framework.ResourceName("example.com/accel")
	other = framework.ResourceName("example.com/other")

	// quiet is how long a test watches for something that must not happen.
	quiet = 300 * time.Millisecond
)

type ids = []framework.DeviceID

// devices returns a resource with n healthy devices, d0 to dn-1.
func devices(name framework.ResourceName, n int) framework.Resource {
	r := framework.Resource{Name: name}
	for i := range n {
		r.Devices = append(r.Devices, framework.Device{ID: framework.DeviceID(fmt.Sprint("d", i)), Healthy: true})
	}
	return r
}

// bulky returns accel with n devices whose IDs have 63 characters.
func bulky(n int) framework.Resource {
	r := devices(accel, n)
	for i := range r.Devices {
		r.Devices[i].ID = framework.DeviceID(fmt.Sprintf("%063d", i))
	}
	return r
}

// vendor is a Strategy whose test does the publishing.
type vendor struct {
	first    []framework.Resource
	allocate func(context.Context, framework.Request) (framework.Allocation, error)
	watching chan struct{}
	sink     func([]framework.Resource)
}

func newVendor(first ...framework.Resource) *vendor {
	return &vendor{first: first, watching: make(chan struct{})}
}

func (v *vendor) Watch(ctx context.Context, publish func([]framework.Resource)) error {
	publish(v.first)
	v.sink = publish
	close(v.watching)
	<-ctx.Done()
	return nil
}

func (v *vendor) publish(all ...framework.Resource) {
	<-v.watching
	v.sink(all)
}

func (v *vendor) Allocate(ctx context.Context, r framework.Request) (framework.Allocation, error) {
	if v.allocate != nil {
		return v.allocate(ctx, r)
	}
	return framework.Allocation{}, nil
}

// node is a plugin folder, usually with a kubelet in it.
type node struct {
	*kubelettest.Kubelet
	t   testing.TB
	ctx context.Context
	cfg framework.Config
}

// emptyNode has neither a kubelet nor its folder yet. Polling is off, so a test
// passes only if events do the work.
func emptyNode(t testing.TB) *node {
	root, err := os.MkdirTemp("", "fw") // t.TempDir can be too long for sockets.
	check(t, err)
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	t.Cleanup(func() { cancel(); _ = os.RemoveAll(root) })
	cfg := framework.Config{PluginDir: filepath.Join(root, "plugins")}
	return &node{t: t, ctx: ctx, cfg: cfg.With(framework.Timing{Poll: time.Hour})}
}

func newNode(t testing.TB) *node {
	n := emptyNode(t)
	n.startKubelet(kubelettest.V134)
	return n
}

func (n *node) startKubelet(v kubelettest.Version) {
	k, err := kubelettest.Start(kubelettest.Config{PluginDir: n.cfg.PluginDir, Version: v})
	check(n.t, err)
	n.Kubelet = k
	n.t.Cleanup(k.Stop)
}

func (n *node) path(name string) string { return filepath.Join(n.cfg.PluginDir, name) }

// running is a Run in the background.
type running struct {
	t    testing.TB
	logs *logtest.Hook
	wait func() error
	stop func() error
}

func (n *node) run(s framework.Strategy) *running {
	cfg := n.cfg
	log, logs := logtest.NewNullLogger()
	cfg.Log = log
	ctx, cancel := context.WithCancel(n.ctx)
	done := make(chan error, 1)
	go func() { done <- framework.Run(ctx, s, cfg) }()
	r := &running{t: n.t, logs: logs, wait: sync.OnceValue(func() error { return <-done })}
	r.stop = func() error { cancel(); return r.wait() }
	n.t.Cleanup(func() { _ = r.stop() })
	return r
}

func (r *running) logged(text string) bool {
	return slices.ContainsFunc(r.logs.AllEntries(), func(e *logrus.Entry) bool {
		return strings.Contains(fmt.Sprint(e.Message, e.Data), text)
	})
}

func (r *running) awaitLog(text string) {
	r.t.Helper()
	eventually(r.t, "a log line with "+text, func() bool { return r.logged(text) })
}

// await returns the resource's list once it has that many healthy devices.
func (n *node) await(name framework.ResourceName, healthy int) kubelettest.List {
	n.t.Helper()
	l, err := n.AwaitList(n.ctx, name, func(l kubelettest.List) bool { return len(l.Healthy()) == healthy })
	check(n.t, err)
	return l
}

// awaitNext returns the first list of accel from a later registration than l's.
func (n *node) awaitNext(l kubelettest.List) kubelettest.List {
	n.t.Helper()
	next, err := n.AwaitList(n.ctx, accel, func(next kubelettest.List) bool { return next.Registration > l.Registration })
	check(n.t, err)
	return next
}

func (n *node) socketOf(l kubelettest.List) string { return n.Registrations()[l.Registration].Socket }

// staysAt fails unless the count of registrations is want, and remains so.
func (n *node) staysAt(want int) {
	n.t.Helper()
	ctx, cancel := context.WithTimeout(n.ctx, quiet)
	defer cancel()
	if all, _ := n.AwaitRegistrations(ctx, want+1); len(all) != want {
		n.t.Fatalf("got %d registrations, want %d: %+v", len(all), want, all)
	}
}

func (n *node) noOverlaps() {
	n.t.Helper()
	if got := n.Overlaps(); got != 0 {
		n.t.Errorf("%d registrations overlapped an open stream", got)
	}
}

// listen stands for another plugin. Closing it leaves a dead file, as a kill does.
func (n *node) listen(name string) (kill func()) {
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: n.path(name)})
	check(n.t, err)
	l.SetUnlinkOnClose(false)
	s := grpc.NewServer()
	var serving sync.WaitGroup
	serving.Go(func() { _ = s.Serve(l) })
	kill = func() { s.Stop(); serving.Wait() }
	n.t.Cleanup(kill)
	return kill
}

// dial connects as a debugging tool would.
func (n *node) dial(path string) (pluginapi.DevicePluginClient, *sock.Client) {
	conn, err := sock.Dial(path)
	check(n.t, err)
	n.t.Cleanup(conn.Close)
	return pluginapi.NewDevicePluginClient(conn), conn
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t testing.TB, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want one with %q", err, text)
	}
}

func eventually(t testing.TB, what string, ok func() bool) {
	t.Helper()
	for limit := time.Now().Add(30 * time.Second); !ok(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(limit) {
			t.Fatalf("timed out waiting for %s", what)
		}
	}
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
