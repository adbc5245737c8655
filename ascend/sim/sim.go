// Package sim is a simulated Ascend node behind [ascend.Driver]. Its faults can
// be raised and cleared while it runs, and it records how it was used. It
// follows the driver's documentation; its hardware values are invented.
package sim

import (
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/berth/berth/ascend"
)

// Driver is one process's view of a simulated node. Besides [ascend.Driver] it
// has controls and observations, which are safe from any goroutine, also while
// a call hangs, and panic if given a physical ID that the node lacks.
type Driver struct {
	*node
	inCall atomic.Int32
	// These are guarded by node.mu.
	listed   map[*chip]bool // the snapshot; nil before Init
	events   *feed[ascend.Event]
	switches *feed[ascend.SwitchEvent]
}

var _ ascend.Driver = (*Driver)(nil)

// node is the hardware, and the record of its use.
type node struct {
	profile []byte // as JSON
	family  ascend.Family
	version string
	polls   int
	chips   []*chip

	mu           sync.Mutex
	changed      *sync.Cond // a hung call may be free to go on
	subscribers  map[*Driver]bool
	rules        []*rule
	muted        bool
	singleDie    bool
	switchFaults []ascend.SwitchEvent
	counts       map[Call]int
	overlaps     int
	resets       []Reset
}

type chip struct {
	Chip
	index     int
	faults    []Fault
	processes []ascend.Process
	shared    bool
	hidden    bool
	dropped   bool
	booting   bool
	unscanned bool // reset out of band, and waiting for Rescan
	pollsLeft int
}

// New returns a node of the profile that [Lookup] finds.
func New(profile string) (*Driver, error) {
	p, err := Lookup(profile)
	if err != nil {
		return nil, err
	}
	return FromProfile(p)
}

// FromProfile returns a node made from a copy of p.
func FromProfile(p Profile) (*Driver, error) {
	if p.Family.Traits().Base == "" {
		return nil, fmt.Errorf("simulator profile has the unknown family %q", p.Family)
	}
	encoded, err := json.Marshal(p)
	if err != nil {
		return nil, fmt.Errorf("copy simulator profile: %w", err)
	}
	n := &node{
		profile: encoded, family: p.Family, version: p.Version, polls: p.BootPolls,
		subscribers: map[*Driver]bool{}, counts: map[Call]int{},
	}
	n.changed = sync.NewCond(&n.mu)
	d := &Driver{node: n}
	for i, c := range d.Profile().Chips {
		if slices.ContainsFunc(n.chips, func(o *chip) bool {
			return o.Physical == c.Physical || o.Logic == c.Logic || o.Card == c.Card && o.Slot == c.Slot
		}) {
			return nil, fmt.Errorf("chip %d of the simulator profile shares an ID with an earlier one", i)
		}
		n.chips = append(n.chips, &chip{Chip: c, index: i, faults: c.Faults, shared: c.Shared})
		for call, status := range c.Fails {
			if status == 0 {
				return nil, fmt.Errorf("chip %d of the simulator profile fails %.40q with status 0, which is no failure", i, call)
			}
			n.rules = append(n.rules, &rule{call, c.Physical, status})
		}
	}
	return d, nil
}

// Profile returns a copy of the profile that the node was made from.
func (d *Driver) Profile() Profile {
	var p Profile
	if err := json.Unmarshal(d.profile, &p); err != nil {
		panic(err) // FromProfile encoded it
	}
	return p
}

// Attach returns the view of another process: it has its own snapshot and
// subscriptions, and shares the hardware, controls and observations.
func (d *Driver) Attach() *Driver { return &Driver{node: d.node} }

// Close ends both subscriptions and waits for a delivery in progress. The node
// lives on, and d can subscribe again as a restarted process would.
func (d *Driver) Close() error {
	d.mu.Lock()
	events, switches := d.events, d.switches
	d.events, d.switches = nil, nil
	delete(d.subscribers, d)
	d.mu.Unlock()
	events.stop()
	switches.stop()
	return nil
}

// Call names a method of [ascend.Driver].
type Call string

