package ascend

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/sirupsen/logrus"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
	"github.com/berth/berth/test/apitest"
)

const (
	res910   framework.ResourceName = "huawei.com/Ascend910"
	res310P  framework.ResourceName = "huawei.com/Ascend310P"
	resA5    framework.ResourceName = "huawei.com/npu"
	resCores framework.ResourceName = "huawei.com/npu-core"

	nodeName = "node-1"
	// patience bounds every wait. A passing test needs a fraction of it.
	patience = 60 * time.Second
	// never is a period so long that only events can explain a change.
	never = time.Hour
)

// The codes of faultTable.
const (
	codeHarmless    ascend.FaultCode = 0xA0000001
	codeRestart     ascend.FaultCode = 0xA0000002
	codePreSeparate ascend.FaultCode = 0xA0000003
	codeSeparate    ascend.FaultCode = 0xA0000004
	codeRequest     ascend.FaultCode = 0xA0000005
	codeSubHealth   ascend.FaultCode = 0xA0000006
)

const faultTable = `{"NotHandleFaultCodes":["A0000001","81078603"],"RestartNPUCodes":["A0000002","40F84E00"],"PreSeparateNPUCodes":["A0000003"],
	"SeparateNPUCodes":["A0000004","80E18402"],"RestartRequestCodes":["A0000005"],"SubHealthFaultCodes":["A0000006"]}`

// rig is a node: simulated chips, a kubelet stand-in, perhaps an API server, and
// the plugin, which can be stopped and started.
type rig struct {
	t       *testing.T
	root    string
	chips   *sim.Driver
	kubelet *kubelettest.Kubelet
	api     *apitest.Server
	opts    Options
	logs    *logBuffer
	// stop ends the running plugin, and does nothing if there is none.
	stop func()
	// wrap, if set, comes between the plugin and the chips.
	wrap func(ascend.Driver) ascend.Driver
	uids int
}

// newRig makes a node without starting its plugin.
func newRig(t *testing.T, profile string) *rig {
	t.Helper()
	chips, err := sim.New(profile)
	must(t, err)
	return newRigOn(t, chips)
}

func newRigOn(t *testing.T, chips *sim.Driver) *rig {
	t.Helper()
	root, err := os.MkdirTemp("", "rig") // Sockets need a short path.
	must(t, err)
	r := &rig{t: t, root: root, chips: chips, logs: &logBuffer{}, stop: func() {}}
	log := logrus.New()
	log.SetOutput(r.logs)
	log.SetFormatter(&logrus.TextFormatter{TimestampFormat: time.StampMilli, DisableQuote: true})
	r.opts = Options{
		PluginDir: r.path("plugins"), PodResourcesSocket: r.path("pods/kubelet.sock"), StateDir: r.path("state"),
		HostRoot: r.path("host"), ConfigDir: r.path("config"), CDIDir: r.path("cdi"),
		AscendRuntime: true, Period: 50 * time.Millisecond, Log: log, beat: time.Millisecond,
	}
	r.write("config/faultCode.json", faultTable)
	r.kubelet, err = kubelettest.Start(kubelettest.Config{PluginDir: r.opts.PluginDir, PodResourcesSocket: r.opts.PodResourcesSocket})
	must(t, err)
	// On a real node the kubelet always has the plugin's own pod.
	_, err = r.kubelet.Admit(t.Context(), kubelettest.Pod{Namespace: "kube-system", Name: "plugin", Containers: []kubelettest.Container{{Name: "main"}}})
	must(t, err)
	t.Cleanup(func() {
		r.stop()
		r.kubelet.Stop()
		if overlaps := chips.Overlaps() + r.kubelet.Overlaps(); overlaps > 0 {
			t.Errorf("%d driver calls or registrations overlapped", overlaps)
		}
		if t.Failed() {
			t.Logf("the plugin's log:\n%s", r.logs.tail(60))
		}
		must(t, os.RemoveAll(root))
	})
	return r
}

func (r *rig) path(name string) string { return filepath.Join(r.root, name) }

// write replaces a file in one step.
func (r *rig) write(name, text string) {
	r.t.Helper()
	must(r.t, os.MkdirAll(filepath.Dir(r.path(name)), 0o755))
	must(r.t, os.WriteFile(r.path("staged"), []byte(text), 0o755))
	must(r.t, os.Rename(r.path("staged"), r.path(name)))
}

func (r *rig) devices(names ...string) {
	for _, name := range names {
		r.write("host/dev/"+name, "")
	}
}

// launch starts the plugin, and start also waits until it serves a resource.
func (r *rig) launch() {
	ctx, cancel := context.WithCancel(context.Background())
	driver, opts, done := ascend.Driver(r.chips.Attach()), r.opts, make(chan error, 1)
	if r.wrap != nil {
		driver = r.wrap(driver)
	}
	go func() { done <- Run(ctx, driver, opts) }()
	r.stop = sync.OnceFunc(func() {
		cancel()
		if err := errors.Join(<-done, driver.Close()); err != nil {
			r.t.Errorf("Run: %v", err)
		}
	})
}

func (r *rig) start(resource framework.ResourceName) kubelettest.List {
	r.t.Helper()
	r.launch()
	return r.list(resource, nil)
}

func (r *rig) restart(resource framework.ResourceName) kubelettest.List {
	r.t.Helper()
	r.halt(resource)
	return r.start(resource)
}

