package mindcluster

import (
	"fmt"
	"time"

	"github.com/berth/berth/ascend"
)

// EventComponent is the source and the reporting controller of all Events.
const EventComponent = "device-plugin"

// Event is a Kubernetes Event about the plugin's pod. Make one with
// [FaultEvent], [ReleaseEvent] or [Notice].
type Event struct {
	Time                    time.Time
	Warning                 bool
	Reason, Action, Message string

	// The name has these before and after the time.
	before, after string
}

// Name is the Event's name when the plugin runs in the given pod.
func (e Event) Name(pod string) string {
	return fmt.Sprintf("%s.%s%d%s", pod, e.before, e.Time.UnixMilli(), e.after)
}

// ChipEvent is a change in a chip's faults.
type ChipEvent struct {
	Chip      ascend.Address
	Code      ascend.FaultCode
	Assertion ascend.Assertion
	// Level is the code's own, without escalations.
	Level ascend.Level
	// Time is shown in its own location.
	Time time.Time
}

// FaultEvent reports a change in the faults of one of node's chips.
func FaultEvent(node string, family ascend.Family, e ChipEvent) Event {
	reason := "Notice"
	switch e.Assertion {
	case ascend.Raised:
		reason = "Occur"
	case ascend.Recovered:
		reason = "Recovery"
	}
	chip := fmt.Sprintf("cardID:%d, deviceID:%d", e.Chip.Card, e.Chip.Slot)
	if family == ascend.FamilyA5 {
		chip = fmt.Sprintf("logicID:%d", e.Chip.Logic)
	}
	return Event{
		Time: e.Time, Warning: e.Assertion == ascend.Raised, Reason: reason, Action: e.Level.String(),
		Message: fmt.Sprintf("device fault, nodeName:%s, assertion:%s, %s, faultCodes:%s, faultLevelName:%s, alarmRaisedTime:%s",
			node, reason, chip, e.Code, e.Level, e.Time.Format(time.DateTime)),
		after: fmt.Sprint(e.Chip.Logic),
	}
}

// ReleaseEvent reports escalations that have ended.
func ReleaseEvent(names ascend.Names, released map[ascend.PhysicalID][]Reason, at time.Time) Event {
	return Notice("EventReleaseUpgradeFault", encodeReasons(names, released), at)
}

// Notice is an Event of any other kind. Its reason is one word in CamelCase.
func Notice(reason, message string, at time.Time) Event {
	return Event{Time: at, Reason: reason, Action: reason, Message: message, before: reason + "."}
}
