package ascend

import (
	"context"
	"io"
	"path/filepath"

	"github.com/sirupsen/logrus"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/vendors/ascend/internal/demo"
)

// Demo runs the plugin on a simulated node against a kubelet stand-in, and tells
// w what happens. It touches nothing outside a temporary folder.
func Demo(ctx context.Context, w io.Writer) error {
	return demo.Show(ctx, w, func(ctx context.Context, driver ascend.Driver, dirs demo.Dirs) error {
		log := logrus.New()
		log.SetLevel(logrus.ErrorLevel)
		return Run(ctx, driver, Options{
			PluginDir: dirs.Plugins, PodResourcesSocket: dirs.PodResources,
			HostRoot: dirs.Root, ConfigDir: filepath.Join(dirs.Root, "config"), Inject: InjectNodes, Log: log,
		})
	})
}
