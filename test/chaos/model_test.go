package chaos

import (
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
)

const chipResource framework.ResourceName = "huawei.com/Ascend910"

// sharing is how several pods can be on one chip.
type sharing int

const (
	never sharing = iota
	byVNPU
	byQuota
)

// mode is a way of running the plugin, with hardware that suits it.
type mode struct {
	name, profile string
	chipCount     int
	// idsPerChip is the number of kubelet IDs that add up to a chip.
	idsPerChip        int
	sharing           sharing
	volcano, hotReset bool
}

func modes() []mode {
	return []mode{
		{name: "whole", profile: "910", chipCount: 16, idsPerChip: 1},
		{name: "volcano", profile: "A3", chipCount: 16, idsPerChip: 1, volcano: true},
		{name: "vnpu", profile: "910B-infer", chipCount: 8, idsPerChip: 20, sharing: byVNPU, volcano: true},
		{name: "quota", profile: "910B-infer", chipCount: 8, idsPerChip: 100, sharing: byQuota, volcano: true},
	}
}

func (m mode) flags() []string {
	flags := []string{fmt.Sprint("-volcanoType=", m.volcano), fmt.Sprint("-presetVirtualDevice=", m.sharing != byVNPU)}
	if m.sharing == byQuota {
		flags = append(flags, "-shareDevCount=100", "-softShareDevConfigDir=/share")
	}
	if m.hotReset {
		flags = append(flags, "-hotReset=0")
	}
	return flags
}

// model is what is true of the node, kept apart from the plugin.
type model struct {
	chips []*chip
	pods  []*pod
	// ended is the last pod to end or be refused.
	ended *pod
	// bound counts pods, and resets those that the model has taken in.
	bound, resets int
	// flapping is the chip on which the last storm raised a grave fault, if any.
	flapping *chip
	// amnesic says that the plugin may have lost its records and cannot ask the API
	// server, so that it cannot tell which chips are behind held IDs.
	amnesic bool
}

type chip struct {
	sim.Chip
	// fault is the standing code, or 0.
	fault ascend.FaultCode
	// changed says that its faults have changed since the views last agreed.
	changed bool
	// resettable says that it may be withdrawn for a reset of its group.
	resettable bool
	// vacated is when a pod left or was refused, until the plugin is seen to know.
	vacated time.Time
}

func (c *chip) String() string { return fmt.Sprint("Ascend910-", c.Physical) }

// grave reports whether the chip's fault ends the job on it.
func (c *chip) grave() bool { return c.fault == codeSeparate || c.fault == codeRestart }

// barred reports whether the chip's fault keeps new pods away.
func (c *chip) barred() bool { return c.grave() || c.fault == codePreSeparate }

type pod struct {
	kubelettest.Pod
	chips []*chip
	// share is the number of IDs that it has of each of its chips.
	share int
	ids   []framework.DeviceID
	vnpu  ascend.VNPUID
	// limitsFile had the text limits when the pod started.
	limitsFile, limits string
	// exposed says that the plugin may have cause to call its chips unhealthy.
	exposed bool
	// settled says that all views have agreed since it started.
	settled bool
}

func newModel(profile sim.Profile) (m model) {
	for _, c := range profile.Chips {
		m.chips = append(m.chips, &chip{Chip: c})
	}
	return m
}

func (m *model) holders(c *chip) []*pod {
	return slices.DeleteFunc(slices.Clone(m.pods), func(p *pod) bool { return !slices.Contains(p.chips, c) })
}

// used is the number of IDs' worth of the chip that pods have.
func (m *model) used(c *chip) (ids int) {
	for _, p := range m.holders(c) {
		ids += p.share
	}
	return ids
}

func (m *model) where(ok func(*chip) bool) []*chip {
	return slices.DeleteFunc(slices.Clone(m.chips), func(c *chip) bool { return !ok(c) })
}

func (m *model) group(c *chip) []*chip {
	return m.where(func(other *chip) bool { return other.ResetGroup == c.ResetGroup })
}

func (m *model) expose(c *chip) {
	for _, p := range m.holders(c) {
		p.exposed = true
	}
}

// toggleFault keeps about a quarter of the chips faulty. Its faults outlast a
// reset in the simulator, so that only the model ends them.
func (c *campaign) toggleFault() {
	if faulty := c.where(func(c *chip) bool { return c.fault != 0 }); c.random.IntN(len(c.chips)/2) < len(faulty) {
		c.clearFault(pick(c.random, faulty...))
		return
	}
	chip := pick(c.random, c.where(func(c *chip) bool { return c.fault == 0 })...)
	chip.fault, chip.changed = pick(c.random, codeHarmless, codePreSeparate, codeSeparate, codeRestart, codeRestart), true
	if chip.grave() {
		c.expose(chip)
	}
	for _, member := range c.group(chip) {
		member.resettable = member.resettable || c.hotReset && chip.fault == codeRestart
	}
	// A lost event leaves the fault to the next poll. A storm's would be lost too.
	lost := c.oneIn(10) && !c.troubled(events)
	c.note("faults raised", chip, chip.fault, "event lost:", lost)
	c.hardware.Mute(lost)
	c.hardware.Raise(chip.Physical, sim.Fault{Code: chip.fault, Severity: ascend.SeverityCritical, SurvivesReset: true})
	c.hardware.Mute(false)
}

func (c *campaign) clearFault(chip *chip) {
	c.note("faults cleared", chip)
	c.hardware.Clear(chip.Physical, chip.fault)
	chip.fault, chip.changed = 0, true
}
