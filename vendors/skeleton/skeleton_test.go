package skeleton_test

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
	"github.com/berth/berth/vendors/skeleton"
)

func TestFollowsNodesInAFolderThatComesAndGoes(t *testing.T) {
	const resource = "example.com/accel"
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	plugins, err := os.MkdirTemp("", "skeleton")
	must(err)
	defer os.RemoveAll(plugins)
	kubelet, err := kubelettest.Start(kubelettest.Config{PluginDir: plugins})
	must(err)
	defer kubelet.Stop()

	dev := filepath.Join(t.TempDir(), "accel")
	a, b := filepath.Join(dev, "a"), filepath.Join(dev, "b b")
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	done := make(chan error)
	go func() {
		done <- framework.Run(ctx, skeleton.Strategy{Resource: resource, Glob: dev + "/*", Interval: time.Millisecond}, framework.Config{PluginDir: plugins})
	}()
	defer func() { stop(); must(<-done) }()
	expect := func(listed int, healthy ...string) {
		t.Helper()
		_, err := kubelet.AwaitList(ctx, resource, func(l kubelettest.List) bool {
			return len(l.Devices) == listed && slices.EqualFunc(l.Healthy(), healthy, func(id framework.DeviceID, path string) bool { return string(id) == path })
		})
		must(err)
	}

	expect(0)
	must(os.MkdirAll(filepath.Join(dev, "by-id"), 0o700))
	must(os.WriteFile(filepath.Join(dev, "plain-file"), nil, 0o600))
	must(os.Symlink(os.DevNull, b))
	expect(1, b)
	must(os.Symlink(os.DevNull, a))
	expect(2, a, b)

	got, err := kubelet.Allocate(ctx, resource, framework.DeviceID(b))
	must(err)
	if want := []framework.DeviceNode{{HostPath: b, ContainerPath: b, Permissions: "rw"}}; !slices.Equal(got.DeviceNodes, want) {
		t.Errorf("allocated %v, want %v", got.DeviceNodes, want)
	}

	must(os.RemoveAll(dev))
	expect(2)
	if _, err := kubelet.Allocate(ctx, resource, framework.DeviceID(a)); err == nil || !strings.Contains(err.Error(), a) {
		t.Errorf("allocating a vanished node gave %v, want an error that names it", err)
	}
	must(os.Mkdir(dev, 0o700))
	must(os.Symlink(os.DevNull, a))
	expect(2, a)
}

func TestRefusesUnusableSettings(t *testing.T) {
	dir := t.TempDir()
	for cause, s := range map[string]skeleton.Strategy{
		`"accel/*"`:    {Glob: "accel/*", Interval: time.Second},
		"syntax error": {Glob: dir + "/[", Interval: time.Second},
		"and 0s":       {Glob: dir + "/*"},
	} {
		ctx, stop := context.WithCancel(t.Context())
		err := s.Watch(ctx, func([]framework.Resource) { stop() })
		stop()
		if err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%+v gave %v, want an error with %s", s, err, cause)
		}
	}
}
