// Package health turns what the driver says about faults into what MindCluster
// and the kubelet are told.
//
// [Sources] finds the fault tables and yields a [Config]. A [Tracker] follows
// the chips, [Switches] an A3's switch chips, and [Stowing] what has recovered
// but waits for the operator. These types belong to one goroutine, call no
// driver and read no clock. What they return is never modified afterwards.
package health

import (
	"fmt"
	"strings"
	"time"

	"github.com/berth/berth/ascend"
)

// Report is the state of one chip. The zero value is a chip without faults.
type Report struct {
	// Chip and Network are the two classes of faults. Network has no bearing on
	// the [Report.Verdict].
	Chip, Network Class
	// Escalations are those that stand, of both classes.
	Escalations []Escalation
	// Separated is set while an escalation stands at ManuallySeparateNPU.
	Separated bool
	// Lost is set while the chip does not answer. Do not probe its network.
	Lost bool
	// Unexplained is the chip's health value while that is major or critical and
	// no code accounts for it, and otherwise zero. It is judged as PreSeparateNPU
	// and sets Chip.Unhealthy, but adds no fault and no level.
	Unexplained ascend.Severity
	// ResetLevel is the restart level of a standing fault that a reset may cure.
	// It is NormalNPU if there is none, or if a higher level is known to stand.
	ResetLevel ascend.Level
}

// Class is the state of one class of a chip's faults.
type Class struct {
	// Level is the most severe of the class's codes and escalations.
	Level ascend.Level
	// Faults are in publishing order: active codes as they arrived, then those
	// that are only escalated.
	Faults []Fault
	// Unhealthy is the class's state on an idle chip.
	Unhealthy bool
}

// Fault is a code as it is published.
type Fault struct {
	Code ascend.FaultCode
	// Spelling is upper-case hex, with any leading zeros that the table has.
	Spelling string
	// Level and Time take escalations into account.
	Level ascend.Level
	Time  time.Time
	// Own is the code's level without escalations, or NormalNPU if the code is
	// no longer active.
	Own ascend.Level
}

// EscalationType is the cause of an escalation, as MindCluster spells it.
type EscalationType string

// The escalation types.
const (
	ByDuration  EscalationType = "FaultDuration"
	ByFrequency EscalationType = "FaultFrequency"
	// Autofill is a manual separation that was inherited without a reason.
	Autofill EscalationType = "FaultAutofill"
)

// Escalation is a level that a chip has on top of those of its codes.
type Escalation struct {
	// Code is 0, and Spelling is "AutofillFaultCode", for [Autofill].
	Code     ascend.FaultCode `json:"code,omitempty"`
	Spelling string           `json:"-"`
	Level    ascend.Level     `json:"level"`
	Time     time.Time        `json:"time"`
	Type     EscalationType   `json:"type"`
}

// Notice is something that happened to a chip and deserves a Kubernetes Event.
type Notice struct {
	Chip ascend.PhysicalID
	Time time.Time
	// Released are escalations that ended. If there are any, the fields below
	// are zero.
	Released []Escalation

	Assertion ascend.Assertion
	Code      ascend.FaultCode
	Spelling  string
	// Level is the code's level without escalations.
	Level ascend.Level
}

// Use is what a verdict depends on besides the faults.
type Use struct {
	// InUse says that a pod holds the chip, or may hold it.
	InUse bool
	// HotReset says that chips at FreeRestartNPU are reset once they are idle.
	HotReset bool
}

func (u Use) tolerates(level ascend.Level) bool {
	switch level {
	case ascend.PreSeparateNPU:
		return u.InUse
	case ascend.FreeRestartNPU:
		return u.InUse && u.HotReset
	}
	return level < ascend.RestartRequest
}