// The calls.
const (
	CallInit            Call = "Init"
	CallVersion         Call = "Version"
	CallList            Call = "List"
	CallPhysicalID      Call = "PhysicalID"
	CallChipInfo        Call = "ChipInfo"
	CallProduct         Call = "Product"
	CallBoard           Call = "Board"
	CallMainBoard       Call = "MainBoard"
	CallDieID           Call = "DieID"
	CallHBMSize         Call = "HBMSize"
	CallIP              Call = "IP"
	CallSuperPod        Call = "SuperPod"
	CallPCIAddress      Call = "PCIAddress"
	CallCPUAffinity     Call = "CPUAffinity"
	CallLink            Call = "Link"
	CallEIDs            Call = "EIDs"
	CallHealth          Call = "Health"
	CallFaultCodes      Call = "FaultCodes"
	CallSubscribe       Call = "Subscribe"
	CallSwitchFaults    Call = "SwitchFaults"
	CallSubscribeSwitch Call = "SubscribeSwitch"
	CallPartition       Call = "Partition"
	CallCreateVNPU      Call = "CreateVNPU"
	CallDestroyVNPU     Call = "DestroyVNPU"
	CallShareMode       Call = "ShareMode"
	CallSetSingleDie    Call = "SetSingleDie"
	CallProcesses       Call = "Processes"
	CallPartner         Call = "Partner"
	CallReset           Call = "Reset"
	CallOutOfBandReady  Call = "OutOfBandReady"
	CallPreReset        Call = "PreReset"
	CallRescan          Call = "Rescan"
	CallBooted          Call = "Booted"
)

// rule makes a call fail with status, or hang if that is 0.
type rule struct {
	call   Call
	chip   ascend.PhysicalID
	status ascend.Status
}

// do counts a call, applies the rules to it and then runs f under the lock.
// target is nil for a call that concerns no chip.
func (d *Driver) do(call Call, target *chip, f func() error) error {
	overlaps := d.inCall.Add(1) > 1
	defer d.inCall.Add(-1)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.counts[call]++
	if overlaps {
		d.overlaps++
	}

	applies := func(r *rule) bool {
		return r.call == call && (r.chip == AllChips || target != nil && r.chip == target.Physical)
	}
	for slices.ContainsFunc(d.rules, func(r *rule) bool { return applies(r) && r.status == 0 }) {
		d.changed.Wait()
	}
	if i := slices.IndexFunc(d.rules, applies); i >= 0 {
		return d.rules[i].status
	}
	return f()
}

// find resolves an address as the family's interface does. It returns nil for none.
func (d *Driver) find(call Call, a ascend.Address) *chip {
	byLogic := d.family == ascend.FamilyA5 || call == CallPhysicalID
	for _, c := range d.chips {
		if byLogic && c.Logic == a.Logic || !byLogic && c.Card == a.Card && c.Slot == a.Slot {
			return c
		}
	}
	return nil
}

// onChip makes a call that the host can serve even while the chip is down.
func (d *Driver) onChip(call Call, a ascend.Address, f func(*chip) error) error {
	c := d.find(call, a)
	return d.do(call, c, func() error {
		switch {
		case !d.listed[c]:
			return ascend.StatusInvalidDevice
		case c.hidden:
			return ascend.StatusNoDevice
		}
		return f(c)
	})
}

// ask makes a call that the chip itself has to answer.
func ask[T any](d *Driver, call Call, a ascend.Address, f func(*chip) (T, error)) (result T, err error) {
	err = d.onChip(call, a, func(c *chip) (err error) {
		switch {
		case !c.dropped && !c.booting:
			result, err = f(c)
			return err
		case call == CallFaultCodes && d.family != ascend.FamilyA5:
			return ascend.StatusInternal // the first-generation call hides the cause
		}
		return ascend.StatusNotReady
	})
	return result, err
}

// feed delivers values in order, from a goroutine of its own. A nil feed drops them.
type feed[T any] struct {
	mu      sync.Mutex
	queue   []T
	pending chan struct{}
	stopped chan struct{}
}

func newFeed[T any](deliver func(T)) *feed[T] {
	f := &feed[T]{pending: make(chan struct{}, 1), stopped: make(chan struct{})}
	go func() {
		defer close(f.stopped)
		for range f.pending {
			for value, ok := f.next(); ok; value, ok = f.next() {
				deliver(value)
			}
		}
	}()
	return f
}

func (f *feed[T]) next() (value T, ok bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if ok = len(f.queue) > 0; ok {
		value, f.queue = f.queue[0], f.queue[1:]
	}
	return value, ok
}

func (f *feed[T]) send(value T) {
	if f == nil {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.queue = append(f.queue, value)
	select {
	case f.pending <- struct{}{}:
	default:
	}
}

func (f *feed[T]) stop() {
	if f == nil {
		return
	}
	f.mu.Lock()
	f.queue = nil
	f.mu.Unlock()
	close(f.pending)
	<-f.stopped
}