func (r *rig) halt(resource framework.ResourceName) {
	r.t.Helper()
	r.stop()
	must(r.t, r.kubelet.AwaitGone(r.ctx(), resource))
}

// crash stops the plugin and loses what it had not yet saved.
func (r *rig) crash(resource framework.ResourceName) {
	r.t.Helper()
	saved, err := os.ReadFile(r.path("state/state.json"))
	r.halt(resource)
	if errors.Is(err, fs.ErrNotExist) {
		must(r.t, os.RemoveAll(r.path("state/state.json")))
	} else {
		r.write("state/state.json", string(saved))
	}
}

func (r *rig) awaitSaved(text string) {
	r.t.Helper()
	r.eventually("the state file to have "+text, func() bool {
		saved, _ := os.ReadFile(r.path("state/state.json"))
		return bytes.Contains(saved, []byte(text))
	})
}

// refused runs a plugin that must not start.
func (r *rig) refused(want string) {
	r.t.Helper()
	wantError(r.t, Run(r.ctx(), r.chips, r.opts), want)
}

func (r *rig) ctx() context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	r.t.Cleanup(cancel)
	return ctx
}

func (r *rig) list(resource framework.ResourceName, ok func(kubelettest.List) bool) kubelettest.List {
	r.t.Helper()
	list, err := r.kubelet.AwaitList(r.ctx(), resource, ok)
	if err != nil {
		r.t.Fatalf("waiting for a list of %s: %v; the kubelet has %+v", resource, err, r.kubelet.Lists())
	}
	return list
}

// awaitUnhealthy waits until exactly these IDs are unhealthy.
func (r *rig) awaitUnhealthy(resource framework.ResourceName, want ...framework.DeviceID) {
	r.t.Helper()
	slices.Sort(want)
	r.list(resource, func(l kubelettest.List) bool { return slices.Equal(unhealthy(l), want) })
}

func unhealthy(l kubelettest.List) []framework.DeviceID {
	var ids []framework.DeviceID
	for _, device := range l.Devices {
		if !device.Healthy {
			ids = append(ids, device.ID)
		}
	}
	slices.Sort(ids)
	return ids
}

func idsOf(l kubelettest.List) []framework.DeviceID {
	var ids []framework.DeviceID
	for _, device := range l.Devices {
		ids = append(ids, device.ID)
	}
	return ids
}

// named gives the IDs "<prefix><n>".
func named(prefix string, numbers ...int) []framework.DeviceID {
	var ids []framework.DeviceID
	for _, n := range numbers {
		ids = append(ids, framework.DeviceID(fmt.Sprint(prefix, n)))
	}
	return ids
}

func ids910(numbers ...int) []framework.DeviceID { return named("Ascend910-", numbers...) }

func (r *rig) raise(chip ascend.PhysicalID, code ascend.FaultCode) {
	r.chips.Raise(chip, sim.Fault{Code: code, Severity: ascend.SeverityCritical})
}

func (r *rig) allocate(resource framework.ResourceName, ids ...framework.DeviceID) framework.Allocation {
	r.t.Helper()
	allocation, err := r.kubelet.Allocate(r.ctx(), resource, ids...)
	must(r.t, err)
	return allocation
}

func (r *rig) eventually(what string, ok func() bool) {
	r.t.Helper()
	tick, limit := time.NewTicker(2*time.Millisecond), time.After(patience)
	defer tick.Stop()
	for !ok() {
		select {
		case <-tick.C:
		case <-limit:
			r.t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// rounds waits until the plugin has polled all chips n more times.
func (r *rig) rounds(n int) {
	r.t.Helper()
	want := r.chips.Calls(sim.CallHealth) + n*len(r.chips.Profile().Chips)
	r.eventually("more polls", func() bool { return r.chips.Calls(sim.CallHealth) >= want })
}

func (r *rig) awaitLog(text string) {
	r.t.Helper()
	r.eventually("the log to say "+text, func() bool { return r.logs.count(text) > 0 })
}

type logBuffer struct {
	mu    sync.Mutex
	lines []string
}

func (b *logBuffer) Write(line []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.lines = append(b.lines, string(line))
	return len(line), nil
}

func (b *logBuffer) count(text string) (n int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, line := range b.lines {
		if strings.Contains(line, text) {
			n++
		}
	}
	return n
}

func (b *logBuffer) tail(n int) string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.Join(b.lines[max(0, len(b.lines)-n):], "")
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want one with %q", err, text)
	}
}

func visible(a framework.Allocation) string { return a.Env["ASCEND_VISIBLE_DEVICES"] }

func hostPaths(a framework.Allocation) string {
	var names []string
	for _, node := range a.DeviceNodes {
		names = append(names, strings.TrimPrefix(node.HostPath, "/dev/"))
	}
	return strings.Join(names, " ")
}

func sortedKeys[K ~string, V any](m map[K]V) []K { return slices.Sorted(maps.Keys(m)) }

// sample reads what MindCluster's own plugin was seen to publish.
func sample[T any](t *testing.T, name string) (value T) {
	t.Helper()
	text, err := os.ReadFile("../../../shared/samples/observed/" + name)
	if errors.Is(err, fs.ErrNotExist) {
		t.Skip("the observed samples are absent")
	}
	must(t, errors.Join(err, json.Unmarshal(text, &value)))
	return value
}
