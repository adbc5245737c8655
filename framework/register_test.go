package framework_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
)

func TestRegistersAgainOnAFreshSocket(t *testing.T) {
	upsets := map[string]func(n *node, socket string, hup chan struct{}){
		"kubelet restart": func(n *node, _ string, _ chan struct{}) { check(n.t, n.Restart()) },
		"closed stream":   func(n *node, _ string, _ chan struct{}) { check(n.t, n.CloseStream(accel)) },
		"deleted socket":  func(n *node, socket string, _ chan struct{}) { check(n.t, os.Remove(socket)) },
		"request":         func(_ *node, _ string, hup chan struct{}) { hup <- struct{}{} },
	}
	for name, upset := range upsets {
		for label, version := range map[string]kubelettest.Version{"1.34": kubelettest.V134, "1.37": kubelettest.V137} {
			t.Run(name+" on "+label, func(t *testing.T) {
				const rounds = 20
				n, hup := emptyNode(t), make(chan struct{})
				n.cfg.Reregister = hup
				n.startKubelet(version)
				n.run(newVendor(devices(accel, 2)))
				l, used := n.await(accel, 2), map[string]bool{}
				for range rounds {
					old := n.socketOf(l)
					used[old] = true
					upset(n, old, hup)
					l = n.awaitNext(l)
					if used[n.socketOf(l)] || exists(old) {
						t.Fatalf("registered on %s after %s, which exists: %v", n.socketOf(l), old, exists(old))
					}
				}
				if got := len(n.Registrations()); got != rounds+1 {
					t.Errorf("got %d registrations, want %d", got, rounds+1)
				}
				n.noOverlaps()
			})
		}
	}
}

func TestSocketIsPrivateAndGoneAfterRun(t *testing.T) {
	n := newNode(t)
	r := devices(accel, 1)
	r.Socket = strings.Repeat("é", 100)
	plugin := n.run(newVendor(r))
	socket := n.socketOf(n.await(accel, 1))
	info, err := os.Lstat(socket)
	check(t, err)
	if info.Mode() != fs.ModeSocket|0o600 || !strings.HasPrefix(filepath.Base(socket), "ééé") {
		t.Errorf("%s has mode %v", socket, info.Mode())
	}
	check(t, plugin.stop())
	check(t, n.AwaitGone(n.ctx, accel))
	if exists(socket) {
		t.Error("the socket is still there")
	}
	if err := n.Registrations()[0].StreamErr; !errors.Is(err, io.EOF) {
		t.Errorf("the stream ended with %v", err)
	}
}

func TestRemovesOnlyItsOwnDeadSockets(t *testing.T) {
	n := newNode(t)
	first := n.run(newVendor(devices(accel, 1), devices(other, 1)))
	ours, theirs := filepath.Base(n.socketOf(n.await(accel, 1))), filepath.Base(n.socketOf(n.await(other, 1)))
	check(t, first.stop())
	for _, name := range []string{ours, theirs, "accel.sock"} {
		n.listen(name)()
	}
	file := ours[:len(ours)-len("12345678.sock")] + "00000000.sock"
	check(t, os.WriteFile(n.path(file), nil, 0o600))

	n.run(newVendor(devices(accel, 2)))
	n.await(accel, 2)
	for name, want := range map[string]bool{ours: false, theirs: true, "accel.sock": true, file: true} {
		if exists(n.path(name)) != want {
			t.Errorf("%s exists: got %v, want %v", name, !want, want)
		}
	}
}

func TestFolderThatComesLateOrIsRecreated(t *testing.T) {
	n := emptyNode(t)
	plugin := n.run(newVendor(devices(accel, 2)))
	plugin.awaitLog("no such file")
	for range 2 {
		n.startKubelet(kubelettest.V134)
		l := n.await(accel, 2)
		check(t, os.Remove(n.socketOf(l))) // Only a watch on this very folder sees it.
		n.awaitNext(l)
		n.Stop()
		eventually(t, "the folder to go", func() bool { return os.RemoveAll(n.cfg.PluginDir) == nil })
	}
}

func TestMountOfADeletedFolderEndsRun(t *testing.T) {
	n := newNode(t)
	dir, err := os.Open(n.cfg.PluginDir)
	check(t, err)
	defer dir.Close()
	n.Stop()
	check(t, os.RemoveAll(n.cfg.PluginDir))
	n.cfg.PluginDir = fmt.Sprint("/proc/self/fd/", dir.Fd()) // Like a mount, it keeps the old folder.
	wantError(t, n.run(newVendor(devices(accel, 1))).wait(), "deleted folder")
}

func TestPollingCoversLostEvents(t *testing.T) {
	n := newNode(t)
	n.cfg = n.cfg.With(framework.Timing{NoEvents: true, Poll: 20 * time.Millisecond})
	n.run(newVendor(devices(accel, 2)))
	l := n.await(accel, 2)
	check(t, os.Remove(n.socketOf(l)))
	l = n.awaitNext(l)
	check(t, n.Restart())
	n.awaitNext(l)
}

func TestKeepsAStreamThatItCouldNotReplace(t *testing.T) {
	n, hup := newNode(t), make(chan struct{})
	n.cfg.Reregister = hup
	v := newVendor(devices(accel, 2))
	n.run(v)
	socket := n.socketOf(n.await(accel, 2))
	check(t, errors.Join(os.Remove(n.path("kubelet.sock")), os.Remove(socket)))
	hup <- struct{}{}
	close(hup)
	n.staysAt(1)
	v.publish(devices(accel, 3))
	n.await(accel, 3)
}

