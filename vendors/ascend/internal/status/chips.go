package status

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/dpu"
	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/ascend/mindcluster"
	"github.com/berth/berth/ascend/reset"
	"github.com/berth/berth/vendors/ascend/internal/ledger"
	"github.com/berth/berth/vendors/ascend/internal/node"
)

// Describe fills in what the State tells. As a method it would make State a part
// of the public API.
func Describe(r *Report, s *node.State) {
	r.Family, r.Driver.Version, r.FaultTables = s.Inventory.Family, s.Inventory.DriverVersion, s.Tables
	r.Resets = &Resets{s.ResetCounts.Cured, s.ResetCounts.Failed}
	for _, chip := range s.Chips {
		r.Chips = append(r.Chips, describeChip(s, chip))
	}
	slices.SortFunc(r.Chips, func(a, b Chip) int { return cmp.Compare(a.PhysicalID, b.PhysicalID) })
	for topic, texts := range s.Problems {
		for _, text := range texts {
			r.Problems = append(r.Problems, Problem{string(topic), text})
		}
	}
	if s.Switches != nil && len(s.Switches.Faults) > 0 {
		r.Problems = append(r.Problems, Problem{"SwitchFault",
			fmt.Sprintf("the switch chips have %d faults, which the scheduler is told at the level %v", len(s.Switches.Faults), s.Switches.Level)})
	}
}

func describeChip(s *node.State, c node.Chip) Chip {
	chip := Chip{
		Name: s.Names.Chip(c.Physical), PhysicalID: c.Physical, LogicID: c.Logic, CardID: c.Card, Slot: c.Slot, PCI: c.PCI, Model: c.Name,
		Healthy: c.Healthy, Since: c.Since, PolledAt: c.PolledAt, Holders: []Pod{}, VNPUs: []VNPU{}, Faults: []Fault{},
	}
	for _, owner := range c.Holders {
		if pod := (Pod{owner.Namespace, owner.Name}); !slices.Contains(chip.Holders, pod) {
			chip.Holders = append(chip.Holders, pod)
		}
	}
	for _, v := range c.VNPUs {
		chip.VNPUs = append(chip.VNPUs, VNPU{s.Names.Device(ascend.Device{Chip: c.Physical, VNPU: v.ID, Template: v.Template}), v.Template})
	}
	for _, f := range slices.Concat(c.Report.Chip.Faults, c.Report.Network.Faults) {
		chip.Faults = append(chip.Faults, Fault{f.Spelling, f.Level, f.Time})
	}

	var whys []string
	if c.Refusal != "" {
		whys = append(whys, c.Refusal)
	}
	for _, cause := range causes(s, c) {
		if !cause.applies {
			continue
		}
		if chip.Reason == "" {
			chip.Reason, chip.Next = cause.reason, cause.next
		}
		if !strings.Contains(c.Refusal, cause.why) {
			whys = append(whys, cause.why)
		}
	}
	chip.Why = strings.Join(whys, "; ")

	switch {
	case !c.Healthy:
		chip.State = Unhealthy
	case c.Refusal != "":
		chip.State = Draining
	case len(c.Holders) > 0:
		chip.State = InUse
	case chip.Reason != "":
		chip.State = Flagged
	default:
		chip.State = Free
	}
	return chip
}

type cause struct {
	applies bool
	reason  Reason
	// why is empty if the chip's Refusal always says it.
	why, next string
}

// causes lists all that can keep pods from a chip, the weightiest first.
func causes(s *node.State, c node.Chip) []cause {
	const driverLog = "see the problems below, and the driver's messages in dmesg"
	uncordon := "uncordon " + string(s.Names.Chip(c.Physical))
	chipLabel, linkLabel := mindcluster.RecoverLabels(s.Inventory.Family)
	sound, _ := c.Report.Verdict(health.Use{})
	dpus := s.DPUs.Chips[c.Physical]
	cordon := cmp.Or(c.Cordon, &node.Cordon{})
	unmapped := slices.ContainsFunc(s.Grants, func(g ledger.Grant) bool { return g.Device == nil })
	return []cause{
		{c.Withdrawn, "reset", "it is withdrawn for a reset", "wait for the reset to end"},
		{c.Cordon != nil, "cordoned", "it is cordoned: " + cordon.Reason, "once it may be used again, run: " + uncordon},
		{c.Report.Separated, "separated", "", "have the chip checked, then run: " + uncordon},
		{c.Report.Lost, "lost", "", cure(s, c, "check the card's seating and power, then restart the node")},
		{c.Report.Unexplained != 0, "fault", "", driverLog},
		{!sound, "fault", "", cure(s, c, "look the code up in Huawei's fault reference; the chip returns by itself once the fault has cleared")},
		{c.Unlisted, "unlisted", "the driver no longer lists it", driverLog},
		{c.PolledAt.IsZero(), "unread", "its health could not be read yet", driverLog},
		{c.SplitUnknown, "unread", "the driver has not told whether it is split into vNPUs", driverLog},
		{dpus.Health == dpu.Unhealthy, "dpu", fmt.Sprintf("its network interfaces %v are down", dpus.Down), "check those interfaces and their cables"},
		{c.Refusal != "", "other", "", "it returns by itself once that is over"},
		{c.Stowed, "stowed", "it has failed before, and -autoStowing=false keeps it off the free list", "remove the node's label " + chipLabel},
		{c.Report.Network.Unhealthy, "link", "its network link is listed as unhealthy", "check its cable, optics and switch port"},
		{c.LinkStowed, "stowed", "its link has failed before, and -autoStowing=false keeps it listed as unhealthy", "remove the node's label " + linkLabel},
		{unmapped && len(c.Holders) == 0, "holders-unknown", "a pod holds chips that cannot be identified, so none is listed as free",
			"restore the API server, or let that pod end"},
	}
}

// cure tells how resets stand for a faulty chip, or else what to do by hand.
func cure(s *node.State, c node.Chip, byHand string) string {
	same := func(e reset.Entry) bool { return e.Chip == c.Physical }
	switch {
	case slices.ContainsFunc(s.Resets.Info.ThirdPartyResetDevs, same):
		return "reset it from the management platform, since the plugin could not"
	case slices.ContainsFunc(s.Resets.Info.ManualResetDevs, same):
		return "reset it by hand or restart the node, since the plugin's reset did not cure it"
	case c.ResetBlocked != "":
		return "the plugin will reset it, but has to wait: " + c.ResetBlocked
	}
	return byHand
}
