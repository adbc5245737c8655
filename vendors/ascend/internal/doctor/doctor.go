// Package doctor looks for what keeps a node from serving its chips. It only
// reads, so it can run beside a plugin.
package doctor

import (
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework/podresources"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/inject"
	"github.com/berth/berth/vendors/ascend/internal/node"
)

// Config is the plugin's settings, and what became of its start.
type Config struct {
	// Library is the file that was loaded, unless there is a LibraryErr or the
	// chips are Simulated.
	Library    string
	LibraryErr error
	Simulated  bool
	// DriverErr says why no chip was found, and ModeErr why the flags do not fit them.
	DriverErr, ModeErr error
	// Complaints are what the plugin would log about its settings.
	Complaints []string

	Owner     *ascend.Owner
	Inventory ascend.Inventory
	Names     ascend.Names
	Mode      node.Mode
	// Sharing says that several pods are meant to open one chip.
	Sharing bool
	Volcano bool

	Inject        inject.Config
	AscendRuntime bool
	Cluster       cluster.Config
	// Rivals are patterns for the stems of other Ascend plugins' sockets.
	Rivals []string

	PluginDir, PodResourcesSocket, StateDir, TableDir string
}

// verdict is the outcome of a check.
type verdict string

const (
	passed  verdict = "ok"
	skipped verdict = "skip"
	warned  verdict = "WARN"
	failed  verdict = "FAIL"
)

// exam is one run. Later checks use what earlier ones have read.
type exam struct {
	Config
	w        io.Writer
	check    string
	failures int

	saved node.Saved
	// listing and api are nil if they could not be read.
	listing *podresources.Snapshot
	api     *cluster.Snapshot
}

// Run writes each finding as it is made. Its error counts the failures.
func Run(ctx context.Context, w io.Writer, config Config) error {
	e := &exam{Config: config, w: w}
	found := e.LibraryErr == nil && e.DriverErr == nil
	for _, check := range []struct {
		name       string
		needsChips bool
		run        func(context.Context)
	}{
		{"library", false, e.library},
		{"image", false, e.image},
		{"driver", false, e.driver},
		{"flags", true, e.flags},
		{"device nodes", true, e.deviceNodes},
		{"share mode", true, e.shareMode},
		{"kubelet", false, e.kubelet},
		{"pod-resources", false, e.podResources},
		{"plugins", false, e.plugins},
		{"state", false, e.state},
		{"API server", false, e.apiServer},
		{"fault tables", false, e.faultTables},
		{"runtime", true, e.runtime},
		{"holders", true, e.holders},
	} {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if e.check = check.name; check.needsChips && !found {
			e.skip("no chips were found")
		} else {
			check.run(ctx)
		}
	}
	if e.failures > 0 {
		return fmt.Errorf("problems found: %d", e.failures)
	}
	return nil
}

func (e *exam) say(v verdict, text, remedy string) {
	const indent = "\n                     "
	text = strings.ReplaceAll(text, "\n", indent)
	if remedy != "" {
		text += indent + "-> " + remedy
	}
	fmt.Fprintf(e.w, "%-4s  %-13s  %s\n", v, e.check, text)
}

func (e *exam) pass(format string, args ...any) { e.say(passed, fmt.Sprintf(format, args...), "") }
func (e *exam) skip(why string)                 { e.say(skipped, why, "") }
func (e *exam) warn(text, remedy string)        { e.say(warned, text, remedy) }

func (e *exam) fail(text, remedy string) {
	e.failures++
	e.say(failed, text, remedy)
}

func (e *exam) chipName(chip ascend.Chip) string { return string(e.Names.Chip(chip.Physical)) }

// ask makes one query of a chip.
func ask[T any](ctx context.Context, e *exam, chip ascend.Chip, what string, query func(ascend.Driver, ascend.Address) (T, error)) (T, error) {
	return ascend.Call(ctx, e.Owner, "read "+what+" of "+e.chipName(chip), func(d ascend.Driver) (T, error) { return query(d, chip.Address) })
}