func TestOutlastsAKubeletThatRefuses(t *testing.T) {
	n := newNode(t)
	check(t, n.SetFaults(kubelettest.Faults{RefuseRegister: true}))
	plugin := n.run(newVendor(devices(accel, 2)))
	plugin.awaitLog("told to refuse")
	check(t, n.SetFaults(kubelettest.Faults{}))
	n.await(accel, 2)
}

func TestRegisterWithoutAStreamIsRepeated(t *testing.T) {
	for name, timing := range map[string]framework.Timing{
		"after a deadline":        {Poll: time.Hour, Register: 200 * time.Millisecond},
		"after a kubelet restart": {Poll: time.Hour, Register: time.Hour},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.cfg = n.cfg.With(timing)
			check(t, n.SetFaults(kubelettest.Faults{NoStream: true}))
			n.run(newVendor(devices(accel, 2)))
			_, err := n.AwaitRegistrations(n.ctx, 1)
			check(t, errors.Join(err, n.SetFaults(kubelettest.Faults{})))
			if timing.Register == time.Hour {
				check(t, n.Restart())
			}
			n.await(accel, 2)
		})
	}
}

func TestRegisterHasADeadline(t *testing.T) {
	n := emptyNode(t)
	n.cfg = n.cfg.With(framework.Timing{Register: 10 * time.Millisecond})
	check(t, os.Mkdir(n.cfg.PluginDir, 0o700))
	mute, err := net.Listen("unix", n.path("kubelet.sock"))
	check(t, err)
	defer mute.Close()
	n.run(newVendor(devices(accel, 1))).awaitLog("no stream within")
}

func TestDistrustsFilesOfOtherUsers(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can give a file away")
	}
	for _, name := range []string{".", "kubelet.sock"} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			check(t, os.Chown(n.path(name), 12345, 0))
			n.run(newVendor(devices(accel, 1))).awaitLog("belongs to user 12345")
			if got := n.Registrations(); len(got) != 0 {
				t.Fatalf("registered: %+v", got)
			}
			check(t, os.Chown(n.path(name), 0, 0))
			n.await(accel, 1)
		})
	}
}

func TestAToolsStreamLeavesTheRegistrationAlone(t *testing.T) {
	n := newNode(t)
	n.run(newVendor(devices(accel, 2)))
	tool, conn := n.dial(n.socketOf(n.await(accel, 2)))
	_, err := tool.GetDevicePluginOptions(n.ctx, &pluginapi.Empty{})
	check(t, err)
	stream, err := tool.ListAndWatch(n.ctx, &pluginapi.Empty{})
	check(t, err)
	if list, err := stream.Recv(); len(list.GetDevices()) != 2 {
		t.Fatalf("the tool got %v, %v", list, err)
	}
	conn.Close()
	n.staysAt(1)
}

func TestRefusesConnectionsPastTheLimit(t *testing.T) {
	n := newNode(t)
	plugin := n.run(newVendor(devices(accel, 2)))
	socket := n.socketOf(n.await(accel, 2))
	// The server speaks first, so a byte means that the connection was admitted.
	connect := func() (net.Conn, error) {
		c, err := net.Dial("unix", socket)
		check(t, err)
		t.Cleanup(func() { _ = c.Close() })
		check(t, c.SetDeadline(time.Now().Add(30*time.Second)))
		_, err = c.Read(make([]byte, 1))
		return c, err
	}
	var last net.Conn
	for range 63 { // The kubelet has one.
		var err error
		last, err = connect()
		check(t, err)
	}
	if _, err := connect(); !errors.Is(err, io.EOF) {
		t.Fatalf("connection 65 got %v, want EOF", err)
	}
	_, err := n.Allocate(n.ctx, accel, "d0")
	check(t, errors.Join(err, last.Close()))
	eventually(t, "a free slot", func() bool { _, err := connect(); return err == nil })

	check(t, plugin.stop())
	if n.ctx.Err() != nil {
		t.Error("silent clients held up the shutdown")
	}
}

type watchFunc func(context.Context) error

func (f watchFunc) Watch(ctx context.Context, _ func([]framework.Resource)) error { return f(ctx) }

func (watchFunc) Allocate(context.Context, framework.Request) (framework.Allocation, error) {
	return framework.Allocation{}, nil
}

func TestWatchThatEndsEarlyEndsRun(t *testing.T) {
	for want, watch := range map[string]watchFunc{
		"no driver":      func(context.Context) error { return errors.New("no driver") },
		"returned early": func(context.Context) error { return nil },
		"oops":           func(context.Context) error { panic("oops") },
	} {
		wantError(t, emptyNode(t).run(watch).wait(), want)
	}
	check(t, emptyNode(t).run(watchFunc(func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() })).stop())
}

func TestUnusableConfigEndsRun(t *testing.T) {
	n := emptyNode(t)
	n.cfg.CallTimeout = -1
	wantError(t, n.run(newVendor()).wait(), "negative")
	n.cfg = framework.Config{PluginDir: n.path(strings.Repeat("x", 90))}
	wantError(t, n.run(newVendor()).wait(), "108 bytes")
}
