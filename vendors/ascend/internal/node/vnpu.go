package node

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/vendors/ascend/internal/ledger"
	"github.com/berth/berth/vendors/ascend/internal/volcano"
)

const (
	// vnpuGrace is how long a vNPU must have been without an owner to be destroyed.
	// A pod that needs its cores waits for that in Allocate, so it is short.
	vnpuGrace  = 3 * time.Second
	drainLimit = 8 * time.Second
	drainPause = 200 * time.Millisecond
)

// vnpuRecords tell the vNPUs that were created for pods from those that an
// operator made, which are never destroyed. The slices are never modified.
type vnpuRecords struct {
	Made []ascend.Device `json:"made,omitempty"`
	// Ordered are creations whose outcome was never learnt, because of a crash or
	// a deadline.
	Ordered []vnpuOrder `json:"ordered,omitempty"`

	// idleSince is when each of Made was first seen without an owner.
	idleSince map[ascend.Device]time.Time
}

type vnpuOrder struct {
	Chip     ascend.PhysicalID `json:"chip"`
	Template ascend.Template   `json:"template"`
	// Before are the vNPUs that the chip already had.
	Before []ascend.VNPUID `json:"before,omitempty"`
}

// settled holds the records against an inventory that is newer than all orders.
func (r vnpuRecords) settled(inv ascend.Inventory, grants []ledger.Grant) vnpuRecords {
	next := vnpuRecords{idleSince: r.idleSince}
	for _, chip := range inv.Chips {
		for _, vnpu := range chip.VNPUs {
			device := vnpu.On(chip.Physical)
			ordered := slices.ContainsFunc(r.Ordered, func(o vnpuOrder) bool {
				return o.Chip == chip.Physical && o.Template == vnpu.Template && !slices.Contains(o.Before, vnpu.ID)
			})
			// The plugin before us may have created it.
			inherited := slices.ContainsFunc(grants, func(g ledger.Grant) bool {
				return g.Resource == framework.ResourceName(ascend.CoreResource) && g.Device != nil && *g.Device == device
			})
			if ordered || inherited || slices.Contains(r.Made, device) {
				next.Made = append(next.Made, device)
			}
		}
	}
	unread := func(id ascend.PhysicalID) bool {
		chip, ok := inv.Chip(id)
		return !ok || chip.SplitStale || chip.Unlisted
	}
	for _, device := range r.Made {
		if unread(device.Chip) && !slices.Contains(next.Made, device) {
			next.Made = append(next.Made, device)
		}
	}
	for _, order := range r.Ordered {
		if unread(order.Chip) {
			next.Ordered = append(next.Ordered, order)
		}
	}
	return next
}

// CreateVNPU makes a vNPU for a pod and calls enter with it, which must put it in
// the ledger. If that fails, the vNPU is destroyed like any other without an owner.
func (n *Node) CreateVNPU(ctx context.Context, id ascend.PhysicalID, template ascend.Template, enter func(ascend.Device) error) error {
	if err := n.makeRoom(ctx, id, template.Cores()); err != nil {
		return err
	}
	err := n.create(ctx, id, template, enter)
	// Those of ended pods also take up memory, CPUs and groups.
	if errors.As(err, new(ascend.Status)) && n.hasLeftovers(id) {
		n.drain(ctx, id, func() bool { return false })
		err = n.create(ctx, id, template, enter)
	}
	return err
}

