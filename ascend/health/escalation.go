package health

import (
	"slices"
	"time"

	"github.com/berth/berth/ascend"
)

// tick turns "for more than" into a time. Published times are milliseconds.
const tick = time.Millisecond

// raise is an occurrence that counts towards a frequency rule.
type raise struct {
	Code ascend.FaultCode `json:"code"`
	Time time.Time        `json:"time"`
}

type escalation struct {
	Escalation
	// Quiet is when the release time began, unless the code is active.
	Quiet time.Time `json:"quiet"`
}

func (e Escalation) sameCause(o Escalation) bool { return e.Code == o.Code && e.Type == o.Type }

func (c *chip) escalated(kind EscalationType, code ascend.FaultCode) *escalation {
	for i := range c.Escalations {
		if e := &c.Escalations[i]; e.Type == kind && e.Code == code {
			return e
		}
	}
	return nil
}

func (c *chip) escalate(e Escalation) {
	c.Escalations = append(c.Escalations, escalation{Escalation: e, Quiet: c.now})
}

func (c *chip) restartRelease(code ascend.FaultCode) {
	for i := range c.Escalations {
		if e := &c.Escalations[i]; e.Code == code {
			e.Quiet = c.now
		}
	}
}

func (c *chip) count(code ascend.FaultCode, at time.Time) {
	if e := c.escalated(ByFrequency, code); e != nil {
		e.Time = at
		return
	}
	rule, ok := c.config.rule(ByFrequency, code)
	if !ok {
		return
	}
	c.Raises = slices.DeleteFunc(c.Raises, func(r raise) bool { return r.Code == code && at.Sub(r.Time) > rule.window })
	c.Raises = append(c.Raises, raise{code, at})
	others := slices.DeleteFunc(slices.Clone(c.Raises), func(r raise) bool { return r.Code == code })
	if len(c.Raises)-len(others) >= rule.times {
		c.Raises = others
		c.escalate(Escalation{Code: code, Level: rule.level, Time: at, Type: ByFrequency})
	}
}

// release ends the escalations that match.
func (c *chip) release(match func(escalation) bool) {
	var released []Escalation
	c.Escalations = slices.DeleteFunc(c.Escalations, func(e escalation) bool {
		if !match(e) {
			return false
		}
		c.Released = append(slices.DeleteFunc(c.Released, e.sameCause), e.Escalation)
		e.Spelling = c.config.spelling(e.Code)
		released = append(released, e.Escalation)
		return true
	})
	if len(released) > 0 {
		c.Released = c.Released[max(0, len(c.Released)-maxFaults):]
		c.notify(Notice{Released: released})
	}
}

// applyRules brings escalations and counts in line with the configuration.
func (c *chip) applyRules() {
	for i := range c.Escalations {
		e := &c.Escalations[i]
		if rule, ok := c.config.rule(e.Type, e.Code); ok {
			e.Level = rule.level
		}
	}
	if c.config.rules == nil {
		return
	}
	c.release(func(e escalation) bool {
		_, ok := c.config.rule(e.Type, e.Code)
		return !ok && e.Level != ascend.ManuallySeparateNPU
	})
	c.Raises = slices.DeleteFunc(c.Raises, func(r raise) bool {
		_, ok := c.config.rule(ByFrequency, r.Code)
		return !ok
	})
}

func (c *chip) inherit(escalations []Escalation, separated bool) {
	explained := false
	for _, e := range escalations {
		manual := e.Level == ascend.ManuallySeparateNPU
		valid := e.Level > ascend.NormalNPU && e.Code != 0 && (e.Type == ByDuration || e.Type == ByFrequency)
		if e.Type == Autofill {
			e.Code, valid = 0, manual
		}
		if !valid || manual && !separated {
			continue
		}
		outdated := slices.ContainsFunc(c.Released, func(old Escalation) bool {
			return old.sameCause(e) && e.Time.UnixMilli() <= old.Time.UnixMilli()
		})
		if !outdated && c.escalated(e.Type, e.Code) == nil {
			if len(c.Escalations) >= maxFaults {
				continue
			}
			e.Spelling = ""
			c.escalate(e)
		}
		explained = explained || manual
	}
	if separated && !explained && !slices.ContainsFunc(c.Escalations, func(e escalation) bool { return e.Level == ascend.ManuallySeparateNPU }) {
		c.escalate(Escalation{Level: ascend.ManuallySeparateNPU, Time: c.now, Type: Autofill})
	}
	c.waiting = c.waiting || !c.seen.codes && len(c.Escalations) > 0
	c.applyRules()
}

// advance runs the timers that are due, in order.
func (c *chip) advance(now time.Time) {
	c.now = now
	for at, fire := c.next(); fire != nil && !at.After(now); at, fire = c.next() {
		fire()
	}
}

// next gives the earliest timer, if there is any.
func (c *chip) next() (at time.Time, fire func()) {
	offer := func(due time.Time, action func()) {
		if fire == nil || due.Before(at) {
			at, fire = due, action
		}
	}
	for i := range c.Faults {
		f := &c.Faults[i]
		if !f.ShownUntil.IsZero() {
			offer(f.ShownUntil, func() { f.ShownUntil = time.Time{} })
		}
		if !f.Active || c.restored[f.Code] {
			continue
		}
		if rule, ok := c.config.rule(ByDuration, f.Code); ok && c.escalated(ByDuration, f.Code) == nil {
			stamp := f.Since.Add(rule.window)
			offer(stamp.Add(tick), func() {
				c.escalate(Escalation{Code: f.Code, Level: rule.level, Time: stamp, Type: ByDuration})
				if f.Uncounted && !c.resetting {
					c.count(f.Code, stamp)
				}
				f.Uncounted = false
			})
		}
	}
	for _, e := range c.Escalations {
		if rule, ok := c.config.rule(e.Type, e.Code); ok && rule.release != never && !c.waiting && !c.active(e.Code) {
			offer(e.Quiet.Add(rule.release+tick), func() {
				c.release(func(o escalation) bool { return o.sameCause(e.Escalation) })
			})
		}
	}
	return at, fire
}
