package sim

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/berth/berth/ascend"
)

// AllChips makes [Driver.Fail] or [Driver.Hang] apply to every chip, and to
// calls that concern none.
const AllChips ascend.PhysicalID = -1

// Fault is a fault of a chip.
type Fault struct {
	Code     ascend.FaultCode
	Severity ascend.Severity
	// SurvivesReset keeps the fault active when the chip boots.
	SurvivesReset bool
}

func (d *Driver) locked(f func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	f()
}

// with runs f on a chip, under the lock.
func (d *Driver) with(id ascend.PhysicalID, f func(*chip)) {
	i := slices.IndexFunc(d.chips, func(c *chip) bool { return c.Physical == id })
	if i < 0 {
		panic(fmt.Sprintf("the simulated node has no chip with physical ID %d", id))
	}
	d.locked(func() { f(d.chips[i]) })
}

// Raise makes a fault active, in place of any with its code, and sends the event.
func (d *Driver) Raise(id ascend.PhysicalID, fault Fault) {
	d.with(id, func(c *chip) {
		c.faults = append(slices.DeleteFunc(c.faults, func(f Fault) bool { return f.Code == fault.Code }), fault)
		d.emit(c, fault, ascend.Raised)
	})
}

// Clear ends a fault, if it is active, and sends the event.
func (d *Driver) Clear(id ascend.PhysicalID, code ascend.FaultCode) {
	d.with(id, func(c *chip) { d.clear(c, func(f Fault) bool { return f.Code == code }) })
}

// Emit sends an event and leaves the active faults alone. That makes a one-off
// fault, or an event that the code list does not reflect yet.
func (d *Driver) Emit(id ascend.PhysicalID, fault Fault, assertion ascend.Assertion) {
	d.with(id, func(c *chip) { d.emit(c, fault, assertion) })
}

// Overflow sends the event by which a binding says that it has dropped others.
// A real driver has none, so it does not pass through a C library.
func (d *Driver) Overflow() {
	d.locked(func() {
		for subscriber := range d.subscribers {
			subscriber.events.send(ascend.Event{Overflow: true})
		}
	})
}

// Mute decides whether the events of chips and switches are lost, so that only
// a poll finds a change.
func (d *Driver) Mute(muted bool) { d.locked(func() { d.muted = muted }) }

func (d *Driver) clear(c *chip, ends func(Fault) bool) {
	for _, fault := range c.faults {
		if ends(fault) {
			d.emit(c, fault, ascend.Recovered)
		}
	}
	c.faults = slices.DeleteFunc(c.faults, ends)
}

func (d *Driver) emit(c *chip, fault Fault, assertion ascend.Assertion) {
	if d.muted {
		return
	}
	for subscriber := range d.subscribers {
		subscriber.events.send(ascend.Event{Chip: c.Logic, Code: fault.Code, Severity: fault.Severity, Assertion: assertion})
	}
}

// Switch sends a switch event. By its assertion, the fault also joins or leaves
// the active ones.
func (d *Driver) Switch(event ascend.SwitchEvent) {
	identity := func(e ascend.SwitchEvent) ascend.SwitchEvent {
		e.Severity, e.Assertion, e.RaisedAt = 0, 0, time.Time{}
		return e
	}
	d.locked(func() {
		if event.Assertion != ascend.OneOff {
			d.switchFaults = slices.DeleteFunc(d.switchFaults, func(e ascend.SwitchEvent) bool { return identity(e) == identity(event) })
		}
		if event.Assertion == ascend.Raised {
			d.switchFaults = append(d.switchFaults, event)
		}
		if d.muted {
			return
		}
		for subscriber := range d.subscribers {
			subscriber.switches.send(event)
		}
	})
}

// Drop takes the chip's card, with all its chips, off the bus. They stay listed,
// and no event tells of it.
func (d *Driver) Drop(id ascend.PhysicalID) { d.setDropped(id, true) }

// Restore undoes [Driver.Drop].
func (d *Driver) Restore(id ascend.PhysicalID) { d.setDropped(id, false) }

