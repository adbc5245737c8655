package skeleton_test

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/conformance"
	"github.com/berth/berth/vendors/skeleton"
)

func TestConformance(t *testing.T) {
	// A link to /dev/null is a device node that any user can make.
	dev := t.TempDir()
	for _, name := range []string{"accel0", "accel1"} {
		if err := os.Symlink(os.DevNull, filepath.Join(dev, name)); err != nil {
			t.Fatal(err)
		}
	}
	strategy := skeleton.Strategy{Resource: "example.com/accel", Glob: dev + "/*", Interval: 5 * time.Millisecond}

	conformance.Run(t, conformance.Plugin{
		Start: func(ctx context.Context, dirs conformance.Dirs) error {
			return framework.Run(ctx, strategy, framework.Config{PluginDir: dirs.PluginDir})
		},
		RaiseFault: func(_ context.Context, _ framework.ResourceName, id framework.DeviceID) error {
			return os.Remove(string(id))
		},
		ClearFault: func(_ context.Context, _ framework.ResourceName, id framework.DeviceID) error {
			return os.Symlink(os.DevNull, string(id))
		},
	})
}
