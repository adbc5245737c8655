package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"strings"

	"github.com/urfave/cli/v2"

	plugin "github.com/berth/berth/vendors/ascend"
)

// request is what a command asks of the running plugin. It returns what to print.
type request func(c *cli.Context, client plugin.Client, args []string) (string, error)

// controlCommands are those that talk to a running plugin.
func controlCommands(s *settings) []*cli.Command {
	return []*cli.Command{
		s.control("status", "", "show the chips, why any is unavailable, and how the plugin is doing", showStatus,
			&cli.StringFlag{Name: "o", Value: "text", Usage: "the `FORM` of the output (text, json)"}),
		s.control("cordon", "CHIP", "leave a chip to its present job, and give it to no other",
			func(c *cli.Context, client plugin.Client, args []string) (string, error) {
				return client.Cordon(c.Context, args[0], c.String("reason"))
			}, &cli.StringFlag{Name: "reason", Usage: "one line of `TEXT` for status and for refused pods"}),
		s.control("uncordon", "CHIP", "end a chip's cordon or manual separation",
			func(c *cli.Context, client plugin.Client, args []string) (string, error) {
				return client.Uncordon(c.Context, args[0])
			}),
		group("fault", "raise or clear a fault on a simulated node",
			s.control("raise", "CHIP CODE", "give a simulated chip the fault with a hex code",
				func(c *cli.Context, client plugin.Client, args []string) (string, error) {
					return client.Raise(c.Context, args[0], args[1], c.String("severity"))
				}, &cli.StringFlag{Name: "severity", Value: "critical", Usage: "the driver's `RATING` (notice, minor, major, critical)"}),
			s.control("clear", "CHIP CODE", "end a simulated chip's fault",
				func(c *cli.Context, client plugin.Client, args []string) (string, error) {
					return client.Clear(c.Context, args[0], args[1])
				})),
		group("probe", "answer one of the kubelet's probes by the exit code",
			s.control("live", "", "fail if the plugin or the driver has been stuck for minutes",
				func(c *cli.Context, client plugin.Client, _ []string) (string, error) { return client.Live(c.Context) }),
			s.control("ready", "", "fail if the plugin should be registered and is not",
				func(c *cli.Context, client plugin.Client, _ []string) (string, error) { return client.Ready(c.Context) })),
	}
}

func showStatus(c *cli.Context, client plugin.Client, _ []string) (string, error) {
	form := c.String("o")
	if form != "text" && form != "json" {
		return "", usageError{fmt.Errorf("-o is %q, but must be one of text, json", form)}
	}
	report, err := client.Status(c.Context)
	if err != nil || form == "text" {
		return strings.TrimSpace(report.Text()), err
	}
	text, err := json.MarshalIndent(report, "", "  ")
	return string(text), err
}

func refuseUsage(_ *cli.Context, err error, _ bool) error { return usageError{err} }

func group(name, usage string, first, second *cli.Command) *cli.Command {
	return &cli.Command{
		Name: name, Usage: usage, Subcommands: []*cli.Command{first, second}, HideHelpCommand: true, OnUsageError: refuseUsage,
		Action: func(*cli.Context) error {
			return usageError{fmt.Errorf("%s must be followed by %s or %s", name, first.Name, second.Name)}
		},
	}
}

// control defines a command with the named operands. Its flags must take values.
func (s *settings) control(name, operands, usage string, ask request, flags ...cli.Flag) *cli.Command {
	var stateDir, pluginDir string
	return &cli.Command{
		Name: name, Usage: usage, ArgsUsage: operands, HideHelpCommand: true, OnUsageError: refuseUsage,
		Flags: append(flags,
			text("", "state-dir", &stateDir, "the plugin's state `DIR`, if $"+stateDirEnv+" does not name it"),
			text("", "plugin-dir", &pluginDir, "the kubelet's `DIR` for device plugins, if the state is in its usual place there")),
		Action: func(c *cli.Context) error {
			args, err := interleaved(c)
			if errors.Is(err, flag.ErrHelp) {
				return cli.ShowSubcommandHelp(c)
			} else if err != nil {
				return usageError{err}
			}
			if len(args) != len(strings.Fields(operands)) {
				return usageError{fmt.Errorf("%s takes %s, but got %q", name, cmp.Or(operands, "no arguments"), args)}
			}
			client := plugin.NewClient(plugin.Options{StateDir: cmp.Or(stateDir, s.options.StateDir), PluginDir: cmp.Or(pluginDir, s.options.PluginDir)})
			answer, err := ask(c, client, args)
			if err == nil {
				_, err = fmt.Fprintln(c.App.Writer, answer)
			}
			return err
		},
	}
}

// interleaved returns a command's operands, and reads the flags that follow them.
func interleaved(c *cli.Context) (operands []string, err error) {
	set := flag.NewFlagSet(c.Command.Name, flag.ContinueOnError)
	set.SetOutput(io.Discard)
	for _, f := range c.Command.Flags {
		if f, ok := f.(*cli.StringFlag); ok {
			set.Func(f.Name, "", func(value string) error { return c.Set(f.Name, value) })
		}
	}
	for rest := c.Args().Slice(); len(rest) > 0 && err == nil; rest = set.Args() {
		operands = append(operands, rest[0])
		err = set.Parse(rest[1:])
	}
	return operands, err
}
