package health

import (
	"errors"
	"slices"
	"time"

	"github.com/berth/berth/ascend"
)

// history is the part of a chip that is saved.
type history struct {
	// Faults are in the order of their arrival.
	Faults      []fault      `json:"faults,omitempty"`
	Raises      []raise      `json:"raises,omitempty"`
	Escalations []escalation `json:"escalations,omitempty"`
	// Released has the last escalation that ended, for each code and type, so
	// that an outdated ConfigMap cannot bring it back.
	Released []Escalation `json:"released,omitempty"`
	// Link is what hccn_tool has to say against clearing a link-down fault.
	Link LinkState `json:"link,omitempty"`
	// Unexplained is as in [Report].
	Unexplained ascend.Severity `json:"unexplained,omitempty"`
}

// fault is a code that is active, or was so lately that a poll may still list it.
type fault struct {
	Code     ascend.FaultCode `json:"code"`
	Active   bool             `json:"active,omitempty"`
	Since    time.Time        `json:"since,omitzero"`
	Severity ascend.Severity  `json:"severity,omitempty"`
	Basis    basis            `json:"basis,omitempty"`
	// Settled is when polls must have started to be believed about this code.
	Settled time.Time `json:"settled,omitzero"`
	// Recovered is the time of a recover event that awaits confirmation.
	Recovered time.Time `json:"recovered,omitzero"`
	// ShownUntil is set while a one-off, which is never active, is reported.
	ShownUntil time.Time `json:"shownUntil,omitzero"`
	// Uncounted marks a real raise that counts if it outlasts its duration rule.
	Uncounted bool `json:"uncounted,omitempty"`
	// Echo marks a fault that ended on an event's word alone. Until the driver's
	// list has been seen without it, finding it there is no new raise.
	Echo bool `json:"echo,omitempty"`
	// Unlisted marks a link-down fault that is not in the driver's list.
	Unlisted bool `json:"unlisted,omitempty"`
}

// seen says which sources have been read since the start or our last reset.
// What a first reading finds may have stood for long, so it is no raise.
type seen struct{ codes, health, link bool }

type chip struct {
	history
	config *Config
	notify func(Notice)
	now    time.Time

	seen seen
	// waiting stops the release timers until the first complete list.
	waiting bool
	// restored are the saved codes that nothing has shown to stand still. Their
	// duration timers are stopped.
	restored map[ascend.FaultCode]bool
	// unexplained is set if no code accounted for the last health value.
	unexplained bool
	// suspect is set if that value was also major or worse.
	suspect    bool
	resetting  bool
	resetEnded time.Time
	lastPoll   time.Time
	pollWanted time.Time
	// linkSettled is when hccn_tool must have started to be believed.
	linkSettled time.Time
	// linkFailures counts the runs of hccn_tool since its last answer.
	linkFailures int
}

// find gives a pointer that is valid until Faults is changed.
func (c *chip) find(code ascend.FaultCode) *fault {
	if i := slices.IndexFunc(c.Faults, func(f fault) bool { return f.Code == code }); i >= 0 {
		return &c.Faults[i]
	}
	return nil
}

func (c *chip) active(code ascend.FaultCode) bool {
	f := c.find(code)
	return f != nil && f.Active
}

// put makes f the latest arrival. On a chip that is full the least important
// fault makes way, which may be f itself.
func (c *chip) put(f fault) {
	c.Faults = append(slices.DeleteFunc(c.Faults, func(old fault) bool { return old.Code == f.Code }), f)
	if len(c.Faults) <= maxFaults {
		return
	}
	victim, lowest := -1, 0
	for i, f := range c.Faults {
		if weight, ok := c.weight(f); ok && (victim < 0 || weight < lowest) {
			victim, lowest = i, weight
		}
	}
	if victim >= 0 {
		c.Faults = slices.Delete(c.Faults, victim, victim+1)
	}
}

// weight ranks a fault for keeping. It reports false for one that must be kept
// because the tables name it: they bound the number of those.
func (c *chip) weight(f fault) (int, bool) {
	_, listed := c.config.fixedLevel(f.Code)
	_, counted := c.config.rule(ByFrequency, f.Code)
	_, timed := c.config.rule(ByDuration, f.Code)
	if listed || counted || timed {
		return 0, false
	}
	level, _ := c.config.level(f)
	switch {
	case f.Active:
		return 2*int(level) + 1, true
	case !f.ShownUntil.IsZero():
		return 2 * int(level), true
	}
	return 0, true
}

