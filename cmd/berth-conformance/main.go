// Command berth-conformance runs the checks of framework/conformance on a device
// plugin's binary, whatever its language.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/conformance"
	"github.com/berth/berth/framework/kubelettest"
)

const usage = `Usage: berth-conformance [flags] -- PLUGIN [ARGS...]

Plays the kubelet in a temporary folder, runs PLUGIN against it, and reports.
In ARGS, {plugin-dir} and {pod-resources-socket} stand for the two paths. They
are also in the environment, as BERTH_PLUGIN_DIR and BERTH_POD_RESOURCES_SOCKET.
A hook is a shell command that finds its device in $BERTH_DEVICE_ID and
$BERTH_RESOURCE. Exits with 1 if a check failed, and with 2 if it could not run.

`

var errFailed = errors.New("a check failed")

// version is set by the linker. Without that, Go's record of the build tells.
var version string

func main() {
	// If the reader of the report leaves, we still have a plugin to stop.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	s, err := parse(os.Args[1:], os.Stdout)
	if err == nil {
		err = run(ctx, s, os.Stdout, os.Stderr)
	}
	stop()
	switch {
	case errors.Is(err, errFailed):
		os.Exit(1)
	case err != nil && !errors.Is(err, flag.ErrHelp):
		fmt.Fprintln(os.Stderr, "berth-conformance:", err)
		os.Exit(2)
	}
}

// settings are the command line.
type settings struct {
	plugin        conformance.Plugin
	command       []string
	raise, clear  string
	podSize       int
	json, verbose bool
}

func parse(args []string, help io.Writer) (settings, error) {
	var s settings
	p := &s.plugin
	absolute := func(path *string) func(string) error {
		return func(value string) (err error) {
			if value == "" {
				return errors.New("the path is empty")
			}
			*path, err = filepath.Abs(value)
			return err
		}
	}
	flags := flag.NewFlagSet("berth-conformance", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.BoolVar(&s.json, "json", false, "print the report as JSON")
	flags.BoolVar(&s.verbose, "verbose", false, "pass the output of the plugin and the hooks on to standard error")
	flags.StringVar(&s.raise, "raise-fault", "", "a `hook` that breaks the device")
	flags.StringVar(&s.clear, "clear-fault", "", "a `hook` that mends it")
	flags.IntVar(&s.podSize, "pod-size", 0, "the `count` of devices for every container (default 1, and 2 once)")
	flags.DurationVar(&p.Timeout, "timeout", 15*time.Second, "the limit on each wait for the plugin or a hook")
	flags.DurationVar(&p.Quiet, "quiet", 500*time.Millisecond, "how long a state must last to count; set it above the plugin's polling interval")
	flags.DurationVar(&p.RestartLimit, "restart-limit", 200*time.Millisecond, "the limit on the return after a kubelet restart; 0 only reports the time")
	flags.Func("plugin-dir", "a fixed `folder` for a plugin that cannot be told one; its sockets are deleted", absolute(&p.Dirs.PluginDir))
	flags.Func("pod-resources-socket", "a fixed `path` for the pod-resources API", absolute(&p.Dirs.PodResourcesSocket))
	flags.Func("resource", "the `names` that must be registered, with commas (default: those that appear)", func(value string) error {
		p.Resources = append(p.Resources, split[framework.ResourceName](value)...)
		return nil
	})
	flags.Func("skip", "the `checks` to leave out, with commas", func(value string) error {
		p.Skip = append(p.Skip, split[string](value)...)
		return nil
	})

	printVersion := flags.Bool("version", false, "print the version and exit")
	err := flags.Parse(args)
	s.command = flags.Args()
	switch {
	case errors.Is(err, flag.ErrHelp):
		fmt.Fprint(help, usage)
		flags.SetOutput(help)
		flags.PrintDefaults()
	case err != nil:
	case *printVersion:
		build, _ := debug.ReadBuildInfo()
		fmt.Fprintln(help, cmp.Or(version, build.Main.Version))
		err = flag.ErrHelp
	case len(s.command) == 0:
		err = errors.New("name the plugin after --, or ask for --help")
	case slices.Index(args, "--") != len(args)-len(s.command)-1 || len(args) == len(s.command):
		err = fmt.Errorf("unexpected argument %q: the plugin's command comes after --", s.command[0])
	case p.Timeout <= 0 || p.Quiet <= 0 || s.podSize < 0:
		err = errors.New("--timeout, --quiet and --pod-size must be above zero")
	}
	return s, err
}

func split[T ~string](list string) (items []T) {
	for _, item := range strings.Fields(strings.ReplaceAll(list, ",", " ")) {
		items = append(items, T(item))
	}
	return items
}

func run(ctx context.Context, s settings, stdout io.Writer, stderr *os.File) error {
	r, err := newRunner(s.command, s.plugin.Timeout)
	if err != nil {
		return err
	}
	if s.verbose {
		r.output = stderr
	}
	p := s.plugin
	p.Start, p.Usage = r.start, r.usage
	if s.raise != "" {
		p.RaiseFault = r.hook(s.raise)
	}
	if s.clear != "" {
		p.ClearFault = r.hook(s.clear)
	}
	if s.podSize > 0 {
		p.BeforePod = func(_ context.Context, pod *kubelettest.Pod) error {
			for _, c := range pod.Containers {
				c.Requests[0].Count = s.podSize
			}
			return nil
		}
	}

	var all report
	err = conformance.Check(ctx, p, func(result conformance.Result) {
		if all.add(result); !s.json {
			all.printLast(stdout)
		}
	})
	switch {
	case ctx.Err() != nil:
		return fmt.Errorf("interrupted: %w", context.Cause(ctx))
	case err != nil:
		return err
	case s.json:
		err = all.printJSON(stdout)
	default:
		err = all.printTotal(stdout)
	}
	if err == nil && all.Failed > 0 {
		return errFailed
	}
	return err
}
