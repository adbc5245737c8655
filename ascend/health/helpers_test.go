package health

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/berth/berth/ascend"
)

// Codes, named for their place in testCodes and testRules.
const (
	harmless    ascend.FaultCode = 0x80E21007
	subHealth   ascend.FaultCode = 0x81078605
	twice       ascend.FaultCode = 0x80C98008
	business    ascend.FaultCode = 0x80E01801
	freeRestart ascend.FaultCode = 0x8C0E4E00
	restart     ascend.FaultCode = 0x8C03A000
	preSeparate ascend.FaultCode = 0x70000001
	separate    ascend.FaultCode = 0x80E18402
	flapping    ascend.FaultCode = 0x70000002
	slow        ascend.FaultCode = 0x70000003
	unlisted    ascend.FaultCode = 0xAAAA0001
	unlisted2   ascend.FaultCode = 0xAAAA0002
	linkDown                     = ascend.CodeLinkDown

	notice   = ascend.SeverityNotice
	minor    = ascend.SeverityMinor
	major    = ascend.SeverityMajor
	critical = ascend.SeverityCritical

	testCodes = `{
"NotHandleFaultCodes": ["80E21007", "81078603", "70000002", "70000003", "020001002"],
"SubHealthFaultCodes": ["81078605"],
"RestartRequestCodes": ["80C98008"],
"RestartBusinessCodes": ["80E01801"],
"FreeRestartNPUCodes": ["8C0E4E00"],
"RestartNPUCodes": ["8C03A000"],
"PreSeparateNPUCodes": ["70000001"],
"SeparateNPUCodes": ["80E18402"]
}`
	testRules = `{
"FaultFrequency": [
  {"EventId": ["80C98008", "40F84E00"], "TimeWindow": 86400, "Times": 2, "FaultHandling": "ManuallySeparateNPU"},
  {"EventId": ["70000002"], "TimeWindow": 600, "Times": 3, "FaultHandling": "SeparateNPU", "ReleaseTimeWindow": 100},
  {"EventId": ["81078603"], "TimeWindow": 86400, "Times": 2, "FaultHandling": "ManuallySeparateNPU", "ReleaseTimeWindow": 172800}
],
"FaultDuration": [
  {"EventId": ["81078603"], "FaultTimeout": 20, "RecoverTimeout": 60, "FaultHandling": "PreSeparateNPU"},
  {"EventId": ["70000003"], "FaultTimeout": 5, "RecoverTimeout": 10, "FaultHandling": "RestartNPU"}
]}`
)

func at(seconds float64) time.Time {
	return time.UnixMilli(1700000000000 + int64(seconds*1000+0.5)).UTC()
}

// configOf parses a fault table and a customization. An empty text is none.
func configOf(t testing.TB, codes, rules string) Config {
	t.Helper()
	data := map[string]string{}
	if codes != "" {
		data[string(FaultCodes)] = codes
	}
	if rules != "" {
		data[string(Customization)] = rules
	}
	sources := NewSources(t.TempDir(), nil)
	sources.SetConfigMap(data)
	if problems := sources.Problems(); len(problems) > 0 {
		t.Fatal(problems)
	}
	return sources.Config()
}

type failer interface {
	Helper()
	Fatalf(string, ...any)
}

