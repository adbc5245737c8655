package health

import (
	"testing"

	"github.com/berth/berth/ascend"
)

func switchConfig() Config { return parse(SwitchCodes, "x", []byte(testSwitchCodes)).Config }

func portDown(peer, chip, port uint16, assertion ascend.Assertion) ascend.SwitchEvent {
	return ascend.SwitchEvent{Type: 0x08520003, Subtype: noSubtype, PeerDevice: peer, PeerPort: 3, Chip: chip, Port: port, Assertion: assertion}
}

func TestSwitchLevels(t *testing.T) {
	for _, row := range []struct {
		event               ascend.SwitchEvent
		code, level, status string
	}{
		{ascend.SwitchEvent{Type: 9}, "", "NotHandle", "Healthy"},
		{portDown(2, 0, 0, 0), "[0x08520003,na,L2,na]", "NotHandle", "Healthy"},
		{ascend.SwitchEvent{Type: 1, Subtype: 1}, "[0x00000001,1,cpu,na]", "SubHealthFault", "SubHealthy"},
		{ascend.SwitchEvent{Type: 1, Subtype: 2}, "[0x00000001,2,cpu,na]", "RestartRequest", "UnHealthy"},
		{ascend.SwitchEvent{Type: 1, Subtype: 3}, "[0x00000001,3,cpu,na]", "PreSeparate", "PreSeparate"},
		{ascend.SwitchEvent{Type: 1, Subtype: 4}, "[0x00000001,4,cpu,na]", "Separate", "UnHealthy"},
		{portDown(1, 2, 7, 0), "[0x08520003,na,npu,na]", "Separate", "UnHealthy"},
		{ascend.SwitchEvent{Type: 0xAB, Subtype: 5, PeerDevice: 3}, "[0x000000ab,5,na,na]", "Separate", "UnHealthy"},
		{ascend.SwitchEvent{Type: 0xAB, Subtype: 5, Port: wholeSwitch}, "[0x000000ab,5,na,na]", "Separate", "UnHealthy"},
	} {
		var s Switches
		row.event.Assertion = ascend.Raised
		s.Event(row.event, at(1))
		report := s.Report(switchConfig())
		equal(t, row.code, []string{report.Level.String(), report.Level.NodeStatus()}, []string{row.level, row.status})
		var want []SwitchFault
		if row.event.RaisedAt = at(1); row.code != "" {
			want = []SwitchFault{{row.event, row.code, report.Level}}
		}
		equal(t, "faults", report.Faults, want)
	}
	equal(t, "no fault", []string{SwitchNormal.String(), SwitchNormal.NodeStatus()}, []string{"", "Healthy"})
}

func TestSwitchEventsAndPolls(t *testing.T) {
	var s Switches
	ports := func(when string, want ...uint16) {
		t.Helper()
		var got []uint16
		for _, f := range s.Report(switchConfig()).Faults {
			got = append(got, f.Port)
		}
		equal(t, "ports after "+when, got, want)
	}
	one, two := portDown(1, 0, 1, ascend.Raised), portDown(1, 0, 2, ascend.Raised)
	s.Poll([]ascend.SwitchEvent{one}, at(0), at(0))
	s.Event(two, at(10))
	s.Poll([]ascend.SwitchEvent{one}, at(9), at(11))
	ports("a poll from before the raise", 1, 2)
	equal(t, "time", s.Report(switchConfig()).Faults[0].RaisedAt, at(0))
	s.Event(portDown(1, 0, 1, ascend.Recovered), at(20))
	s.Poll([]ascend.SwitchEvent{one, two}, at(19), at(21))
	ports("a poll from before the recovery", 2)
	s.Event(portDown(1, 0, 3, ascend.OneOff), at(30))
	s.Poll([]ascend.SwitchEvent{one}, at(33), at(33))
	ports("lost events and a one-off", 3, 1)
	s.Poll(nil, at(40), at(40))
	equal(t, "report", s.Report(switchConfig()), SwitchReport{})
}

func TestLosingEveryUplinkSeparatesTheNode(t *testing.T) {
	var s Switches
	for port := range uint16(15) {
		s.Event(portDown(peerL2, 0, port, ascend.Raised), at(0))
	}
	again := portDown(peerL2, 0, 0, ascend.Raised)
	again.Subtype = 7
	for _, e := range []ascend.SwitchEvent{
		again, portDown(peerL2, 1, 15, ascend.Raised), portDown(peerL2, 0, 16, ascend.OneOff), portDown(peerL2, 0, wholeSwitch, ascend.Raised),
	} {
		s.Event(e, at(0))
	}
	equal(t, "level with 15 ports", s.Report(switchConfig()).Level, SwitchNotHandle)
	s.Event(portDown(peerL2, 0, 15, ascend.Raised), at(0))
	equal(t, "level with 16 ports", s.Report(switchConfig()).Level, SwitchSeparate)
}

func TestSwitchStormIsBoundedAndClearedByAPoll(t *testing.T) {
	var s Switches
	s.Event(portDown(1, 0, 0, ascend.Raised), at(0))
	var list []ascend.SwitchEvent
	for i := range uint32(2 * maxSwitchFaults) {
		list = append(list, ascend.SwitchEvent{Type: 100 + i, Assertion: ascend.Raised})
		s.Event(list[i], at(0))
	}
	equal(t, "faults kept", len(s.faults), maxSwitchFaults)
	equal(t, "level in the storm", s.Report(switchConfig()).Level, SwitchSeparate)
	s.Poll(list[:fullList], at(10), at(10))
	equal(t, "faults after a long list", len(s.faults), fullList)
	equal(t, "level after a long list", s.Report(switchConfig()).Level, SwitchNotHandle)
}