func (c *chip) announce(f fault, assertion ascend.Assertion) {
	level, _ := c.config.level(f)
	c.notify(Notice{Assertion: assertion, Code: f.Code, Spelling: c.config.spelling(f.Code), Level: level})
}

// begin records a fault that has just been found, and counts it if it is news.
func (c *chip) begin(f fault, news bool) {
	f.Since = c.now
	delete(c.restored, f.Code)
	if news && !c.resetting {
		if _, timed := c.config.rule(ByDuration, f.Code); timed {
			f.Uncounted = f.Active
		} else {
			c.count(f.Code, c.now)
		}
	}
	c.put(f)
	c.restartRelease(f.Code)
}

// end clears an active fault.
func (c *chip) end(f *fault) {
	c.announce(*f, ascend.Recovered)
	settled := c.now
	if !f.Recovered.IsZero() {
		settled = later(settled, f.Recovered.Add(listLag))
	}
	*f = fault{Code: f.Code, Settled: settled}
	c.restartRelease(f.Code)
	if f.Code == ascend.CodeLinkDown {
		c.linkSettled = later(c.linkSettled, c.now)
	}
}

func (c *chip) event(e ascend.Event) {
	if e.Code == ascend.CodeResetFinished {
		c.pollWanted = c.now
		return
	}
	settled := c.now.Add(listLag)
	if e.Code == ascend.CodeLinkDown {
		c.linkSettled = settled
	}
	f := c.find(e.Code)
	switch e.Assertion {
	case ascend.Recovered:
		c.recover(e.Code)
	case ascend.Raised, ascend.OneOff:
		if f != nil && f.Active && f.Recovered.IsZero() {
			// A repeat, or the event of what a poll found first.
			f.Settled = settled
			delete(c.restored, e.Code)
			f.rate(e.Severity)
			if e.Assertion == ascend.OneOff {
				c.recover(e.Code)
			}
			return
		}
		// The driver may not have dropped a fault whose recovery is unconfirmed.
		standing := f != nil && f.Active
		if standing {
			c.announce(*f, ascend.Recovered)
		}
		raised := fault{Code: e.Code, Active: true, Settled: settled}
		if e.Assertion == ascend.OneOff {
			raised.Active, raised.Echo, raised.ShownUntil = standing, true, c.now.Add(oneOffShown)
		}
		raised.rate(e.Severity)
		c.begin(raised, true)
		c.announce(raised, e.Assertion)
		if standing && e.Assertion == ascend.OneOff {
			c.recover(e.Code)
		}
	}
}

func (c *chip) recover(code ascend.FaultCode) {
	f := c.find(code)
	if f == nil {
		c.put(fault{Code: code})
		if f = c.find(code); f == nil {
			return
		}
	}
	switch {
	case code == ascend.CodeLinkDown:
		// The list is not known to follow the link, so the event is believed.
		if f.Active {
			c.end(f)
		}
		f.Echo, f.Settled = true, c.now.Add(listLag)
		if c.Link == LinkDown {
			c.Link = LinkUp
		}
	case f.Active:
		f.Recovered, f.Settled = c.now, c.now
	default:
		f.Settled = c.now.Add(listLag)
	}
}

