package ascend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/inject"
	"github.com/berth/berth/vendors/ascend/internal/mirror"
	"github.com/berth/berth/vendors/ascend/internal/node"
	"github.com/berth/berth/vendors/ascend/internal/statefile"
	"github.com/berth/berth/vendors/ascend/internal/status"
)

const (
	// callTimeout leaves an Allocate time to find its pod, wait for an old vNPU
	// to go and create a new one.
	callTimeout = 20 * time.Second
	// startRetry is the longest pause between tries of a driver that is not ready.
	startRetry = 10 * time.Second
)

// Run serves the driver's chips until ctx ends, and then returns nil. It first
// waits for any other Ascend plugin to leave the node, and returns an error if
// MindCluster's comes back. It does not close the driver.
func Run(ctx context.Context, driver ascend.Driver, opts Options) error {
	err := run(ctx, driver, opts.withDefaults())
	if ctx.Err() != nil {
		return nil
	}
	return err
}

func run(ctx context.Context, driver ascend.Driver, opts Options) error {
	file := statefile.New[node.Saved](opts.StateDir)
	defer file.Close()
	owner := ascend.NewOwner(driver)
	defer owner.Close()
	m := newMonitor(driver, owner, opts)
	servers := newServers(ctx, m)
	defer servers.close()
	serving := framework.Config{PluginDir: opts.PluginDir, Log: opts.Log, CallTimeout: callTimeout, Reregister: opts.Reregister, Observer: m}

	servers.openPorts()
	if err := file.Lock(ctx, func() { opts.Log.Info("Waiting for another instance of this plugin to exit") }); err != nil && ctx.Err() == nil {
		opts.Log.WithError(err).Warn("Going on without the lock of the state folder")
	}
	servers.openSocket()
	if err := awaitTurn(ctx, serving); err != nil {
		return err
	}

	m.enter(status.Starting, "")
	opts.waiting = m.awaitDriver
	config, mode, err := survey(ctx, owner, opts)
	if err != nil {
		return err
	}
	injector, err := newInjector(config.Inventory, opts)
	if err != nil {
		return err
	}
	config.File = file
	// The host's tool knows nothing of simulated chips.
	config.NoLinkTool = m.simulator != nil && opts.HostRoot == "/"
	n, err := node.New(config)
	if err != nil {
		return err
	}
	m.watch(n)

	// The node outlives the servers, so that their last allocation is saved.
	nodeCtx, stopNode := context.WithCancel(context.WithoutCancel(ctx))
	var tasks sync.WaitGroup
	defer tasks.Wait()
	defer stopNode()
	p := &plugin{node: n, injector: injector, log: opts.Log}
	tasks.Go(func() { n.Run(nodeCtx) })
	tasks.Go(func() { p.followHost(nodeCtx, opts.Period) })
	tasks.Go(func() { mirror.Run(nodeCtx, n, opts.HostRoot, opts.PodResourcesSocket, opts.Log) })
	ctx, giveWay := context.WithCancelCause(ctx)
	defer giveWay(nil)
	tasks.Go(func() {
		looked := time.Now()
		n.Watch(nodeCtx, func(*node.State) {
			if time.Since(looked) < opts.Period/2 {
				return
			}
			if looked = time.Now(); rivalAnswers(opts.PluginDir) {
				stopNode()
				giveWay(errors.New("MindCluster's plugin has come back to this node, and two plugins must not manage its chips"))
			}
		})
	})
	return cmp.Or(framework.Run(ctx, mode.strategy(p), serving), context.Cause(ctx))
}

// rivalSockets are the patterns of the sockets of MindCluster's plugin.
func rivalSockets() []string { return []string{"Ascend[39]10*", "npu", "npu-core", "davinci-mini"} }

// awaitTurn waits while MindCluster's plugin answers on any of its sockets.
func awaitTurn(ctx context.Context, config framework.Config) error {
	return framework.AwaitTurn(ctx, config, rivalSockets()...)
}

