package main

import "github.com/urfave/cli/v2"

// diagnosisCommands are those that need no running plugin.
func diagnosisCommands(*settings) []*cli.Command { return nil }