func (n *Node) create(ctx context.Context, id ascend.PhysicalID, template ascend.Template, enter func(ascend.Device) error) error {
	if err := n.hardware.take(ctx); err != nil {
		return err
	}
	defer n.hardware.release()

	n.mu.Lock()
	chip, _ := n.inventory.Chip(id)
	order := vnpuOrder{Chip: id, Template: template}
	for _, vnpu := range chip.VNPUs {
		order.Before = append(order.Before, vnpu.ID)
	}
	earlier := n.vnpus.Ordered
	n.vnpus.Ordered = append(slices.Clone(earlier), order)
	n.mu.Unlock()
	_ = n.Flush(ctx) // Without a disk only a crash in the next moment can leak it.

	vnpu, err := ascend.Call(ctx, n.config.Owner, "create a vNPU", func(d ascend.Driver) (ascend.VNPU, error) { return d.CreateVNPU(chip.Address, template) })
	if err != nil {
		return err // It may have been created all the same, so the order stands until a scan.
	}
	n.mu.Lock()
	n.vnpus.Made, n.vnpus.Ordered = append(slices.Clone(n.vnpus.Made), vnpu.On(id)), earlier
	n.mu.Unlock()
	n.scan(ctx)
	n.update(func() {
		n.editVNPUs(id, func(vnpus []ascend.VNPU) []ascend.VNPU {
			if slices.ContainsFunc(vnpus, func(v ascend.VNPU) bool { return v.ID == vnpu.ID }) {
				return vnpus
			}
			return append(vnpus, vnpu)
		})
	})
	n.Step()
	return enter(vnpu.On(id))
}

// editVNPUs puts our own change into the inventory, which a scan may be slow or
// unable to do. It needs n.mu.
func (n *Node) editVNPUs(id ascend.PhysicalID, edit func([]ascend.VNPU) []ascend.VNPU) {
	n.inventory.Chips = slices.Clone(n.inventory.Chips)
	for i, chip := range n.inventory.Chips {
		if chip.Physical == id {
			n.inventory.Chips[i].VNPUs = edit(slices.Clone(chip.VNPUs))
		}
	}
}

// ClearChip waits for a chip to be rid of the vNPUs of pods that have ended, and
// fails if others remain.
func (n *Node) ClearChip(ctx context.Context, id ascend.PhysicalID) error {
	chip, _ := n.State().Chip(id)
	return n.makeRoom(ctx, id, chip.Cores)
}

// makeRoom returns once a chip has the cores free.
func (n *Node) makeRoom(ctx context.Context, id ascend.PhysicalID, cores int) error {
	var chip ascend.Chip
	var free int
	fits := func() bool {
		n.mu.Lock()
		defer n.mu.Unlock()
		chip, _ = n.inventory.Chip(id)
		free = chip.Cores
		for _, vnpu := range chip.VNPUs {
			free -= vnpu.Cores
		}
		return free >= cores
	}
	if n.drain(ctx, id, fits); !fits() {
		return fmt.Errorf("chip %s has %d of its %d AI cores free, since it is split into %d vNPUs", n.config.Names.Chip(id), free, chip.Cores, len(chip.VNPUs))
	}
	return nil
}

// drain destroys the vNPUs of a chip's ended pods as they fall due, until that is
// enough, none is left or it has taken too long.
func (n *Node) drain(ctx context.Context, id ascend.PhysicalID, enough func() bool) {
	for deadline := time.Now().Add(drainLimit); !enough(); {
		n.collect(ctx)
		if enough() || !n.hasLeftovers(id) || time.Now().After(deadline) || !pause(ctx, drainPause) {
			return
		}
	}
}

// hasLeftovers reports whether a chip has a vNPU that was made for a pod and is
// not in the ledger.
func (n *Node) hasLeftovers(id ascend.PhysicalID) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	grants := n.owners.ledger.Grants()
	return slices.ContainsFunc(n.vnpus.Made, func(d ascend.Device) bool { return d.Chip == id && !granted(grants, d) })
}

func granted(grants []ledger.Grant, device ascend.Device) bool {
	return slices.ContainsFunc(grants, func(g ledger.Grant) bool { return g.Device != nil && *g.Device == device })
}

// strangers describes the vNPUs that take up cores although no pod has them, and
// that are not ours to destroy. It needs n.mu.
func (n *Node) strangers(s *State) []string {
	if !n.config.DynamicVNPU || !s.OwnersKnown || len(n.vnpus.Ordered) > 0 {
		return n.problems[topicStrangers]
	}
	var problems []string
	for _, chip := range s.Chips {
		for _, vnpu := range chip.VNPUs {
			if device := vnpu.On(chip.Physical); !chip.SplitStale && !slices.Contains(n.vnpus.Made, device) && !granted(s.Grants, device) {
				problems = append(problems, fmt.Sprintf("%s is not known to have been made for a pod, so it stays, and pods that are booked on its cores fail", s.Names.Device(device)))
			}
		}
	}
	return problems
}

