package health

import (
	"time"

	"github.com/berth/berth/ascend"
)

const codeDPUSubHealth ascend.FaultCode = 0x200001001

// Config is the fault tables in force. The zero value has the built-in rules.
type Config struct {
	// LinkDownTimeout, unless zero, replaces the time for which a link may be
	// down before it is escalated. Set it only if the operator gave the flag.
	LinkDownTimeout time.Duration

	// Each is nil without its document.
	codes    map[ascend.FaultCode]listing
	rules    *rules
	switches map[string]SwitchLevel
}

// Grace is the GraceTolerance section of faultCustomization.json.
type Grace struct {
	// WaitDeviceReset is how long chips may take to boot after a reset.
	WaitDeviceReset time.Duration

	// These are only checked, since no chip is reset under a running job.
	waitProcessReadCM, waitFaultSelfHealing time.Duration
}

type listing struct {
	level    ascend.Level
	spelling string
}

type rules struct {
	grace     Grace
	frequency map[ascend.FaultCode]rule
	duration  map[ascend.FaultCode]rule
	// longestRelease is the longest finite release window, or never.
	longestRelease time.Duration
}

// never is the release time of what only the operator can release.
const never time.Duration = -1

// rule escalates a code that is active for longer than window or, as a
// frequency rule, is raised so many times within it.
type rule struct {
	level   ascend.Level
	window  time.Duration
	times   int
	release time.Duration
}

// Grace gives the reset timings, with defaults for those that are not set.
func (c Config) Grace() Grace {
	if c.rules == nil {
		return Grace{waitProcessReadCM: 30 * time.Second, WaitDeviceReset: 150 * time.Second, waitFaultSelfHealing: 15 * time.Second}
	}
	return c.rules.grace
}

func isNetwork(code ascend.FaultCode) bool {
	switch code {
	case ascend.CodeLinkDown, 0x81078607, 0x110001024, 0x110000002:
		return true
	}
	return false
}

func (c Config) spelling(code ascend.FaultCode) string {
	if code == 0 {
		return "AutofillFaultCode"
	}
	if listed, ok := c.codes[code]; ok {
		return listed.spelling
	}
	return code.String()
}

// fixedLevel is the level of a code whose severity does not matter.
func (c Config) fixedLevel(code ascend.FaultCode) (ascend.Level, bool) {
	listed, ok := c.codes[code]
	switch {
	case code == codeDPUSubHealth:
		return ascend.NotHandleFault, true
	case ok:
		return listed.level, true
	case code == ascend.CodeLostCard:
		return ascend.RestartNPU, true
	case code == ascend.CodeLinkDown && c.codes == nil:
		return ascend.NotHandleFault, true
	case isNetwork(code):
		return ascend.PreSeparateNPU, true
	}
	return ascend.NormalNPU, false
}

// level is a fault's own level. A guess keeps new jobs off the chip and leaves
// a running one alone.
func (c Config) level(f fault) (level ascend.Level, guessed bool) {
	if level, ok := c.fixedLevel(f.Code); ok {
		return level, false
	}
	switch {
	case f.Basis != unrated && f.Severity < ascend.SeverityMajor:
		return ascend.NotHandleFault, false
	case f.Basis == unrated || f.Basis == atMost:
		return ascend.PreSeparateNPU, true
	case f.Severity == ascend.SeverityMajor && c.codes == nil:
		return ascend.PreSeparateNPU, false
	}
	return ascend.SeparateNPU, false
}

func (c Config) rule(kind EscalationType, code ascend.FaultCode) (r rule, ok bool) {
	if c.rules != nil {
		switch kind {
		case ByDuration:
			r, ok = c.rules.duration[code]
		case ByFrequency:
			r, ok = c.rules.frequency[code]
		case Autofill:
			r, ok = rule{level: ascend.ManuallySeparateNPU, release: c.rules.longestRelease}, true
		}
	}
	if kind != ByDuration || code != ascend.CodeLinkDown {
		return r, ok
	}
	if !ok {
		r = rule{level: ascend.PreSeparateNPU, window: 20 * time.Second, release: time.Minute}
	}
	if c.LinkDownTimeout > 0 {
		r.window = c.LinkDownTimeout
	}
	return r, true
}