// Verdict says whether the chip is Healthy to the kubelet and the scheduler,
// and if not, why. Each code and each escalation is judged alone, so one that
// can wait for the job to end does not hide one that cannot.
func (r Report) Verdict(use Use) (healthy bool, reason string) {
	const maxReasons = 4
	var reasons []string
	for _, e := range r.Escalations {
		if isNetwork(e.Code) || use.tolerates(e.Level) {
			continue
		}
		switch e.Type {
		case ByDuration:
			reasons = append(reasons, fmt.Sprintf("fault %s lasted too long (%s)", e.Spelling, e.Level))
		case ByFrequency:
			reasons = append(reasons, fmt.Sprintf("fault %s occurred too often (%s)", e.Spelling, e.Level))
		default:
			reasons = append(reasons, fmt.Sprintf("listed as separated when the plugin started (%s)", e.Level))
		}
	}
	for _, f := range r.Chip.Faults {
		switch {
		case use.tolerates(f.Own):
		case f.Code == ascend.CodeLostCard:
			reasons = append(reasons, fmt.Sprintf("the chip does not answer, fault %s (%s)", f.Spelling, f.Own))
		default:
			reasons = append(reasons, fmt.Sprintf("fault %s (%s)", f.Spelling, f.Own))
		}
	}
	if r.Unexplained != 0 && !use.tolerates(ascend.PreSeparateNPU) {
		rating := "major"
		if r.Unexplained == ascend.SeverityCritical {
			rating = "critical"
		}
		reasons = append(reasons, "the driver rates its health as "+rating+", and no fault code explains that")
	}
	if more := len(reasons) - maxReasons; more > 0 {
		reasons = append(reasons[:maxReasons], fmt.Sprintf("and %d more", more))
	}
	return len(reasons) == 0, strings.Join(reasons, "; ")
}

// Report gives a chip's state as of the latest call that passed the time.
func (t *Tracker) Report(id ascend.PhysicalID) Report {
	c, ok := t.chips[id]
	if !ok {
		return Report{}
	}
	report := Report{Unexplained: c.Unexplained}
	class := func(code ascend.FaultCode) *Class {
		if isNetwork(code) {
			return &report.Network
		}
		return &report.Chip
	}

	highest := map[ascend.FaultCode]Escalation{}
	var known, curable ascend.Level
	for _, e := range c.Escalations {
		e.Spelling = c.config.spelling(e.Code)
		report.Escalations = append(report.Escalations, e.Escalation)
		report.Separated = report.Separated || e.Level == ascend.ManuallySeparateNPU
		class(e.Code).Level = max(class(e.Code).Level, e.Level)
		if e.Level > highest[e.Code].Level {
			highest[e.Code] = e.Escalation
		}
		if !isNetwork(e.Code) {
			known = max(known, e.Level)
			if e.Type == ByDuration && c.active(e.Code) {
				curable = max(curable, e.Level)
			}
		}
	}

	for _, f := range c.Faults {
		if !f.Active && f.ShownUntil.IsZero() {
			continue
		}
		own, guessed := c.config.level(f)
		to := class(f.Code)
		fault := Fault{Code: f.Code, Spelling: c.config.spelling(f.Code), Level: max(own, to.Level), Time: f.Since, Own: own}
		if e, ok := highest[f.Code]; ok {
			fault.Level, fault.Time = max(own, e.Level), e.Time
			delete(highest, f.Code)
		}
		to.Faults = append(to.Faults, fault)
		if !isNetwork(f.Code) && !guessed {
			known = max(known, own)
			if f.Active {
				curable = max(curable, own)
			}
		}
	}
	for _, e := range report.Escalations {
		if highest[e.Code] == e && e.Type != Autofill {
			to := class(e.Code)
			to.Faults = append(to.Faults, Fault{Code: e.Code, Spelling: e.Spelling, Level: e.Level, Time: e.Time})
		}
	}

	for _, class := range []*Class{&report.Chip, &report.Network} {
		for _, f := range class.Faults {
			class.Level = max(class.Level, f.Level)
		}
	}
	report.Chip.Unhealthy = report.Chip.Level >= ascend.RestartRequest || c.Unexplained != 0
	report.Network.Unhealthy = report.Network.Level >= ascend.SubHealthFault
	report.Lost = c.active(ascend.CodeLostCard)
	if curable >= ascend.RestartRequest && known <= ascend.RestartNPU {
		report.ResetLevel = curable
	}
	return report
}
