package compat

import (
	"flag"
	"os"
	"slices"
	"strings"
	"testing"
)

const root = "../../"

var update = flag.Bool("update", false, "add what is new to the listings in testdata") //nolint:gochecknoglobals // Test flags have to be.

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// missing returns the lines of a that b lacks.
func missing(a, b []string) []string {
	return slices.DeleteFunc(slices.Clone(a), func(line string) bool { return slices.Contains(b, line) })
}

// hold compares the present lines with a stored listing. Its comments start with #.
func hold(t *testing.T, path string, present []string) {
	t.Helper()
	var comments, promised []string
	for line := range strings.Lines(read(t, path)) {
		if line = strings.TrimSpace(line); strings.HasPrefix(line, "#") {
			comments = append(comments, line)
		} else if line != "" {
			promised = append(promised, line)
		}
	}
	for _, line := range missing(promised, present) {
		t.Errorf("promised, but gone or changed: %s", line)
	}
	added := slices.Compact(slices.Sorted(slices.Values(missing(present, promised))))
	switch {
	case len(added) == 0:
	case !*update || t.Failed():
		t.Errorf("%s lacks these lines; -update promises them for good:\n%s", path, strings.Join(added, "\n"))
	default:
		lines := slices.Concat(comments, slices.Sorted(slices.Values(append(promised, added...))))
		if err := os.WriteFile(path, []byte(strings.Join(lines, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
}
