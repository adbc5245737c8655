package health

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/berth/berth/ascend"
)

// neverSeconds is the ReleaseTimeWindow that, like 0, stands for "never".
const neverSeconds = 1 << 32

// ruleText is a rule of either list as it is written.
type ruleText struct {
	EventID           []string `json:"EventId"`
	FaultHandling     string
	TimeWindow        float64 `json:",omitempty"`
	Times             float64 `json:",omitempty"`
	ReleaseTimeWindow float64 `json:",omitempty"`
	FaultTimeout      float64 `json:",omitempty"`
	RecoverTimeout    float64 `json:",omitempty"`
}

func (p *parser) customization(data []byte) (table, error) {
	values, err := p.root(data, string(ByFrequency), string(ByDuration), "GraceTolerance")
	if err != nil {
		return table{}, err
	}
	r := &rules{
		grace: Config{}.Grace(), longestRelease: never,
		frequency: map[ascend.FaultCode]rule{}, duration: map[ascend.FaultCode]rule{},
	}
	var clean struct {
		GraceTolerance                map[string]float64 `json:",omitempty"`
		FaultFrequency, FaultDuration []ruleText
	}
	if clean.GraceTolerance, err = p.grace(values["GraceTolerance"], &r.grace); err != nil {
		return table{}, err
	}
	if clean.FaultFrequency, err = p.rules(values, ByFrequency, r.frequency); err != nil {
		return table{}, err
	}
	if clean.FaultDuration, err = p.rules(values, ByDuration, r.duration); err != nil {
		return table{}, err
	}
	for _, rule := range r.frequency {
		r.longestRelease = max(r.longestRelease, rule.release)
	}
	text, err := json.Marshal(clean)
	return table{Config: Config{rules: r}, text: string(text)}, err
}

// grace overrides the defaults in g, and gives the settings that it used.
func (p *parser) grace(data []byte, g *Grace) (map[string]float64, error) {
	if data == nil {
		return nil, nil
	}
	const path = "GraceTolerance: "
	settings := []struct {
		key       string
		low, high float64
		target    *time.Duration
	}{
		{"WaitProcessReadCMTime", 5, 90, &g.waitProcessReadCM},
		{"WaitDeviceResetTime", 60, 180, &g.WaitDeviceReset},
		{"WaitFaultSelfHealingTime", 1, 30, &g.waitFaultSelfHealing},
	}
	values, err := p.object(path, data, settings[0].key, settings[1].key, settings[2].key)
	if err != nil {
		return nil, err
	}
	used := map[string]float64{}
	for _, s := range settings {
		value := s.target.Seconds()
		if err := field(path, values, s.key, "a number", &value); err != nil {
			return nil, err
		}
		if err := inRange(s.key, value, s.low, s.high); err != nil {
			p.warn("%s%v; using %.0f", path, err, s.target.Seconds())
		} else {
			*s.target, used[s.key] = seconds(value), value
		}
	}
	return used, nil
}

// rules reads one list into byCode, and gives the rules that it used.
func (p *parser) rules(values map[string]json.RawMessage, kind EscalationType, byCode map[ascend.FaultCode]rule) ([]ruleText, error) {
	var list []json.RawMessage
	if err := field("", values, string(kind), "a list of rules", &list); err != nil {
		return nil, err
	}
	used := []ruleText{}
	for i, data := range list {
		path := fmt.Sprintf("%s, rule %d: ", kind, i+1)
		text, err := p.ruleText(path, data, kind)
		if err != nil {
			return nil, err
		}
		r, err := text.rule(kind)
		if err != nil {
			p.warn("%sdropped: %v", path, err)
			continue
		}
		var codes []string
		for _, entry := range text.EventID {
			code, spelling, err := parseCode(entry)
			if _, taken := byCode[code]; taken {
				err = fmt.Errorf("%s already has a rule", spelling)
			}
			if err != nil {
				p.warn("%sEventId skipped: %v", path, err)
				continue
			}
			byCode[code], codes = r, append(codes, spelling)
		}
		if len(codes) > 0 {
			text.EventID, text.FaultHandling = codes, r.level.String()
			used = append(used, text)
		}
	}
	return used, nil
}

func (p *parser) ruleText(path string, data []byte, kind EscalationType) (ruleText, error) {
	keys := []string{"EventId", "FaultHandling", "FaultTimeout", "RecoverTimeout"}
	if kind == ByFrequency {
		keys = []string{"EventId", "FaultHandling", "TimeWindow", "Times", "ReleaseTimeWindow"}
	}
	var text ruleText
	values, err := p.object(path, data, keys...)
	err = cmp.Or(err,
		field(path, values, "EventId", wantStrings, &text.EventID),
		field(path, values, "FaultHandling", "a quoted level", &text.FaultHandling),
		field(path, values, "TimeWindow", "a number", &text.TimeWindow),
		field(path, values, "Times", "a number", &text.Times),
		field(path, values, "ReleaseTimeWindow", "a number", &text.ReleaseTimeWindow),
		field(path, values, "FaultTimeout", "a number", &text.FaultTimeout),
		field(path, values, "RecoverTimeout", "a number", &text.RecoverTimeout))
	return text, err
}

// rule checks the text's values.
func (t ruleText) rule(kind EscalationType) (rule, error) {
	var r rule
	for level := ascend.NotHandleFault; level <= ascend.ManuallySeparateNPU; level++ {
		if strings.EqualFold(level.String(), strings.TrimSpace(t.FaultHandling)) {
			r.level = level
		}
	}
	manual := r.level == ascend.ManuallySeparateNPU
	switch {
	case len(t.EventID) == 0:
		return r, errors.New("EventId names no code")
	case r.level == ascend.NormalNPU || manual && kind == ByDuration:
		return r, fmt.Errorf("FaultHandling %.40q is not a level that such a rule can give", t.FaultHandling)
	case kind == ByDuration:
		r.window, r.release = seconds(t.FaultTimeout), seconds(t.RecoverTimeout)
		return r, cmp.Or(inRange("FaultTimeout", t.FaultTimeout, 0, 600), inRange("RecoverTimeout", t.RecoverTimeout, 0, 86400))
	}
	r.window, r.times, r.release = seconds(t.TimeWindow), int(t.Times), never
	err := cmp.Or(inRange("TimeWindow", t.TimeWindow, 60, 864000), inRange("Times", t.Times, 1, 100))
	if t.ReleaseTimeWindow != 0 && t.ReleaseTimeWindow != neverSeconds {
		r.release = seconds(t.ReleaseTimeWindow)
		return r, cmp.Or(err, inRange("ReleaseTimeWindow", t.ReleaseTimeWindow, 60, neverSeconds))
	}
	if err == nil && !manual {
		err = fmt.Errorf("%s needs a ReleaseTimeWindow; only ManuallySeparateNPU may last for ever", r.level)
	}
	return r, err
}

func inRange(key string, value, low, high float64) error {
	if value < low || value > high || value != math.Trunc(value) {
		return fmt.Errorf("%s is %.12g, not a whole number from %.0f to %.0f", key, value, low, high)
	}
	return nil
}

func seconds(n float64) time.Duration { return time.Duration(n) * time.Second }
