package health

import (
	"slices"

	"github.com/berth/berth/ascend"
)

// basis says how a fault's severity is known.
type basis string

const (
	unrated basis = ""
	// atMost is a bound: the chip's health value, which another code may explain.
	atMost basis = "atMost"
	// blamed is the chip's health value, which nothing else explains.
	blamed basis = "health"
	told   basis = "event"
)

func (f *fault) rate(severity ascend.Severity) {
	if severity <= ascend.SeverityCritical {
		f.Severity, f.Basis = severity, told
	}
}

// rate gives a severity to the listed codes that no event has rated. The chip's
// health value is that of its worst fault. So it bounds every code, but belongs
// to a code only if the others cannot account for it.
func (c *chip) rate(r Reading) {
	var polled, suspects []*fault
	explained := false
	for i := range c.Faults {
		f := &c.Faults[i]
		if f.Active && f.Basis != told && slices.Contains(r.Codes, f.Code) {
			if f.Basis == unrated {
				f.Severity, f.Basis = r.Health, atMost
			}
			f.Severity = min(f.Severity, r.Health)
			polled = append(polled, f)
			if f.Severity == r.Health {
				suspects = append(suspects, f)
			}
		}
		if (f.Basis == told || f.Basis == blamed) && f.Severity >= r.Health && (f.Active || f.Echo) {
			explained = true
		}
	}
	// A value that rose without a new code may belong to one that came between
	// the two reads. Only if that repeats were the earlier values misleading.
	again := c.unexplained
	c.unexplained = !explained && len(suspects) == 0 && len(polled) > 0
	if explained {
		return
	}
	if c.unexplained && again {
		suspects = polled
	}

	// A code that the table calls harmless may well be major, but hardly critical.
	alibi := len(suspects) > 1 && slices.ContainsFunc(suspects, func(f *fault) bool {
		level, listed := c.config.fixedLevel(f.Code)
		return listed && (r.Health < ascend.SeverityCritical || level >= ascend.RestartRequest && !isNetwork(f.Code))
	})
	for _, f := range suspects {
		f.Severity, f.Basis = r.Health, atMost
		if _, listed := c.config.fixedLevel(f.Code); len(suspects) == 1 || !alibi && !listed {
			f.Basis = blamed
		}
	}
}

// reaches reports whether f is known to be bad enough for a health value. A link
// that is down always is for major, or a server without optical modules could
// lose all its chips.
func (f fault) reaches(health ascend.Severity) bool {
	return f.Basis != unrated && f.Severity >= health || f.Code == ascend.CodeLinkDown && health <= ascend.SeverityMajor
}

// plausible reports whether a reading's codes can account for its health value.
func (c *chip) plausible(r Reading) bool {
	return r.Health < ascend.SeverityMajor || slices.ContainsFunc(r.Codes, func(code ascend.FaultCode) bool {
		f := c.find(code)
		return code != 0 && code != ascend.CodeResetFinished && (f == nil || !f.Active || f.Basis == unrated || f.reaches(r.Health))
	})
}

// explain looks for a code behind the health value. It may be missing once, as a
// fault can begin between the two reads.
func (c *chip) explain(r Reading) {
	again := c.suspect || c.Unexplained != 0
	c.suspect = !c.plausible(r) && !slices.ContainsFunc(c.Faults, func(f fault) bool { return f.Active && f.reaches(r.Health) })
	c.Unexplained = 0
	if c.suspect && again {
		c.Unexplained = r.Health
	}
}
