package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/framework"
	plugin "github.com/berth/berth/vendors/ascend"
)

// diagnosisCommands are those that need no running plugin.
func diagnosisCommands(s *settings) []*cli.Command {
	var report bool
	open := func() (ascend.Driver, error) { return openDriver(s) }
	return []*cli.Command{
		s.diagnosis("doctor", "check this node, and say how to put right what is wrong", func(c *cli.Context) error {
			if report {
				return writeReport(c, open)
			}
			return plugin.Doctor(c.Context, c.App.Writer, open, s.options)
		}, boolean("", "report", &report, "instead, print the driver's answers without addresses and serial numbers, as a file for --simulate")),

		s.diagnosis("compare", "beside MindCluster's plugin, show what this one would publish differently", func(c *cli.Context) error {
			driver, err := open()
			if err != nil {
				return err
			}
			defer driver.Close()
			// The log file may be the running plugin's.
			s.options.Log, _ = newLogger(c.App.ErrWriter, logSettings{format: s.log.format, level: 1})
			return plugin.Compare(c.Context, c.App.Writer, driver, s.options)
		}),
	}
}

func writeReport(c *cli.Context, open func() (ascend.Driver, error)) error {
	driver, err := open()
	if err != nil {
		return err
	}
	defer driver.Close()
	owner := ascend.NewOwner(driver)
	defer owner.Close()
	profile, err := sim.Record(c.Context, owner)
	if err != nil {
		return err
	}
	out := json.NewEncoder(c.App.Writer)
	out.SetIndent("", "  ")
	return out.Encode(profile)
}

// diagnosis makes a command that takes the plugin's flags on either side of its name.
func (s *settings) diagnosis(name, usage string, action cli.ActionFunc, own ...cli.Flag) *cli.Command {
	return &cli.Command{
		Name: name, Usage: usage, Flags: own, SkipFlagParsing: true, HideHelpCommand: true,
		Description: "It changes nothing. It takes the plugin's flags, and in a plugin's container starts from those of that plugin.",
		Action: func(c *cli.Context) error {
			rest, err := forward(c, c.Args().Slice(), c.Set)
			if errors.Is(err, flag.ErrHelp) {
				return cli.ShowSubcommandHelp(c)
			} else if err != nil {
				return usageError{errors.Join(append(s.problems, err)...)}
			}
			environment := inherit(c, "/proc")
			if err := s.finish(cli.NewContext(c.App, rest, c)); err != nil {
				return usageError{err}
			}
			// The runtime gives this to a container's first process, and not to those of "kubectl exec".
			s.options.AscendRuntime = s.options.AscendRuntime || slices.Contains(environment, "ASCEND_DOCKER_RUNTIME=True")
			return action(c)
		},
	}
}

// runningPlugin is a process that serves chips, Berth's or MindCluster's.
type runningPlugin struct {
	// dir is its folder in /proc.
	dir  string
	args []string
}

// inherit takes the flags that were not given from the plugin in this container,
// and says whether it has. It returns that plugin's environment, if it can.
func inherit(c *cli.Context, proc string) (environment []string) {
	found, err := findPlugin(c, proc)
	if err != nil {
		fmt.Fprintf(c.App.ErrWriter, "No flags were inherited: %v. Give the plugin's own, or the findings may be wrong.\n", err)
		return nil
	}
	given := map[string]bool{}
	for _, f := range c.App.Flags {
		given[f.Names()[0]] = c.IsSet(f.Names()[0])
	}
	_, _ = forward(c, found.args, func(name, value string) error { // They have just been parsed.
		if given[name] {
			return nil
		}
		return c.Set(name, value)
	})
	fmt.Fprintf(c.App.ErrWriter, "Flags that were not given are those of process %s: %s\n", filepath.Base(found.dir), strings.Join(found.args, " "))
	return procList(found.dir, "environ")
}

// findPlugin looks at every process, since with hostPID the first is the host's.
func findPlugin(c *cli.Context, proc string) (found runningPlugin, _ error) {
	self := identity(filepath.Join(proc, "self"))
	dirs, _ := filepath.Glob(filepath.Join(proc, "[0-9]*")) // The pattern is sound.
	for _, dir := range dirs {
		line := procList(dir, "cmdline")
		if !strings.HasSuffix(line[0], "device-plugin") || self == "" || identity(dir) != self {
			continue
		}
		pluginDir := framework.DefaultPluginDir
		rest, err := forward(c, line[1:], func(name, value string) error {
			if name == "plugin-dir" {
				pluginDir = value
			}
			return nil
		})
		switch {
		case c.IsSet("plugin-dir") && filepath.Clean(pluginDir) != filepath.Clean(c.String("plugin-dir")):
			// It serves another kubelet.
		case err != nil:
			return found, fmt.Errorf("those of process %s cannot be read: %w", filepath.Base(dir), err)
		case rest.NArg() > 0:
			// It is a probe, or this very command.
		case found.dir == "":
			found = runningPlugin{dir, line[1:]}
		case !slices.Equal(found.args, line[1:]): // A child that has just been forked has the same.
			return found, errors.New("several plugins run in this container")
		}
	}
	if found.dir == "" {
		return found, errors.New("no plugin runs in this container")
	}
	return found, nil
}

// identity is a process's mount namespace and user, or "" if it cannot be read.
// The user counts because on a host anyone can start a process of any name.
func identity(dir string) string {
	namespace, linkErr := os.Readlink(filepath.Join(dir, "ns/mnt"))
	status, err := os.ReadFile(filepath.Join(dir, "status"))
	if linkErr != nil || err != nil {
		return ""
	}
	return namespace + string(regexp.MustCompile(`(?m)^Uid:.*`).Find(status))
}

// procList reads one of a process's lists. That of one that has ended has one empty item.
func procList(dir, name string) []string {
	text, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.Split(strings.TrimSuffix(string(text), "\x00"), "\x00")
}

// forward parses args, and calls take for each flag among them. The set
// that it returns has no flags, and the remaining arguments.
func forward(c *cli.Context, args []string, take func(name, value string) error) (*flag.FlagSet, error) {
	set, rest := flag.NewFlagSet("", flag.ContinueOnError), flag.NewFlagSet("", flag.ContinueOnError)
	set.SetOutput(io.Discard)
	for _, f := range append(c.Command.VisibleFlags(), c.App.Flags...) {
		name, define := f.Names()[0], set.Func
		if _, ok := f.(*cli.BoolFlag); ok {
			define = set.BoolFunc
		}
		if f != cli.HelpFlag {
			define(name, "", func(value string) error { return take(name, value) })
		}
	}
	err := set.Parse(args)
	return rest, errors.Join(err, rest.Parse(append([]string{"--"}, set.Args()...)))
}