func (n *Node) collectVNPUs(ctx context.Context) {
	if !n.config.DynamicVNPU {
		return
	}
	n.mu.Lock()
	n.vnpus = n.vnpus.settled(n.config.Inventory, n.owners.ledger.Grants())
	n.mu.Unlock()
	var again time.Time
	for wait(ctx, n.collectDue, again) {
		again = n.collect(ctx)
	}
}

// ownerless lists the vNPUs that were made for pods and that no pod has now. It
// lists none unless that is certain, and needs n.mu.
func (n *Node) ownerless(s *State) []ascend.Device {
	if !s.MayReclaim() || !n.config.DynamicVNPU {
		return nil
	}
	idle := slices.Clone(n.vnpus.Made)
	drop := func(held ascend.Device) {
		idle = slices.DeleteFunc(idle, func(d ascend.Device) bool { return d == held })
	}
	for _, grant := range s.Grants {
		drop(*grant.Device)
	}
	for _, pod := range s.Pods {
		if !pod.Terminal() {
			for _, device := range volcano.Given(s.Inventory, s.Names, pod) {
				drop(device)
			}
		}
	}
	return idle
}

// timeVNPUs starts the grace period of vNPUs that have lost their owner, and ends
// it for the others. It needs n.mu.
func (n *Node) timeVNPUs(s *State, now time.Time) {
	since := map[ascend.Device]time.Time{}
	for _, device := range n.ownerless(s) {
		var known bool
		if since[device], known = n.vnpus.idleSince[device]; !known {
			since[device] = now
			n.collectDue.raise()
		}
	}
	n.vnpus.idleSince = since
}

// collect destroys the vNPUs whose grace period is over, on a fresh word of the
// kubelet. It returns when there will be more to do, or zero.
func (n *Node) collect(ctx context.Context) (again time.Time) {
	if n.hardware.take(ctx) != nil {
		return again
	}
	defer n.hardware.release()
	n.RefreshOwners(ctx, nil)
	state := n.Step()
	n.mu.Lock()
	idle := maps.Clone(n.vnpus.idleSince)
	n.mu.Unlock()

	var errs []error
	for device, since := range idle {
		due := since.Add(vnpuGrace)
		if !time.Now().Before(due) {
			err := n.destroy(ctx, state, device)
			if errs = append(errs, err); err == nil {
				continue
			}
			due = time.Now().Add(vnpuGrace)
		}
		if again.IsZero() || due.Before(again) {
			again = due
		}
	}
	// Also if nothing was destroyed: an operator may have removed a vNPU.
	n.scan(ctx)
	n.driverTrouble(ctx, topicVNPUs, errs...)
	return again
}

func (n *Node) destroy(ctx context.Context, s *State, device ascend.Device) error {
	name := s.Names.Device(device)
	chip, ok := s.Chip(device.Chip)
	if !ok || chip.Unlisted {
		return errors.New("the driver does not list the chip of " + string(name))
	}
	err := n.config.Owner.Do(ctx, "destroy "+string(name), func(d ascend.Driver) error { return d.DestroyVNPU(chip.Address, device.VNPU) })
	if err == nil {
		n.log.WithField("vnpu", name).Info("Destroyed a vNPU whose pod has ended")
		// The driver will issue the ID again, perhaps to an operator.
		n.update(func() {
			n.vnpus.Made = slices.DeleteFunc(slices.Clone(n.vnpus.Made), func(d ascend.Device) bool { return d == device })
			delete(n.vnpus.idleSince, device)
			n.editVNPUs(device.Chip, func(vnpus []ascend.VNPU) []ascend.VNPU {
				return slices.DeleteFunc(vnpus, func(v ascend.VNPU) bool { return v.ID == device.VNPU })
			})
		})
	}
	return err
}
