// Command ascend-device-plugin is a Kubernetes device plugin for Huawei Ascend
// NPUs. It takes the flags of MindCluster's plugin, which it can replace.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/dcmi"
	"github.com/berth/berth/ascend/sim"
	plugin "github.com/berth/berth/vendors/ascend"
)

// version is set by the linker. Without that, Go's record of the build tells.
var version string

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT)
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	reregister := make(chan struct{})
	go func() {
		for range hangups {
			reregister <- struct{}{}
		}
	}()

	err := newApp(reregister).RunContext(ctx, os.Args)
	stop()
	if err == nil {
		return
	}
	fmt.Fprintln(os.Stderr, err)
	if errors.As(err, new(usageError)) {
		os.Exit(2)
	}
	os.Exit(1)
}

// usageError is a command line that cannot be used.
type usageError struct{ error }

func newApp(reregister <-chan struct{}) *cli.App {
	s := newSettings()
	onUsageError := func(_ *cli.Context, err error, _ bool) error {
		return usageError{errors.Join(append(s.problems, err)...)}
	}
	return &cli.App{
		Name:            "ascend-device-plugin",
		Usage:           "serve Huawei Ascend NPUs to Kubernetes",
		Flags:           s.flags(),
		HideHelpCommand: true,
		HideVersion:     true,
		OnUsageError:    onUsageError,
		ExitErrHandler:  func(*cli.Context, error) {},
		Commands: slices.Concat(controlCommands(s), diagnosisCommands(s), []*cli.Command{{
			Name:         "demo",
			Usage:        "run the plugin on a simulated node against a kubelet stand-in",
			OnUsageError: onUsageError,
			Action: func(c *cli.Context) error {
				if c.Args().Present() {
					return usageError{fmt.Errorf("demo takes no arguments, but got %q", c.Args().Slice())}
				}
				return plugin.Demo(c.Context, c.App.Writer)
			},
		}}),
		Action: func(c *cli.Context) error {
			if s.version {
				printVersion(c.App.Writer)
				return nil
			}
			if err := s.finish(c); err != nil {
				return usageError{err}
			}
			s.options.Reregister = reregister
			return serve(c, s)
		},
	}
}

func serve(c *cli.Context, s *settings) error {
	log, closeLog := newLogger(c.App.ErrWriter, s.log)
	defer closeLog()
	s.options.Log = log
	log.WithField("version", versionText()).Info("Starting")
	for _, note := range s.notes {
		log.Warn(note)
	}

	driver, err := openDriver(s)
	if err != nil && s.options.WaitForNPUs {
		driver, err = &lateDriver{open: func() (ascend.Driver, error) { return openDriver(s) }}, nil
	}
	if err == nil {
		defer driver.Close()
		err = plugin.Run(c.Context, driver, s.options)
	}
	if err != nil && s.log.file != "" {
		log.WithError(err).Error("Exiting")
	}
	return err
}

func openDriver(s *settings) (ascend.Driver, error) {
	if s.simulate != "" {
		return sim.New(s.simulate)
	}
	return dcmi.Open(s.options.HostRoot, filepath.SplitList(os.Getenv("LD_LIBRARY_PATH"))...)
}

func versionText() string {
	built := ""
	if info, ok := debug.ReadBuildInfo(); ok {
		built = info.Main.Version
	}
	machine := map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH]
	return fmt.Sprintf("%s_%s-%s", cmp.Or(version, built), runtime.GOOS, cmp.Or(machine, runtime.GOARCH))
}

func printVersion(w io.Writer) { fmt.Fprintf(w, "device-plugin version: %s\n", versionText()) }
