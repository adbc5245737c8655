package kubelettest_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/berth/berth/framework/internal/sock"
	"github.com/berth/berth/framework/kubelettest"
)

func TestStartLeavesAnotherKubeletAlone(t *testing.T) {
	n := newNode(t, kubelettest.Config{})
	n.start("a.sock", &plugin{devices: eight()})
	_, err := kubelettest.Start(kubelettest.Config{PluginDir: n.cfg.PluginDir})
	wantError(t, err, "already answers")
	_, err = kubelettest.Start(kubelettest.Config{PluginDir: n.path("sub"), PodResourcesSocket: n.cfg.PodResourcesSocket})
	wantError(t, err, "already answers")
	_, err = kubelettest.Start(kubelettest.Config{})
	wantError(t, err, "needs a plugin folder")
	if !sock.Answers(n.path("a.sock")) || !sock.Answers(n.cfg.PodResourcesSocket) {
		t.Error("a refused Start removed a socket")
	}

	n.Stop()
	successor, err := kubelettest.Start(n.cfg)
	check(t, err)
	wantError(t, n.Restart(), "already answers")
	successor.Stop()

	foreign := `{"Data":{"PodDeviceEntries":null,"RegisteredDevices":{}},"Checksum":1234}`
	check(t, os.WriteFile(n.path("kubelet_internal_checkpoint"), []byte(foreign), 0o600))
	_, err = kubelettest.Start(n.cfg)
	wantError(t, err, "real kubelet")
}

func TestStopLeavesFilesAndRestartDeletesSockets(t *testing.T) {
	n := newNode(t, kubelettest.Config{})
	n.start("a.sock", &plugin{devices: eight()})
	check(t, os.WriteFile(n.path("plain"), nil, 0o600))
	n.Stop()
	if _, err := os.Stat(n.path("kubelet.sock")); err != nil || sock.Answers(n.path("kubelet.sock")) {
		t.Errorf("kubelet.sock is not a dead file: %v", err)
	}
	check(t, n.Restart())
	if _, err := os.Stat(n.path("a.sock")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the plugin's socket: %v", err)
	}
	_, err := os.Stat(n.path("plain"))
	check(t, err)
	if got := n.Lists(); len(got) != 0 {
		t.Errorf("remembered %v", got)
	}
}

func TestRegisterRefusals(t *testing.T) {
	n := newNode(t, kubelettest.Config{})
	n.serve("a.sock", &plugin{})
	wantError(t, n.register("v1alpha", "a.sock", accel), "not supported")
	for _, name := range []string{"accel", "kubernetes.io/accel", "example.com/a b", "requests.example.com/a"} {
		wantError(t, n.register(pluginapi.Version, "a.sock", name), "invalid")
	}
	wantError(t, n.register(pluginapi.Version, "../a.sock", accel), "not in the plugin folder")

	var cancel context.CancelFunc
	outer := n.ctx
	n.ctx, cancel = context.WithTimeout(outer, 500*time.Millisecond)
	defer cancel()
	wantError(t, n.register(pluginapi.Version, "nobody.sock", accel), "")
	all, err := n.AwaitRegistrations(outer, 7)
	check(t, err)
	wantError(t, all[6].Err, "failed to dial device plugin")
}

func TestOldStreamTakesTheNewOneWithItOn134(t *testing.T) {
	n := newNode(t, kubelettest.Config{})
	old := n.start("old.sock", &plugin{devices: eight(), onAllocate: func([]string) error { return errors.New("old") }})
	n.start("new.sock", &plugin{devices: eight()})
	_, err := n.Allocate(n.ctx, accel, "0")
	check(t, err)
	old.stop()
	check(t, n.AwaitGone(n.ctx, accel))
	if n.Overlaps() != 1 || len(n.Lists()) != 0 {
		t.Errorf("got %d overlaps and lists %v", n.Overlaps(), n.Lists())
	}
}

func TestPluginsCoexistUntilARefusalWedgesTheSocketOn137(t *testing.T) {
	n := newNode(t, kubelettest.Config{Version: kubelettest.V137})
	n.start("a.sock", &plugin{devices: eight()})
	n.start("b.sock", &plugin{devices: eight()})
	check(t, n.CloseStream(accel))
	_, err := n.Allocate(n.ctx, accel, "0")
	check(t, err)

	wantError(t, n.register(pluginapi.Version, "a.sock", accel), "already connected")
	check(t, n.CloseStream(accel))
	if len(n.Lists()[accel].Healthy()) != 8 {
		t.Error("the wedged resource lost its devices")
	}
	wantError(t, n.register(pluginapi.Version, "a.sock", accel), "already connected")
	check(t, n.Restart())
	n.start("a.sock", &plugin{devices: eight()})
}

func TestOversizedListEndsTheStream(t *testing.T) {
	n := newNode(t, kubelettest.Config{})
	p := &plugin{}
	for i := range 56000 {
		p.devices = append(p.devices, fmt.Sprintf("%063d", i))
	}
	n.serve("a.sock", p)
	check(t, n.register(pluginapi.Version, "a.sock", accel))
	check(t, n.AwaitGone(n.ctx, accel))
	if err := n.Registrations()[0].StreamErr; status.Code(err) != codes.ResourceExhausted {
		t.Errorf("the stream ended with %v", err)
	}
}
