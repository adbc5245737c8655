package health

import (
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/ascend"
)

const (
	// listLag is how far the driver's list of codes may trail its events.
	listLag = 2 * time.Second
	// oneOffShown is how long a one-off fault stays in reports.
	oneOffShown = 5 * time.Second
	// fullList is the length at which the driver cuts a list off.
	fullList   = 128
	maxFaults  = 2 * fullList
	maxNotices = 256
	// maxLinkFailures in a row make hccn_tool's last "down" lapse.
	maxLinkFailures = 3
)

// Tracker follows the faults of a node's chips. Every method that takes now
// first lets the time pass up to then.
type Tracker struct {
	config  Config
	chips   map[ascend.PhysicalID]*chip
	notices []Notice
	saved   State
}

// State is what a [Tracker] needs to go on after a restart. Store it as JSON;
// its content is private. The zero value knows of no faults.
type State struct {
	Chips map[ascend.PhysicalID]history `json:"chips,omitempty"`
}

// Reading is the outcome of polling a chip, as [ascend.Monitor] gave it.
type Reading struct {
	// Started is a time no later than the first of the two driver calls.
	Started time.Time
	// Codes is ignored if CodesErr is set.
	Codes    []ascend.FaultCode
	CodesErr error
	// Health is ignored if HealthErr is set. [ascend.StatusNotReady] means that
	// the card is lost; any other error changes nothing.
	Health    ascend.Severity
	HealthErr error
}

// NewTracker goes on from a saved state. Faults may have changed meanwhile, so a
// saved one is not escalated by time until it has been found again, and no
// escalation ends by time until a [Tracker.Poll] has given the chip's whole list.
func NewTracker(config Config, saved State, now time.Time) *Tracker {
	t := &Tracker{config: config, chips: map[ascend.PhysicalID]*chip{}, saved: saved}
	for id, h := range saved.Chips {
		c := t.chip(id, now)
		c.history, c.waiting = h.clone(), true
		c.restored = map[ascend.FaultCode]bool{}
		for i, f := range c.Faults {
			c.restored[f.Code] = true
			if !f.Active {
				c.Faults[i].Settled = time.Time{} // Events were missed, so the list is the only witness.
			}
		}
		c.clampTimes()
	}
	t.Configure(config, now)
	return t
}

// chip finds or adds a chip, and brings it up to now.
func (t *Tracker) chip(id ascend.PhysicalID, now time.Time) *chip {
	c, ok := t.chips[id]
	if !ok {
		c = &chip{config: &t.config}
		c.notify = func(n Notice) {
			n.Chip, n.Time = id, c.now
			t.notices = append(t.notices[max(0, len(t.notices)+1-maxNotices):], n)
		}
		t.chips[id] = c
	}
	c.advance(now)
	return c
}

// Event applies an event of the chip id; its own Chip field is not used. An
// overflow names no chip and is ignored here: poll them all.
func (t *Tracker) Event(id ascend.PhysicalID, e ascend.Event, now time.Time) {
	if !e.Overflow && e.Code != 0 {
		t.chip(id, now).event(e)
	}
}

// Poll applies a reading, failed or not. Every chip should be polled every
// period, since that is what makes up for lost events.
func (t *Tracker) Poll(id ascend.PhysicalID, r Reading, now time.Time) {
	c := t.chip(id, now)
	c.poll(r)
	c.advance(now)
}

// Link applies the answer of an [HCCNTool] run that began at started.
func (t *Tracker) Link(id ascend.PhysicalID, state LinkState, started, now time.Time) {
	c := t.chip(id, now)
	c.link(state, started)
	c.advance(now)
}

// Unconfirmed gives the chips that should be polled ahead of their period,
// because a recovery awaits confirmation or a reset has ended. The time is that
// of the latest such cause: poll at once when it changes, then with backoff.
func (t *Tracker) Unconfirmed() map[ascend.PhysicalID]time.Time {
	chips := map[ascend.PhysicalID]time.Time{}
	for id, c := range t.chips {
		latest := c.pollWanted
		for _, f := range c.Faults {
			latest = later(latest, f.Recovered)
		}
		if !latest.IsZero() {
			chips[id] = latest
		}
	}
	return chips
}

