package node

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"reflect"
	"slices"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/vendors/ascend/internal/placement"
)

// Wiring is how chips are connected. It is replaced whole, never modified.
type Wiring struct {
	// Links is nil until it has been read, which is after the first list.
	Links placement.Links
	// NUMA is empty unless hints are wanted.
	NUMA map[ascend.PhysicalID][]framework.NUMANode
	// linked and placed are the numbers of chips that the two were read for.
	linked, placed int
}

func everyChip(ascend.PhysicalID) bool { return true }

func (n *Node) chips() []ascend.Chip {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.inventory.Chips
}

// firstProbe reads what the first list depends on. Events come before the poll,
// so that no fault falls between the two.
func (n *Node) firstProbe(ctx context.Context) {
	n.fabric.monitor = newDPUMonitor(n.config.HostRoot)
	n.subscribeAll(ctx, n.config.Inventory.Family.Traits())
	n.driverTrouble(ctx, topicPoll, n.poll(ctx, everyChip)...)
	n.update(n.noteMisjudged)
	n.readNUMA(ctx)
	n.readFabric(ctx)
	n.complain(topicHardware, asErrors(n.config.Inventory.Problems)...)
}

// probe makes the regular driver calls.
func (n *Node) probe(ctx context.Context) {
	traits := n.config.Inventory.Family.Traits()
	period := time.NewTicker(n.config.Period)
	defer period.Stop()
	policySet := n.config.Inventory.Family != ascend.FamilyA3
	for {
		if !policySet {
			policySet = n.setDiePolicy(ctx)
		}
		if traits.Switches {
			n.pollSwitches(ctx)
		}
		n.readLinks(ctx)
		if !n.awaitPoll(ctx, period.C) {
			return
		}

		// Polling first shows a lost card as lost before a scan can drop it.
		n.subscribeAll(ctx, traits)
		n.driverTrouble(ctx, topicPoll, n.poll(ctx, everyChip)...)
		// Chips that are down for a reset would be missing from a new list.
		if n.State().Resets.Running == nil && n.hardware.take(ctx) == nil {
			n.scan(ctx)
			n.hardware.release()
		}
		n.readNUMA(ctx)
		n.readFabric(ctx)
		n.endPoll()
	}
}

func (n *Node) endPoll() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.faults.sources.ReadFiles() {
		n.configure(time.Now())
		n.changed.raise()
	}
	n.report(topicTables, n.faults.sources.Problems()...)
	n.beat(time.Now())
}

// awaitPoll confirms recoveries until the next full poll is due.
func (n *Node) awaitPoll(ctx context.Context, period <-chan time.Time) bool {
	for {
		var again <-chan time.Time
		if at := n.confirmRecoveries(ctx); !at.IsZero() {
			again = time.After(time.Until(at))
		}
		select {
		case <-ctx.Done():
			return false
		case <-period:
			return true
		case <-n.pollDue:
			n.poll(ctx, everyChip)
		case <-n.confirmDue:
		case <-again:
		}
	}
}

// scan renews the inventory. It needs the hardware turn.
func (n *Node) scan(ctx context.Context) {
	// A Scanner that has found a chip never fails again.
	inventory, _ := n.config.Scanner.Scan(ctx, time.Now())
	n.mu.Lock()
	known, records := n.inventory, n.vnpus
	n.inventory = inventory
	if n.config.DynamicVNPU {
		n.vnpus = records.settled(inventory, n.owners.ledger.Grants())
	}
	changed := !reflect.DeepEqual(known, inventory) || !slices.Equal(records.Made, n.vnpus.Made) || len(records.Ordered) > 0
	n.mu.Unlock()
	n.poll(ctx, func(id ascend.PhysicalID) bool {
		before, ok := known.Chip(id)
		return !ok || before.Unlisted
	})
	if changed {
		n.changed.raise()
	}
	n.driverTrouble(ctx, topicHardware, asErrors(inventory.Problems)...)
}

// driverTrouble reports the failures of driver calls. While the driver is stuck
// all calls fail, and that is one problem.
func (n *Node) driverTrouble(ctx context.Context, t Topic, errs ...error) {
	if ctx.Err() != nil {
		return
	}
	if what, since, stuck := n.config.Owner.Stuck(); stuck {
		n.complain(topicStuck, fmt.Errorf("the driver has not answered %q since %s; the chips keep their last health",
			what, since.Format(time.RFC3339)))
		return
	}
	n.complain(topicStuck)
	// A reset holds the driver for long, and its chips answer with errors.
	if s := n.State(); s == nil || s.Resets.Running == nil {
		n.complain(t, errs...)
	}
}

func asErrors(texts []string) []error {
	errs := make([]error, len(texts))
	for i, text := range texts {
		errs[i] = errors.New(text)
	}
	return errs
}

// setDiePolicy reports whether there is no need to try again. Drivers that lack
// the call keep dies together.
func (n *Node) setDiePolicy(ctx context.Context) bool {
	err := n.config.Owner.Do(ctx, "set the multi-die policy", func(d ascend.Driver) error { return d.SetSingleDie(n.config.SingleDie) })
	if n.config.SingleDie || !ascend.IsUnsupported(err) {
		n.driverTrouble(ctx, topicSetup, err)
	}
	return err == nil || ascend.IsUnsupported(err)
}

// readLinks reads the link matrix whenever a chip has been added. It only steers
// preferences, so pairs that fail are left out.
func (n *Node) readLinks(ctx context.Context) {
	chips := slices.DeleteFunc(slices.Clone(n.chips()), func(c ascend.Chip) bool { return c.Unlisted })
	if n.config.Volcano || len(chips) <= n.wiring.linked {
		return
	}
	links := placement.Links{}
pairs:
	for i, a := range chips {
		for _, b := range chips[:i] {
			link, err := ascend.Call(ctx, n.config.Owner, "read a link type", func(d ascend.Driver) (ascend.LinkType, error) { return d.Link(a.Address, b.Address) })
			if ascend.IsUnsupported(err) {
				break pairs
			} else if err == nil {
				links[[2]ascend.PhysicalID{a.Physical, b.Physical}] = link
			}
		}
	}
	n.update(func() { n.wiring.Links, n.wiring.linked = links, len(chips) })
}

func (n *Node) readNUMA(ctx context.Context) {
	chips := n.chips()
	if !n.config.NUMAHints || len(chips) == n.wiring.placed {
		return
	}
	numa := map[ascend.PhysicalID][]framework.NUMANode{}
	for _, chip := range chips {
		// Most chips have no affinity list, and their PCI address tells instead.
		cpus, _ := ascend.Call(ctx, n.config.Owner, "read the CPU affinity", func(d ascend.Driver) (string, error) { return d.CPUAffinity(chip.Address) })
		numa[chip.Physical] = placement.NUMANodes(filepath.Join(n.config.HostRoot, "sys"), cpus, chip.PCI)
	}
	n.update(func() { n.wiring.NUMA, n.wiring.placed = numa, len(chips) })
}
