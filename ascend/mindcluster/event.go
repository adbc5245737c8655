package mindcluster

import (
	"cmp"
	"fmt"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/health"
)

// EventComponent is the source and the reporting controller of all Events.
const EventComponent = "device-plugin"

// Event is a Kubernetes Event about the plugin's pod. Make one with
// [FaultEvent] or [NewEvent].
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

// FaultEvent reports what has happened to one of node's chips. The time is shown
// in its own location.
func FaultEvent(node string, inv ascend.Inventory, names ascend.Names, e health.Notice) Event {
	if len(e.Released) > 0 {
		released := encodeReasons(names, map[ascend.PhysicalID][]health.Escalation{e.Chip: e.Released})
		return NewEvent("EventReleaseUpgradeFault", released, e.Time)
	}
	reason := "Notice"
	switch e.Assertion {
	case ascend.Raised:
		reason = "Occur"
	case ascend.Recovered:
		reason = "Recovery"
	}
	chip, _ := inv.Chip(e.Chip)
	address := fmt.Sprintf("cardID:%d, deviceID:%d", chip.Card, chip.Slot)
	if inv.Family == ascend.FamilyA5 {
		address = fmt.Sprintf("logicID:%d", chip.Logic)
	}
	return Event{
		Time: e.Time, Warning: e.Assertion == ascend.Raised, Reason: reason, Action: e.Level.String(),
		Message: fmt.Sprintf("device fault, nodeName:%s, assertion:%s, %s, faultCodes:%s, faultLevelName:%s, alarmRaisedTime:%s",
			node, reason, address, cmp.Or(e.Spelling, e.Code.String()), e.Level, e.Time.Format(time.DateTime)),
		after: fmt.Sprint(chip.Logic),
	}
}

// NewEvent makes an Event of any other kind. Its reason is one word in CamelCase.
func NewEvent(reason, message string, at time.Time) Event {
	return Event{Time: at, Reason: reason, Action: reason, Message: message, before: reason + "."}
}
