package mindcluster

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/health"
)

// ErrSeparatedUnreadable says that the list of separated chips could not be read
// in full, so that a chip's absence from it means nothing.
var ErrSeparatedUnreadable = errors.New(keySeparated + " cannot be read")

// Escalations are the part of the ConfigMap that is read back, and that
// operators edit.
type Escalations struct {
	// Separated are the chips that stay out until an operator releases them.
	// They are published in this order, by custom that of their logic IDs.
	Separated []ascend.PhysicalID
	Reasons   map[ascend.PhysicalID][]health.Escalation
}

const autofillCode = "AutofillFaultCode"

type wireReason struct {
	Time  int64  `json:"upgrade_time"`
	Code  string `json:"fault_code"`
	Level string `json:"fault_level"`
	Rule  string `json:"upgrade_type"`
}

// separatedPrefix differs from the names' own on A5, where MindCluster has kept
// the older one for this list.
func separatedPrefix(family ascend.Family, names ascend.Names) string {
	if family == ascend.FamilyA5 {
		return ascend.NamesOf(ascend.Family910).Prefix
	}
	return names.Prefix
}

func (e Escalations) encode(family ascend.Family, names ascend.Names) (separated, reasons string) {
	items := make([]string, len(e.Separated))
	for i, id := range e.Separated {
		items[i] = separatedPrefix(family, names) + strconv.Itoa(int(id))
	}
	return strings.Join(items, ","), encodeReasons(names, e.Reasons)
}

func encodeReasons(names ascend.Names, reasons map[ascend.PhysicalID][]health.Escalation) string {
	wire := map[ascend.DeviceName][]wireReason{}
	for id, list := range reasons {
		for _, r := range list {
			code := strings.ToLower(cmp.Or(r.Spelling, r.Code.String()))
			if r.Type == health.Autofill {
				code = autofillCode
			}
			wire[names.Chip(id)] = append(wire[names.Chip(id)], wireReason{millis(r.Time), code, r.Level.String(), string(r.Type)})
		}
	}
	return encode(wire)
}

// ParseEscalations reads them from a device-info ConfigMap's data. It overlooks
// letter case, quotes, a byte-order mark and the choice of separators, and takes
// standard names as well as customised ones. It returns all that it understood,
// along with an error that names the rest. Separated comes sorted.
func ParseEscalations(family ascend.Family, names ascend.Names, data map[string]string) (Escalations, error) {
	var parsed Escalations
	var problems []error
	prefixes := []string{names.Prefix, ascend.NamesOf(family).Prefix, separatedPrefix(family, names)}

	// Blanking the value in an editor gives YAML's null, which removes the key.
	// That is an empty list, unless the rest of the data has gone as well.
	if _, ok := data[keySeparated]; !ok && data[keyDeviceInfo] == "" {
		problems = append(problems, fmt.Errorf("%w: the key is missing", ErrSeparatedUnreadable))
	}
	for item := range strings.FieldsFuncSeq(data[keySeparated], isSeparator) {
		if id, ok := parseChip(item, prefixes); ok {
			parsed.Separated = append(parsed.Separated, id)
		} else if len(problems) == 0 {
			problems = append(problems, fmt.Errorf("%w: %.64q is not a name such as %s0", ErrSeparatedUnreadable, item, prefixes[2]))
		}
	}
	slices.Sort(parsed.Separated)
	parsed.Separated = slices.Compact(parsed.Separated)

	var err error
	if parsed.Reasons, err = parseReasons(data[keyReasons], prefixes); err != nil {
		problems = append(problems, fmt.Errorf("%s: %w", keyReasons, err))
	}
	return parsed, errors.Join(problems...)
}

func isSeparator(r rune) bool {
	return unicode.IsSpace(r) || strings.ContainsRune(",;，；、\"'\uFEFF", r)
}

func parseChip(name string, prefixes []string) (ascend.PhysicalID, bool) {
	for _, prefix := range prefixes {
		digits, ok := strings.CutPrefix(strings.ToLower(name), strings.ToLower(prefix))
		if id, err := strconv.ParseUint(digits, 10, 16); ok && err == nil {
			return ascend.PhysicalID(id), true
		}
	}
	return 0, false
}

// parseReasons returns the reasons that it can read, and the first problem.
func parseReasons(text string, prefixes []string) (reasons map[ascend.PhysicalID][]health.Escalation, problem error) {
	if text = strings.TrimFunc(text, isSeparator); text == "" {
		return nil, nil
	}
	var wire map[string][]wireReason
	problem = json.Unmarshal([]byte(text), &wire)
	for _, name := range slices.Sorted(maps.Keys(wire)) {
		id, known := parseChip(strings.TrimSpace(name), prefixes)
		for _, w := range wire[name] {
			reason, err := w.parse()
			if !known {
				err = errors.New("not a chip's name")
			}
			switch {
			case err == nil && reasons == nil:
				reasons = map[ascend.PhysicalID][]health.Escalation{id: {reason}}
			case err == nil:
				reasons[id] = append(reasons[id], reason)
			case problem == nil:
				problem = fmt.Errorf("%.64q: %w", name, err)
			}
		}
	}
	return reasons, problem
}

func (w wireReason) parse() (health.Escalation, error) {
	same := func(text, want string) bool { return strings.EqualFold(strings.TrimSpace(text), want) }
	reason := health.Escalation{Time: time.UnixMilli(w.Time)}
	for level := ascend.NotHandleFault; level <= ascend.ManuallySeparateNPU; level++ {
		if same(w.Level, level.String()) {
			reason.Level = level
		}
	}
	for _, rule := range []health.EscalationType{health.ByDuration, health.ByFrequency, health.Autofill} {
		if same(w.Rule, string(rule)) {
			reason.Type = rule
		}
	}
	code, err := health.ParseCode(w.Code)
	switch {
	case reason.Level == ascend.NormalNPU:
		return health.Escalation{}, fmt.Errorf("%.64q is not a fault level", w.Level)
	case reason.Type == "":
		return health.Escalation{}, fmt.Errorf("%.64q is not an upgrade type", w.Rule)
	case reason.Type == health.Autofill:
		return reason, nil
	case err != nil:
		return health.Escalation{}, fmt.Errorf("%.64q is not a fault code", w.Code)
	}
	reason.Code = code
	return reason, nil
}
