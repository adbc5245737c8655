package health

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	maxDocument = 10 << 20
	maxProblems = 20
)

var errTooLarge = errors.New("it is larger than 10 MiB")

// table is the outcome of parsing one document. Of Config, only the document's
// own part is set.
type table struct {
	Config
	// text is a compact document with the same meaning, or empty if this one
	// was refused.
	text     string
	problems []string
}

func (t table) usable() bool { return t.text != "" }

func refused(place string, err error) table {
	return table{problems: []string{fmt.Sprintf("%s is not used: %v", place, err)}}
}

// parser collects what is wrong with a document but does not make it unusable.
type parser struct {
	place    string
	problems []string
	more     int
}

func (p *parser) warn(format string, args ...any) {
	if len(p.problems) == maxProblems {
		p.more++
		return
	}
	p.problems = append(p.problems, p.place+": "+fmt.Sprintf(format, args...))
}

// parse reads a document that was found at place.
func parse(document Document, place string, data []byte) table {
	data, err := decode(data)
	if err != nil {
		return refused(place, err)
	}
	p := &parser{place: place}
	var t table
	switch document {
	case FaultCodes:
		t, err = p.faultCodes(data)
	case Customization:
		t, err = p.customization(data)
	case SwitchCodes:
		t, err = p.switchCodes(data)
	}
	if err != nil {
		t = refused(place, err)
	}
	t.problems = append(t.problems, p.problems...)
	if p.more > 0 {
		t.problems = append(t.problems, fmt.Sprintf("%s: and %d more problems", place, p.more))
	}
	return t
}

// decode gives the document as valid JSON in UTF-8.
func decode(data []byte) ([]byte, error) {
	if len(data) > maxDocument {
		return nil, errTooLarge
	}
	data, _, err := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), data)
	if err != nil {
		return nil, err
	}
	if len(bytes.TrimSpace(data)) == 0 {
		return nil, errors.New("it is empty")
	}
	var syntax *json.SyntaxError
	if err := json.Unmarshal(data, new(json.RawMessage)); errors.As(err, &syntax) {
		at := max(0, syntax.Offset-1)
		line := 1 + bytes.Count(data[:at], []byte("\n"))
		near, _, _ := bytes.Cut(data[at:], []byte("\n"))
		if before := bytes.TrimSpace(data[:at]); bytes.HasSuffix(before, []byte(",")) && bytes.IndexAny(near, "]}") == 0 {
			return nil, fmt.Errorf("line %d: no comma may follow the last item", 1+bytes.Count(before, []byte("\n")))
		}
		return nil, fmt.Errorf("line %d, at %.20q: %w", line, near, err)
	}
	return data, nil
}

// object splits a valid JSON object into the values of the known keys, matched
// without regard to case or outer spaces. Other keys are reported and ignored,
// as a later release may add some. But one that looks like a slip for a missing
// key is an error, since going on would drop all that stands under it.
func (p *parser) object(path string, data []byte, known ...string) (map[string]json.RawMessage, error) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	if token, err := decoder.Token(); err != nil || token != json.Delim('{') {
		return nil, fmt.Errorf("%swant an object in braces, not %s", path, excerpt(data))
	}
	values := map[string]json.RawMessage{}
	var unknown []string
	for decoder.More() {
		token, err := decoder.Token()
		if err != nil {
			return nil, err
		}
		var value json.RawMessage
		if err := decoder.Decode(&value); err != nil {
			return nil, err
		}
		key := strings.TrimSpace(fmt.Sprint(token))
		i := slices.IndexFunc(known, func(name string) bool { return strings.EqualFold(name, key) })
		switch {
		case i < 0:
			unknown = append(unknown, key)
		case values[known[i]] != nil:
			return nil, fmt.Errorf("%skey %s appears twice", path, known[i])
		default:
			values[known[i]] = value
		}
	}
	for _, key := range unknown {
		for _, name := range known {
			if values[name] == nil && withinEdits(strings.ToLower(key), strings.ToLower(name), 2) {
				return nil, fmt.Errorf("%sunknown key %q: is it meant to be %s?", path, key, name)
			}
		}
		p.warn("%sunknown key %.40q is ignored", path, key)
	}
	return values, nil
}

// root is object for a whole document. One that says nothing is more likely a
// mishap than a wish to drop every rule.
func (p *parser) root(data []byte, known ...string) (map[string]json.RawMessage, error) {
	values, err := p.object("", data, known...)
	if err != nil {
		return nil, err
	}
	for key, value := range values {
		if string(value) == "null" {
			delete(values, key)
		}
	}
	if len(values) == 0 {
		return nil, fmt.Errorf(`it has none of the expected keys; to empty the table, write {%q:[]}`, known[0])
	}
	return values, nil
}

// withinEdits reports whether n insertions, deletions or replacements turn a into b.
func withinEdits(a, b string, n int) bool {
	for a != "" && b != "" && a[0] == b[0] {
		a, b = a[1:], b[1:]
	}
	if a == "" || b == "" {
		return len(a)+len(b) <= n
	}
	return n > 0 && (withinEdits(a[1:], b[1:], n-1) || withinEdits(a[1:], b, n-1) || withinEdits(a, b[1:], n-1))
}

// field decodes a key's value, if it has one, into target. want describes the type.
func field[T any](path string, values map[string]json.RawMessage, key, want string, target *T) error {
	raw, ok := values[key]
	if !ok {
		return nil
	}
	err := json.Unmarshal(raw, target)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("%s%s: want %s, but found a JSON %.40s in %s", path, key, want, wrong.Value, excerpt(raw))
	}
	return err
}

func excerpt(data []byte) string {
	return fmt.Sprintf("%.40s", strings.Join(strings.Fields(string(data[:min(len(data), 200)])), " "))
}