// rivalAnswers reports whether awaitTurn would wait.
func rivalAnswers(pluginDir string) bool {
	impatient, cancel := context.WithCancel(context.Background())
	cancel()
	quiet := logrus.New()
	quiet.SetLevel(logrus.ErrorLevel)
	return errors.Is(awaitTurn(impatient, framework.Config{PluginDir: pluginDir, Log: quiet}), context.Canceled)
}

// survey finds the chips, and describes the node that the options make of them.
func survey(ctx context.Context, owner *ascend.Owner, opts Options) (node.Config, mode, error) {
	scanner := ascend.NewScanner(owner)
	inventory, err := discover(ctx, scanner, opts)
	if err != nil {
		return node.Config{}, mode{}, err
	}
	names := nameDevices(inventory.Family, opts)
	mode, err := chooseMode(inventory, names, opts)
	return node.Config{
		Owner: owner, Scanner: scanner, Inventory: inventory, Names: names, Mode: mode,
		Cluster:   cluster.Config{Kubeconfig: opts.Kubeconfig, Node: opts.NodeName, Pod: opts.PodName, SlowNode: opts.SlowNode},
		PluginDir: opts.PluginDir, PodResourcesSocket: opts.PodResourcesSocket,
		HostRoot: opts.HostRoot, TableDir: opts.ConfigDir, RASDir: opts.RASDir,
		Period: opts.Period, Volcano: opts.Volcano, DynamicVNPU: opts.DynamicVNPU,
		AutoStowing: !opts.HoldRecovered, LinkDownTimeout: opts.LinkDownTimeout, NUMAHints: opts.NUMAHints,
		EIDLayout: opts.EIDLayout, DPUWithdraw: opts.DPUWithdraw, SingleDie: opts.SingleDie, Log: opts.Log,
		Reset: node.ResetConfig{Enabled: opts.HotReset, Delay: opts.ResetDelay, RescanDelay: opts.RescanDelay, Beat: cmp.Or(opts.beat, time.Second)},
	}, mode, err
}

// discover waits for the driver to list a chip. Chips that are still missing
// then are picked up later, so that one slow card keeps no other from its pods.
func discover(ctx context.Context, scanner *ascend.Scanner, opts Options) (ascend.Inventory, error) {
	deadline := time.Now().Add(opts.StartTimeout)
	logged := ""
	for pause := 100 * time.Millisecond; ; pause = min(2*pause, startRetry) {
		inventory, err := scanner.Scan(ctx, time.Now())
		if err == nil {
			opts.Log.WithFields(logrus.Fields{"family": inventory.Family, "chips": len(inventory.Chips), "driver": inventory.DriverVersion}).
				Info("Found Ascend chips")
			return inventory, nil
		}
		if !opts.WaitForNPUs {
			if pause = min(pause, time.Until(deadline)); pause <= 0 {
				return inventory, fmt.Errorf("after %v: %w", opts.StartTimeout, err)
			}
		}
		if opts.waiting != nil {
			opts.waiting(err)
		}
		if err.Error() != logged {
			logged = err.Error()
			opts.Log.WithError(err).Warn("Waiting for the driver")
		}
		select {
		case <-ctx.Done():
			return inventory, ctx.Err()
		case <-time.After(pause):
		}
	}
}

func nameDevices(family ascend.Family, opts Options) ascend.Names {
	names := ascend.NamesOf(family)
	if opts.FusionDirector {
		names = names.ForFusionDirector()
	}
	path := filepath.Join(opts.ConfigDir, "deviceNameCustomization.json")
	file, err := os.Open(path)
	if err == nil {
		defer file.Close()
		names, err = names.Customised(file)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		opts.Log.WithError(err).Errorf("Using the standard names, since %s cannot be used", path)
	}
	return names
}

func newInjector(inventory ascend.Inventory, opts Options) (*inject.Injector, error) {
	method, why := inject.Method(opts.Inject), "it was asked for"
	if method == inject.Auto {
		method, why = inject.Choose(inventory, opts.AscendRuntime, opts.MixedInsert)
	}
	opts.Log.Infof("Containers get their chips by %q, because %s", method, why)
	if opts.MountDriver && method == inject.Env {
		opts.Log.Warn("--mount-driver has no effect: the Ascend Docker Runtime mounts the driver")
	}
	return inject.New(opts.injection(method), inventory)
}
