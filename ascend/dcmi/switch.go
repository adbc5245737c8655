package dcmi

// #include "glue.h"
import "C"

import (
	"fmt"
	"time"
	"unsafe"

	"github.com/berth/berth/ascend"
)

// switchStatus translates the switch library's codes, which are DCMI's numbers
// with other meanings.
func switchStatus(name string, code int32) error {
	const tooManyProcesses, tooManySubscriptions = -8010, -8014
	meaning := ascend.StatusInternal
	switch code {
	case 0:
		return nil
	case tooManyProcesses, tooManySubscriptions:
		// StatusInUse would say that this process has its subscription.
		return fmt.Errorf("%s returned %d, too many processes or subscriptions: %w", name, code, meaning)
	case int32(ascend.StatusUnsupported):
		meaning = ascend.StatusUnsupported
	}
	return fmt.Errorf("%s returned %d: %w", name, code, meaning)
}

// switches loads and starts the switch library, trying again until that works.
func (d *Driver) switches() (*library, error) {
	const alreadyInitialised = -8017
	if d.switchLib != nil {
		return d.switchLib, nil
	}
	lib, err := d.search.load("liblingqu-dcmi.so")
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ascend.StatusUnsupported, err)
	}
	code, err := lib.call("lq_dcmi_init", args{})
	if err == nil && code != alreadyInitialised {
		err = switchStatus("lq_dcmi_init", code)
	}
	if err != nil {
		return nil, err
	}
	d.switchLib = lib
	return lib, nil
}

// SwitchFaults implements [ascend.Monitor].
func (d *Driver) SwitchFaults() ([]ascend.SwitchEvent, error) {
	const name, maxCapacity = "lq_dcmi_get_fault_info", 65535
	lib, err := d.switches()
	if err != nil {
		return nil, err
	}
	for capacity := 128; ; capacity = min(8*capacity, maxCapacity) {
		list := make([]C.switch_event, capacity)
		var count uint32
		code, err := lib.call(name, args{before: []int32{int32(capacity)}, first: unsafe.Pointer(&count), second: unsafe.Pointer(&list[0])})
		if err == nil {
			err = switchStatus(name, code)
		}
		if err == nil {
			err = within("the number of switch faults", count, 0, capacity)
		}
		if err != nil {
			return nil, err
		}
		if int(count) == capacity && capacity < maxCapacity {
			continue // the library cuts a list off without saying so
		}
		var faults []ascend.SwitchEvent
		for i := range count {
			faults = append(faults, switchEvent(&list[i].fault))
		}
		return faults, nil
	}
}

// SubscribeSwitch implements [ascend.Monitor]. If deliver falls more than a
// thousand events behind, later ones are dropped without notice.
func (d *Driver) SubscribeSwitch(deliver func(ascend.SwitchEvent)) error {
	const name = "lq_dcmi_subscribe_fault_event"
	lib, err := d.switches()
	if err != nil {
		return err
	}
	function, err := lib.symbol(name)
	if err != nil {
		return err
	}
	start := func() error { return switchStatus(name, int32(C.berth_subscribe_switch(function))) }
	return listen(d, C.SWITCH_QUEUE, start, func(fault *C.switch_fault) { deliver(switchEvent(fault)) }, func() {})
}

func switchEvent(fault *C.switch_fault) ascend.SwitchEvent {
	event := ascend.SwitchEvent{
		Type: uint32(fault.kind), Subtype: uint32(fault.subkind),
		PeerDevice: uint16(fault.peer_device), PeerPort: uint16(fault.peer_port),
		Chip: uint16(fault.chip), Port: uint16(fault.port),
		Severity: ascend.Severity(fault.severity), Assertion: ascend.Assertion(fault.assertion),
	}
	if fault.raised_ms != 0 {
		event.RaisedAt = time.UnixMilli(int64(fault.raised_ms))
	}
	return event
}
