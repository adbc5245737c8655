package node

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/a5"
	"github.com/berth/berth/ascend/dpu"
	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/ascend/reset"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/ledger"
	"github.com/berth/berth/vendors/ascend/internal/volcano"
)

// State is the node at one moment. It is never modified.
type State struct {
	// At is when it was made.
	At        time.Time
	Inventory ascend.Inventory
	Names     ascend.Names
	// Chips are those of Inventory, in its order.
	Chips  []Chip
	Wiring Wiring

	// Grants are sorted by key.
	Grants []ledger.Grant
	// OwnersKnown says that the kubelet has just told who holds what, and that
	// the device behind every held ID is known.
	OwnersKnown bool
	// Pods are the node's pods as last seen.
	Pods        []cluster.Pod
	PodsCurrent bool
	// Durable says that the state file works.
	Durable bool

	// Switches is nil if they cannot be monitored.
	Switches *health.SwitchReport
	Ranks    a5.State
	DPUs     dpu.State

	Resets      reset.Records
	ResetCounts ResetCounts
	// Tables say where each fault table in force came from.
	Tables map[health.Document]health.Origin
	// Problems are what is not working, other than chips.
	Problems map[Topic][]string

	// ranked says that Ranks has been worked out.
	ranked      bool
	recordsLost bool
	serial      uint64
	superseded  chan struct{}
}

// Chip is a chip with all that is known of it.
type Chip struct {
	ascend.Chip
	Report health.Report
	// Holders are the pods that have the chip or a part of it, or have booked one.
	Holders []ledger.Owner

	// Healthy is what the kubelet and the scheduler are told. Since Unhealthy can
	// cost a running job its life, a chip stays Healthy for as long as its job
	// can go on, even if it has a Refusal.
	Healthy bool
	// Refusal says why the chip is not given to new pods, if it is not.
	Refusal string
	// Since is when Healthy or Refusal last changed, or the plugin started.
	Since time.Time
	// PolledAt is when the driver last told the chip's health, or zero.
	PolledAt time.Time

	// Cordon is nil if there is none.
	Cordon *Cordon
	// Withdrawn says that the chip is out of service for a reset.
	Withdrawn bool
	// ResetBlocked says why a reset that would help has not begun.
	ResetBlocked string
	// Stowed and LinkStowed say that the chip, or its link, has recovered and
	// waits for an operator.
	Stowed, LinkStowed bool
}

// Chip finds a chip.
func (s *State) Chip(id ascend.PhysicalID) (Chip, bool) {
	if i := slices.IndexFunc(s.Chips, func(c Chip) bool { return c.Physical == id }); i >= 0 {
		return s.Chips[i], true
	}
	return Chip{}, false
}

// MayReclaim reports whether "nobody holds it" can be believed, so that a thing
// without a holder may be destroyed.
func (s *State) MayReclaim() bool { return s.OwnersKnown && s.Durable && !s.recordsLost }

func unmapped(g ledger.Grant) bool { return g.Device == nil }

func (n *Node) derive(previous *State, now time.Time) *State {
	s := &State{
		Inventory: n.inventory, Names: n.config.Names, Wiring: n.wiring, Grants: n.owners.ledger.Grants(),
		Durable: !n.unsaved, Ranks: n.fabric.levels, ranked: n.fabric.ranked, DPUs: n.fabric.dpus,
		recordsLost: now.Before(n.lostUntil),
		At:          now, Resets: n.resets.records, ResetCounts: n.resets.counts, Tables: n.origins(), Problems: maps.Clone(n.problems),
	}
	if previous == nil {
		previous = &State{}
	}
	s.serial = previous.serial + 1
	s.Pods, s.PodsCurrent = n.pods()
	s.OwnersKnown = n.owners.confirmed && !slices.ContainsFunc(s.Grants, unmapped)
	if n.faults.switches != nil {
		report := n.faults.switches.Report(n.tables())
		s.Switches = &report
	}

	holders := n.holders(s)
	misfits := map[ascend.PhysicalID]bool{}
	for _, grant := range s.Grants {
		if grant.Device != nil && !n.config.Mode.Fits(grant) {
			misfits[grant.Device.Chip] = true
		}
	}
	for _, hardware := range s.Inventory.Chips {
		id := hardware.Physical
		chip := Chip{
			Chip: hardware, Report: n.faults.tracker.Report(id), Holders: holders[id], PolledAt: n.faults.polled[id],
			Withdrawn: slices.Contains(n.resets.withdrawn, id), ResetBlocked: n.resets.blocked[id],
		}
		chip.Stowed, chip.LinkStowed = n.stow(id, chip.Report)
		if cordon, ok := n.cordons[id]; ok {
			chip.Cordon = &cordon
		}
		if chip.SplitUnknown {
			chip.VNPUs = heldVNPUs(s.Grants, chip.Physical)
		}
		// A chip that was already refused as Unhealthy cannot have gained a holder.
		before, known := previous.Chip(id)
		wasOut := known && !before.Healthy && len(before.Holders) == 0
		inUse := len(chip.Holders) > 0 || n.config.Volcano && !s.OwnersKnown && !wasOut
		n.judge(&chip, s.DPUs.Chips[id], inUse, misfits[id])
		if chip.Since = before.Since; !known || before.Healthy != chip.Healthy || before.Refusal != chip.Refusal {
			chip.Since = now
		}
		s.Chips = append(s.Chips, chip)
	}
	return s
}