func (c *chip) poll(r Reading) {
	if r.Started.Before(c.lastPoll) {
		return
	}
	c.lastPoll = r.Started
	inReset := c.resetting || r.Started.Before(c.resetEnded)
	lost := errors.Is(r.HealthErr, ascend.StatusNotReady)
	answers := r.HealthErr == nil && r.Health <= ascend.SeverityCritical
	if r.CodesErr != nil {
		r.Codes = nil
	}
	// What is missing from a cut list, or from that of a lost card, may stand.
	whole := r.CodesErr == nil && !lost && len(r.Codes) < fullList
	// So may what is missing from a list that is too good for the health value.
	complete := whole && (!answers || c.plausible(r))

	var found []ascend.FaultCode
	for _, code := range r.Codes {
		if code != 0 && code != ascend.CodeResetFinished && c.listed(code, r.Started, c.seen.codes && !inReset) {
			found = append(found, code)
		}
	}
	if lost && !inReset && c.listed(ascend.CodeLostCard, r.Started, c.seen.health) {
		found = append(found, ascend.CodeLostCard)
	}
	for i := range c.Faults {
		f := &c.Faults[i]
		confirmed := whole && !f.Recovered.IsZero()
		gone := complete || confirmed
		if f.Code == ascend.CodeLostCard {
			gone = answers || confirmed
		}
		if gone && !r.Started.Before(f.Settled) && !slices.Contains(r.Codes, f.Code) {
			c.unlisted(f)
		}
	}
	c.Faults = slices.DeleteFunc(c.Faults, func(f fault) bool {
		return !f.Active && !f.Echo && f.ShownUntil.IsZero() && !r.Started.Before(f.Settled)
	})
	if answers && r.CodesErr == nil {
		c.rate(r)
	}
	if answers && !inReset {
		c.explain(r)
	}
	for _, code := range found {
		if f := c.find(code); f != nil {
			c.announce(*f, ascend.Raised)
		}
	}

	c.waiting = c.waiting && !complete
	if !inReset {
		c.seen.codes = c.seen.codes || complete
		c.seen.health = c.seen.health || answers || lost
	}
	if r.CodesErr == nil && !r.Started.Before(c.pollWanted) {
		c.pollWanted = time.Time{}
	}
}

// listed takes note that a poll found code, and reports whether that raised it.
func (c *chip) listed(code ascend.FaultCode, started time.Time, news bool) bool {
	delete(c.restored, code)
	raised := fault{Code: code, Active: true, Settled: started}
	if f := c.find(code); f != nil {
		switch {
		case started.Before(f.Settled):
			return false
		case f.Active:
			f.Unlisted = false
			return false
		case f.Echo && code == ascend.CodeLinkDown:
			return false
		case f.Echo:
			raised.Severity, raised.Basis, news = f.Severity, f.Basis, false
		}
	}
	c.begin(raised, news)
	if code == ascend.CodeLinkDown {
		c.linkSettled = later(c.linkSettled, started)
	}
	return true
}

// unlisted takes note that a poll which is believed did not find f.
func (c *chip) unlisted(f *fault) {
	f.Echo = false
	switch {
	case !f.Active:
	case f.Code == ascend.CodeLinkDown && c.Link != LinkUnknown:
		// A link can be down without being listed, so the tool has the last word.
		f.Unlisted = true
	default:
		c.end(f)
	}
}

func (c *chip) link(state LinkState, started time.Time) {
	if started.Before(c.linkSettled) || c.resetting || started.Before(c.resetEnded) {
		return
	}
	c.linkSettled = started
	if c.linkFailures++; state != LinkUnknown {
		c.linkFailures = 0
	} else if c.Link == LinkDown {
		if c.linkFailures < maxLinkFailures {
			return
		}
		c.seen.link = false // The link may be down all along.
	}
	news := c.seen.link
	c.Link, c.seen.link = state, c.seen.link || state != LinkUnknown
	switch f := c.find(ascend.CodeLinkDown); {
	case f == nil || !f.Active:
		if state == LinkDown {
			raised := fault{Code: ascend.CodeLinkDown, Active: true, Settled: started, Unlisted: true}
			c.begin(raised, news)
			c.announce(raised, ascend.Raised)
		}
	case state == LinkDown:
		delete(c.restored, f.Code)
	case f.Unlisted:
		c.end(f)
	default:
		// The tool does not object, so the fault ends when the driver drops it.
		c.Link = LinkUnknown
	}
}

// clampTimes keeps a clock that was set back from stalling restored timers.
func (c *chip) clampTimes() {
	clamp := func(t *time.Time, ahead time.Duration) {
		if limit := c.now.Add(ahead); t.After(limit) {
			*t = limit
		}
	}
	for i := range c.Faults {
		f := &c.Faults[i]
		clamp(&f.Since, 0)
		clamp(&f.Recovered, 0)
		clamp(&f.Settled, listLag)
		clamp(&f.ShownUntil, oneOffShown)
	}
	for i := range c.Raises {
		clamp(&c.Raises[i].Time, 0)
	}
	for i := range c.Escalations {
		clamp(&c.Escalations[i].Quiet, 0)
	}
}
