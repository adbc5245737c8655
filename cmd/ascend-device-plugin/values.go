package main

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/urfave/cli/v2"
)

// checked is a flag's value. A bad one is noted and parsing goes on, so that all
// problems are reported together.
type checked struct {
	text string
	set  func(string)
}

func (c *checked) String() string { return c.text }

func (c *checked) Set(text string) error {
	c.set(text)
	return nil
}

func (s *settings) problem(format string, args ...any) {
	s.problems = append(s.problems, fmt.Errorf(format, args...))
}

// number defines a flag for a whole number from least to most. Its default is
// what into holds.
func (s *settings) number(category, name string, into *int, least, most int, usage string) cli.Flag {
	valid := fmt.Sprintf("%d to %d", least, most)
	if most == math.MaxInt32 {
		valid = fmt.Sprintf("%d or more", least)
	}
	return &cli.GenericFlag{Category: category, Name: name, Usage: usage + " (" + valid + ")", Value: &checked{strconv.Itoa(*into), func(text string) {
		value, err := strconv.ParseInt(text, 0, 32)
		if err != nil || int(value) < least || int(value) > most {
			s.problem("-%s is %q, but must be a whole number, %s", name, text, valid)
			return
		}
		*into = int(value)
	}}}
}

// choice defines a flag for one of some words. The first is the default.
func choice[T ~string](s *settings, category, name string, into *T, usage string, words ...string) cli.Flag {
	*into = T(words[0])
	valid := strings.Join(words, ", ")
	return &cli.GenericFlag{Category: category, Name: name, Usage: usage + " (" + valid + ")", Value: &checked{words[0], func(text string) {
		if !slices.Contains(words, text) {
			s.problem("--%s is %q, but must be one of %s", name, text, valid)
			return
		}
		*into = T(text)
	}}}
}

func boolean(category, name string, into *bool, usage string) cli.Flag {
	return &cli.BoolFlag{Category: category, Name: name, Usage: usage, Value: *into, Destination: into}
}

func text(category, name string, into *string, usage string, env ...string) cli.Flag {
	return &cli.StringFlag{Category: category, Name: name, Usage: usage, Value: *into, Destination: into, EnvVars: env}
}