func (d *Driver) setDropped(id ascend.PhysicalID, dropped bool) {
	d.with(id, func(c *chip) {
		for _, other := range d.chips {
			if other.Card == c.Card {
				other.dropped = dropped
			}
		}
	})
}

// Hide makes a chip one that has not come up: Init finds it missing.
func (d *Driver) Hide(id ascend.PhysicalID) { d.with(id, func(c *chip) { c.hidden = true }) }

// Reveal undoes [Driver.Hide]. The next Init finds the chip.
func (d *Driver) Reveal(id ascend.PhysicalID) { d.with(id, func(c *chip) { c.hidden = false }) }

// Fail makes a call return status, for one chip or [AllChips], until undo is called.
func (d *Driver) Fail(call Call, id ascend.PhysicalID, status ascend.Status) (undo func()) {
	if status == 0 {
		panic("status 0 is no failure")
	}
	return d.addRule(&rule{call: call, chip: id, status: status})
}

// Hang makes a call block, for one chip or [AllChips], until release is called.
// It then goes on as usual. release may be called again.
func (d *Driver) Hang(call Call, id ascend.PhysicalID) (release func()) {
	return d.addRule(&rule{call: call, chip: id})
}

func (d *Driver) addRule(r *rule) (remove func()) {
	if r.chip != AllChips {
		d.with(r.chip, func(*chip) {})
	}
	d.locked(func() { d.rules = append(d.rules, r) })
	return func() {
		d.locked(func() { d.rules = slices.DeleteFunc(d.rules, func(o *rule) bool { return o == r }) })
		d.changed.Broadcast()
	}
}

// SetProcesses replaces the processes that have the chip open.
func (d *Driver) SetProcesses(id ascend.PhysicalID, processes ...ascend.Process) {
	d.with(id, func(c *chip) { c.processes = copyOf(processes) })
}

// AddVNPU creates a vNPU behind the caller's back. It checks neither the
// template nor the capacity.
func (d *Driver) AddVNPU(id ascend.PhysicalID, template ascend.Template) (vnpu ascend.VNPU) {
	d.with(id, func(c *chip) { vnpu = c.split(template) })
	return vnpu
}

// RemoveVNPU destroys a vNPU, if it exists, behind the caller's back.
func (d *Driver) RemoveVNPU(id ascend.PhysicalID, vnpu ascend.VNPUID) {
	d.with(id, func(c *chip) { c.remove(vnpu) })
}

// SetShareMode sets what ShareMode answers. It starts false.
func (d *Driver) SetShareMode(id ascend.PhysicalID, shared bool) {
	d.with(id, func(c *chip) { c.shared = shared })
}

// SetIP changes the chip's address. The zero address removes it.
func (d *Driver) SetIP(id ascend.PhysicalID, ip netip.Addr) { d.with(id, func(c *chip) { c.IP = ip }) }

// Calls is the number of driver calls begun so far: of the given kinds, or of all.
func (d *Driver) Calls(kinds ...Call) (total int) {
	d.locked(func() {
		for call, count := range d.counts {
			if len(kinds) == 0 || slices.Contains(kinds, call) {
				total += count
			}
		}
	})
	return total
}

// Overlaps is the number of calls begun while another of the same process ran.
func (d *Driver) Overlaps() (count int) {
	d.locked(func() { count = d.overlaps })
	return count
}

// Subscribed reports whether any process is subscribed to the chips' events.
func (d *Driver) Subscribed() (subscribed bool) {
	d.locked(func() {
		for subscriber := range d.subscribers {
			subscribed = subscribed || subscriber.events != nil
		}
	})
	return subscribed
}

// Resets are the resets so far, oldest first.
func (d *Driver) Resets() (resets []Reset) {
	d.locked(func() { resets = copyOf(d.resets) })
	return resets
}

// VNPUs are the chip's present vNPUs.
func (d *Driver) VNPUs(id ascend.PhysicalID) (vnpus []ascend.VNPU) {
	d.with(id, func(c *chip) { vnpus = copyOf(c.VNPUs) })
	return vnpus
}

// SingleDie is what SetSingleDie last set.
func (d *Driver) SingleDie() (single bool) {
	d.locked(func() { single = d.singleDie })
	return single
}