func equal[T any](t failer, what string, got, want T) {
	t.Helper()
	if reflect.DeepEqual(got, want) {
		return
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

func throughJSON[T any](t failer, value T) (restored T) {
	t.Helper()
	data, err := json.Marshal(value)
	if err == nil {
		err = json.Unmarshal(data, &restored)
	}
	if err != nil {
		t.Fatalf("saving and loading: %v", err)
	}
	return restored
}

// rig drives one chip of a tracker by a clock of its own.
type rig struct {
	*Tracker
	t   failer
	id  ascend.PhysicalID
	now time.Time
}

// coldRig has not polled its chip yet.
func coldRig(t failer, config Config) *rig {
	return &rig{Tracker: NewTracker(config, State{}, at(0)), t: t, now: at(0)}
}

// newRig has found its chip well.
func newRig(t failer, config Config) *rig { return coldRig(t, config).poll(notice) }

func (r *rig) at(seconds float64) *rig {
	r.now = at(seconds)
	r.Advance(r.now)
	return r
}

func (r *rig) event(assertion ascend.Assertion, code ascend.FaultCode, severity ascend.Severity) *rig {
	r.Event(r.id, ascend.Event{Code: code, Severity: severity, Assertion: assertion}, r.now)
	return r
}

func (r *rig) raise(code ascend.FaultCode) *rig   { return r.event(ascend.Raised, code, major) }
func (r *rig) recover(code ascend.FaultCode) *rig { return r.event(ascend.Recovered, code, major) }
func (r *rig) once(code ascend.FaultCode) *rig    { return r.event(ascend.OneOff, code, major) }

func (r *rig) read(reading Reading) *rig {
	if reading.Started.IsZero() {
		reading.Started = r.now
	}
	r.Poll(r.id, reading, r.now)
	return r
}

func (r *rig) poll(health ascend.Severity, codes ...ascend.FaultCode) *rig {
	return r.read(Reading{Health: health, Codes: codes})
}

func (r *rig) notReady() *rig {
	return r.read(Reading{HealthErr: fmt.Errorf("health: %w", ascend.StatusNotReady), CodesErr: ascend.StatusInternal})
}

func (r *rig) link(state LinkState) *rig {
	r.Link(r.id, state, r.now, r.now)
	return r
}

func (r *rig) resetting(on bool) *rig {
	r.SetResetting(r.id, on, r.now)
	return r
}

func (r *rig) configure(config Config) *rig {
	r.Configure(config, r.now)
	return r
}

func (r *rig) inherit(separated bool, escalations ...Escalation) *rig {
	r.Inherit(r.id, escalations, separated, r.now)
	return r
}

func (r *rig) release() *rig {
	r.Release(r.id, r.now)
	return r
}

func (r *rig) restart() *rig {
	state, _ := r.Snapshot()
	r.Tracker = NewTracker(r.config, throughJSON(r.t, state), r.now)
	return r
}

// shows checks the published codes of both classes, as "code:level@second".
func (r *rig) shows(want ...string) *rig {
	r.t.Helper()
	var got []string
	report := r.Report(r.id)
	for _, f := range append(report.Chip.Faults, report.Network.Faults...) {
		got = append(got, fmt.Sprintf("%s:%s@%g", f.Spelling, f.Level, f.Time.Sub(at(0)).Seconds()))
	}
	equal(r.t, "faults", got, want)
	return r
}

func (r *rig) level(want ascend.Level) *rig {
	r.t.Helper()
	equal(r.t, "chip level", r.Report(r.id).Chip.Level, want)
	return r
}

func (r *rig) separated(want bool) *rig {
	r.t.Helper()
	equal(r.t, "separated", r.Report(r.id).Separated, want)
	return r
}

func (r *rig) healthy(use Use, want bool) *rig {
	r.t.Helper()
	healthy, reason := r.Report(r.id).Verdict(use)
	if healthy != want || (reason == "") != want {
		r.t.Fatalf("with %+v: healthy is %t, for reason %q", use, healthy, reason)
	}
	return r
}

func (r *rig) noticed(want ...string) *rig {
	r.t.Helper()
	var got []string
	for _, n := range r.Notices() {
		if len(n.Released) == 0 {
			got = append(got, fmt.Sprintf("%s %s %s", []string{"recovered", "raised", "once"}[n.Assertion], n.Spelling, n.Level))
		}
		for _, e := range n.Released {
			got = append(got, fmt.Sprintf("released %s %s", e.Spelling, e.Type))
		}
	}
	equal(r.t, "notices", got, want)
	return r
}

func mentions(t failer, problems []string, want ...string) {
	t.Helper()
	all := strings.Join(problems, "\n")
	for _, part := range want {
		if !strings.Contains(all, part) {
			t.Fatalf("%q is missing from:\n%s", part, all)
		}
	}
}

type stories map[string]func(r *rig)

func (s stories) run(t *testing.T, start func(failer, Config) *rig, config Config) {
	for name, story := range s {
		t.Run(name, func(t *testing.T) { story(start(t, config)) })
	}
}
