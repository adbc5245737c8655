package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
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
			rest, err := forward(c, c.Args().Slice(), func(string) bool { return true })
			if errors.Is(err, flag.ErrHelp) {
				return cli.ShowSubcommandHelp(c)
			} else if err != nil {
				return usageError{errors.Join(append(s.problems, err)...)}
			}
			line, _ := os.ReadFile("/proc/1/cmdline") // If it cannot be read, it is no plugin of this container.
			inherit(c, string(line))
			if err := s.finish(cli.NewContext(c.App, rest, c)); err != nil {
				return usageError{err}
			}
			return action(c)
		},
	}
}

// inherit takes the flags that were not given from a process's command line, if
// that is a plugin's.
func inherit(c *cli.Context, line string) {
	args := strings.Split(strings.TrimSuffix(line, "\x00"), "\x00")
	if !strings.HasSuffix(filepath.Base(args[0]), "device-plugin") {
		return
	}
	// It may be this very command.
	if rest, err := forward(c, args[1:], func(string) bool { return false }); len(args) == 1 || rest.NArg() > 0 {
		return
	} else if err != nil {
		fmt.Fprintf(c.App.ErrWriter, "The flags of process 1 are not used: %v\n", err)
		return
	}
	given := map[string]bool{}
	for _, f := range c.App.Flags {
		given[f.Names()[0]] = c.IsSet(f.Names()[0])
	}
	_, _ = forward(c, args[1:], func(name string) bool { return !given[name] }) // They have just been parsed.
	fmt.Fprintf(c.App.ErrWriter, "Flags that were not given are those of process 1: %s\n", strings.Join(args[1:], " "))
}

// forward parses args, and sets the wanted flags where they are defined. The set
// that it returns has no flags, and the remaining arguments.
func forward(c *cli.Context, args []string, wanted func(name string) bool) (*flag.FlagSet, error) {
	set, rest := flag.NewFlagSet("", flag.ContinueOnError), flag.NewFlagSet("", flag.ContinueOnError)
	set.SetOutput(io.Discard)
	for _, f := range append(c.Command.VisibleFlags(), c.App.Flags...) {
		name, define := f.Names()[0], set.Func
		if _, ok := f.(*cli.BoolFlag); ok {
			define = set.BoolFunc
		}
		if f != cli.HelpFlag {
			define(name, "", func(value string) error {
				if !wanted(name) {
					return nil
				}
				return c.Set(name, value)
			})
		}
	}
	err := set.Parse(args)
	return rest, errors.Join(err, rest.Parse(append([]string{"--"}, set.Args()...)))
}