// LinkUnconfirmed reports whether [HCCNTool] should be run for a chip ahead of
// its period: the driver does not list the link as down, and the tool's last
// answer is older than the fault.
func (t *Tracker) LinkUnconfirmed(id ascend.PhysicalID) bool {
	c, ok := t.chips[id]
	return ok && c.Link == LinkUp && c.active(ascend.CodeLinkDown) && c.find(ascend.CodeLinkDown).Unlisted
}

// SetResetting says whether we are resetting a chip. Meanwhile no fault counts
// towards an escalation and "not ready" is no lost card. It is not part of the
// [State]: after a restart, say it again before the first poll.
func (t *Tracker) SetResetting(id ascend.PhysicalID, resetting bool, now time.Time) {
	c := t.chip(id, now)
	if c.resetting && !resetting {
		c.resetEnded, c.pollWanted = now, now
		c.seen = seen{}
	}
	c.resetting = resetting
}

// Configure puts other tables in force. An escalation takes its rule's new
// level or ends with its rule. A manual separation outlives its rule, and so
// does any escalation while there is no faultCustomization.json.
func (t *Tracker) Configure(config Config, now time.Time) {
	t.Advance(now)
	t.config = config
	for _, id := range slices.Sorted(maps.Keys(t.chips)) {
		t.chips[id].applyRules()
	}
	t.Advance(now)
}

// Inherit adds what the device-info ConfigMap said of a chip at start: its
// escalations, whose Spelling is not used, and whether it was listed as manually
// separated. It removes nothing, and brings back nothing that this tracker has
// released. Configure first, or escalations end for want of their rules.
func (t *Tracker) Inherit(id ascend.PhysicalID, escalations []Escalation, separated bool, now time.Time) {
	t.chip(id, now).inherit(escalations, separated)
}

// Release ends a chip's manual separation at the operator's wish, and restarts
// the counts that led to it. It also ends the escalations that have no rule to
// end them. Other faults and escalations stay.
func (t *Tracker) Release(id ascend.PhysicalID, now time.Time) {
	t.chip(id, now).release(func(e escalation) bool {
		_, ruled := t.config.rule(e.Type, e.Code)
		return !ruled || e.Level == ascend.ManuallySeparateNPU
	})
}

// Advance lets the time pass.
func (t *Tracker) Advance(now time.Time) {
	for _, id := range slices.Sorted(maps.Keys(t.chips)) {
		t.chips[id].advance(now)
	}
}

// Next is the earliest time at which [Tracker.Advance] changes a report, or
// zero if nothing is pending. Any other call may change it.
func (t *Tracker) Next() time.Time {
	var next time.Time
	for _, c := range t.chips {
		if at, _ := c.next(); !at.IsZero() && (next.IsZero() || at.Before(next)) {
			next = at
		}
	}
	return next
}

// Notices gives, oldest first, what happened since the last call, up to the
// latest 256.
func (t *Tracker) Notices() []Notice {
	notices := t.notices
	t.notices = nil
	return notices
}

// Snapshot gives the state to save, and whether it differs from the one last
// given or restored. It copies nothing unless it does. Polls that find nothing
// new change nothing.
func (t *Tracker) Snapshot() (state State, changed bool) {
	for id, c := range t.chips {
		changed = changed || !c.equal(t.saved.Chips[id])
	}
	if changed {
		t.saved = State{Chips: map[ascend.PhysicalID]history{}}
		for id, c := range t.chips {
			if !c.equal(history{}) {
				t.saved.Chips[id] = c.clone()
			}
		}
	}
	return t.saved, changed
}

func (h history) clone() history {
	h.Faults, h.Escalations, h.Released = slices.Clone(h.Faults), slices.Clone(h.Escalations), slices.Clone(h.Released)
	h.Raises = slices.Clone(h.Raises)
	return h
}

func (h history) equal(o history) bool {
	return h.Link == o.Link && h.Unexplained == o.Unexplained &&
		slices.Equal(h.Faults, o.Faults) && slices.Equal(h.Raises, o.Raises) &&
		slices.Equal(h.Escalations, o.Escalations) && slices.Equal(h.Released, o.Released)
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
