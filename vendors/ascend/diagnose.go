package ascend

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/podresources"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/compare"
	"github.com/berth/berth/vendors/ascend/internal/doctor"
	"github.com/berth/berth/vendors/ascend/internal/inject"
	"github.com/berth/berth/vendors/ascend/internal/node"
	"github.com/berth/berth/vendors/ascend/internal/statefile"
)

// Doctor tells w what would keep a plugin with these options from serving the
// node, each time with a remedy, and fails if anything would. It changes nothing,
// and may run beside a plugin. It closes the driver that open returns.
func Doctor(ctx context.Context, w io.Writer, open func() (ascend.Driver, error), opts Options) error {
	opts = opts.withDefaults()
	var complaints complaints
	log := logrus.New()
	log.SetOutput(io.Discard)
	log.AddHook(&complaints)
	opts.Log = log
	config := doctor.Config{
		Volcano: opts.Volcano, AscendRuntime: opts.AscendRuntime, Rivals: rivalSockets(),
		Cluster:   cluster.Config{Kubeconfig: opts.Kubeconfig, Node: opts.NodeName, Log: log},
		PluginDir: opts.PluginDir, PodResourcesSocket: cmp.Or(opts.PodResourcesSocket, podresources.DefaultSocket),
		StateDir: opts.StateDir, TableDir: opts.ConfigDir,
		Inject: opts.injection(inject.Method(opts.Inject)),
	}
	driver, err := open()
	if config.LibraryErr = err; err != nil {
		return doctor.Run(ctx, w, config)
	}
	defer driver.Close()
	_, config.Simulated = driver.(*sim.Driver)
	if library, ok := driver.(interface{ Path() string }); ok {
		config.Library = library.Path()
	}
	config.Owner = ascend.NewOwner(driver)
	defer config.Owner.Close()

	found, mode, err := glance(ctx, config.Owner, opts)
	if found.Owner == nil {
		config.DriverErr = err
		return doctor.Run(ctx, w, config)
	}
	config.Inventory, config.Names, config.Mode, config.ModeErr, config.Complaints = found.Inventory, found.Names, mode, err, complaints
	switch mode.layout.(type) {
	case replicas, quotas:
		config.Sharing = true
	}
	if opts.Inject == InjectAuto {
		config.Inject.Method, _ = inject.Choose(found.Inventory, opts.AscendRuntime, opts.MixedInsert)
	}
	return doctor.Run(ctx, w, config)
}

// complaints is a hook that collects a log's warnings and errors.
type complaints []string

func (*complaints) Levels() []logrus.Level {
	return []logrus.Level{logrus.ErrorLevel, logrus.WarnLevel}
}

func (c *complaints) Fire(entry *logrus.Entry) error {
	text := entry.Message
	if err, ok := entry.Data[logrus.ErrorKey].(error); ok {
		text += ": " + err.Error()
	}
	*c = append(*c, text)
	return nil
}

// glance is survey with a single try of the driver.
func glance(ctx context.Context, owner *ascend.Owner, opts Options) (node.Config, mode, error) {
	opts.StartTimeout, opts.WaitForNPUs = time.Nanosecond, false
	config, mode, err := survey(ctx, owner, opts)
	if config.Owner == nil {
		err = cmp.Or(errors.Unwrap(err), err) // without how long it has waited
	}
	return config, mode, err
}

// Compare tells w how the devices, the ConfigMap and the node's metadata would
// change if a plugin with these options replaced the one that is serving. It fails
// on any difference that is not deliberate. It changes nothing, never talks to
// that plugin, and does not close the driver.
func Compare(ctx context.Context, w io.Writer, driver ascend.Driver, opts Options) error {
	opts = opts.withDefaults()
	owner := ascend.NewOwner(driver)
	defer owner.Close()
	config, mode, err := glance(ctx, owner, opts)
	if err != nil {
		return err
	}
	// Nothing can be loaded from below that path, or saved there.
	config.Preview, config.File = true, statefile.New[node.Saved](os.DevNull)
	n, err := node.New(config)
	if err != nil {
		return err
	}
	preview, err := n.Preview(ctx)
	if err != nil {
		return err
	}
	ours := mode.strategy(&plugin{node: n, log: opts.Log}).(interface {
		resources(*node.State) []framework.Resource
	}).resources(preview.State)
	socket := cmp.Or(opts.PodResourcesSocket, podresources.DefaultSocket)
	return compare.Print(w, compare.Devices(ctx, socket, ours, mode, preview.Found.Capacity), compare.ConfigMap(preview), compare.Node(preview))
}
