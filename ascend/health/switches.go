package health

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/berth/berth/ascend"
)

const (
	wholeSwitch = 0xFFFF
	noSubtype   = 0xFFFFFFFF
	peerL2      = 2
	// uplinks is the number of a switch chip's ports to L2 whose loss cuts it off.
	uplinks         = 16
	maxSwitchFaults = 1024
)

// SwitchLevel is how a switch fault is handled. A greater level is more severe.
type SwitchLevel uint8

// The switch levels.
const (
	SwitchNormal SwitchLevel = iota
	SwitchNotHandle
	SwitchSubHealth
	SwitchRestartRequest
	SwitchPreSeparate
	SwitchSeparate
)

// String is the level as it is published: empty for [SwitchNormal].
func (l SwitchLevel) String() string {
	return [...]string{"", "NotHandle", "SubHealthFault", "RestartRequest", "PreSeparate", "Separate"}[min(l, SwitchSeparate)]
}

// NodeStatus is what the level means for the node, as it is published.
func (l SwitchLevel) NodeStatus() string {
	return [...]string{"Healthy", "Healthy", "SubHealthy", "UnHealthy", "PreSeparate", "UnHealthy"}[min(l, SwitchSeparate)]
}

// SwitchReport is the state of a node's switch chips.
type SwitchReport struct {
	Level SwitchLevel
	// Faults are those that the table lists, as they arrived.
	Faults []SwitchFault
}

// SwitchFault is a standing switch fault. Its RaisedAt is never zero.
type SwitchFault struct {
	ascend.SwitchEvent
	// Code is such as "[0x08520003,na,npu,na]".
	Code  string
	Level SwitchLevel
}

// Switches follows the faults of an A3's switch chips. The zero value knows of
// none. Nothing in it changes by time, and a poll restores it after a restart.
type Switches struct {
	faults []switchFault
}

type switchFault struct {
	ascend.SwitchEvent
	active bool
	// settled is when polls must have started to be believed about this fault.
	settled time.Time
}

func sameSwitchFault(a, b ascend.SwitchEvent) bool {
	return a.Type == b.Type && a.Subtype == b.Subtype && a.PeerDevice == b.PeerDevice && a.PeerPort == b.PeerPort &&
		a.Chip == b.Chip && a.Port == b.Port
}

// Event applies an event. A one-off stays until a poll 5 s or more later.
func (s *Switches) Event(e ascend.SwitchEvent, now time.Time) {
	switch e.Assertion {
	case ascend.Raised, ascend.Recovered:
		s.put(switchFault{e, e.Assertion == ascend.Raised, now.Add(listLag)}, now)
	case ascend.OneOff:
		s.put(switchFault{e, true, now.Add(oneOffShown)}, now)
	}
}

// Poll applies the whole list, whose reading began at started. After a failed read, do
// not call it: the last list stays.
func (s *Switches) Poll(list []ascend.SwitchEvent, started, now time.Time) {
	s.faults = slices.DeleteFunc(s.faults, func(f switchFault) bool {
		listed := slices.ContainsFunc(list, func(e ascend.SwitchEvent) bool { return sameSwitchFault(e, f.SwitchEvent) })
		return !started.Before(f.settled) && (!f.active || !listed)
	})
	for _, e := range list {
		if s.index(e) < 0 {
			s.put(switchFault{e, true, started}, now)
		}
	}
}

func (s *Switches) index(e ascend.SwitchEvent) int {
	return slices.IndexFunc(s.faults, func(f switchFault) bool { return sameSwitchFault(e, f.SwitchEvent) })
}

func (s *Switches) put(f switchFault, now time.Time) {
	if f.RaisedAt.IsZero() {
		f.RaisedAt = now
	}
	i := s.index(f.SwitchEvent)
	if i >= 0 && s.faults[i].active && f.active {
		s.faults[i].settled = f.settled
		if f.Assertion == ascend.Raised {
			s.faults[i].Assertion = ascend.Raised
		}
		return
	}
	if i < 0 && len(s.faults) >= maxSwitchFaults {
		// What has recovered makes way, or else the latest arrival, so that a storm
		// does not push out the faults that stood before it.
		if i = slices.IndexFunc(s.faults, func(f switchFault) bool { return !f.active }); i < 0 {
			if !f.active {
				return
			}
			i = len(s.faults) - 1
		}
	}
	if i >= 0 {
		s.faults = slices.Delete(s.faults, i, i+1)
	}
	s.faults = append(s.faults, f)
}

// Report rates the faults by config's switch table.
func (s *Switches) Report(config Config) SwitchReport {
	var report SwitchReport
	down, ports := map[[2]uint16]bool{}, map[uint16]int{}
	for _, f := range s.faults {
		if !f.active {
			continue
		}
		peer := "na"
		if f.Port != wholeSwitch && f.PeerDevice <= peerL2 {
			peer = [...]string{"cpu", "npu", "L2"}[f.PeerDevice]
		}
		code := switchCode(f.Type, f.Subtype, peer)
		level, listed := config.switches[code]
		if listed {
			report.Faults = append(report.Faults, SwitchFault{f.SwitchEvent, code, level})
		}
		report.Level = max(report.Level, level, SwitchNotHandle)
		if port := [2]uint16{f.Chip, f.Port}; peer == "L2" && f.Assertion == ascend.Raised && !down[port] {
			down[port] = true
			if ports[f.Chip]++; ports[f.Chip] == uplinks {
				report.Level = SwitchSeparate
			}
		}
	}
	return report
}

func switchCode(eventType, subtype uint32, peer string) string {
	sub := "na"
	if subtype != noSubtype {
		sub = strconv.FormatUint(uint64(subtype), 10)
	}
	return fmt.Sprintf("[0x%08x,%s,%s,na]", eventType, sub, peer)
}