// holders joins the ledger with the annotations of live pods.
func (n *Node) holders(s *State) map[ascend.PhysicalID][]ledger.Owner {
	holders := map[ascend.PhysicalID][]ledger.Owner{}
	add := func(chip ascend.PhysicalID, owner ledger.Owner) {
		if !slices.ContainsFunc(holders[chip], func(o ledger.Owner) bool { return o == owner || o.Is(owner) }) {
			holders[chip] = append(holders[chip], owner)
		}
	}
	for _, pod := range s.Pods {
		if !pod.Terminal() && n.asks(pod) {
			for _, device := range volcano.Named(s.Inventory, s.Names, pod) {
				add(device.Chip, ledger.OwnerOf(pod))
			}
		}
	}
	for _, grant := range s.Grants {
		if grant.Device != nil {
			add(grant.Device.Chip, grant.Owner)
		}
	}
	return holders
}

// heldVNPUs stands in for the vNPUs of a chip that cannot be asked for them.
func heldVNPUs(grants []ledger.Grant, chip ascend.PhysicalID) []ascend.VNPU {
	var vnpus []ascend.VNPU
	for _, grant := range grants {
		if d := grant.Device; d != nil && d.Chip == chip && d.Virtual() {
			if vnpu := (ascend.VNPU{ID: d.VNPU, Template: d.Template, Cores: d.Template.Cores()}); !slices.Contains(vnpus, vnpu) {
				vnpus = append(vnpus, vnpu)
			}
		}
	}
	return vnpus
}

// unknownVNPUs are those of a chip that no resource stands for.
func (n *Node) unknownVNPUs(chip ascend.Chip) []ascend.VNPU {
	return slices.DeleteFunc(slices.Clone(chip.VNPUs), func(v ascend.VNPU) bool {
		return v.Cores > 0 && slices.Contains(n.inventory.Family.Traits().Templates, v.Template)
	})
}

// judge sets Healthy and Refusal.
func (n *Node) judge(chip *Chip, dpus dpu.Chip, inUse, misfit bool) {
	usable, fatal := chip.Report.Verdict(health.Use{InUse: true, HotReset: n.config.Reset.Enabled})
	_, whenIdle := chip.Report.Verdict(health.Use{})
	usable = usable || n.faults.misjudged[chip.Physical] && !chip.Report.Lost
	doubt := ""
	switch {
	case chip.Withdrawn:
		doubt = "it is withdrawn for a reset"
	case chip.Cordon != nil:
		doubt = "it is cordoned: " + chip.Cordon.Reason
	case misfit:
		doubt = "a pod holds it from before a change of mode"
	case chip.Unlisted:
		doubt = "the driver no longer lists it"
	case chip.PolledAt.IsZero():
		doubt = "its health could not be read yet"
	case chip.SplitUnknown:
		doubt = "the driver has not told whether it is split into vNPUs"
	case len(chip.VNPUs) > 0 && len(n.unknownVNPUs(chip.Chip)) == len(chip.VNPUs):
		doubt = "it is split into vNPUs that cannot be offered"
	case n.config.DPUWithdraw && dpus.Health == dpu.Unhealthy:
		doubt = fmt.Sprintf("its network interfaces %v are down", dpus.Down)
	}
	chip.Refusal = cmp.Or(fatal, whenIdle, doubt)
	chip.Healthy = usable && (chip.Refusal == "" || inUse)
	if chip.Cordon != nil && !inUse {
		chip.Report = chip.Cordon.separate(chip.Report)
	}
}
