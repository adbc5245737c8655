package jsonfile

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func numberFile(t *testing.T, parses *int) *File[int] {
	return &File[int]{Path: filepath.Join(t.TempDir(), "n.json"), Limit: 1, Parse: func(text []byte) (*int, error) {
		*parses++
		n := new(int)
		return n, Unmarshal(text, n)
	}}
}

func TestEachVersionIsParsedOnce(t *testing.T) {
	var parses int
	f := numberFile(t, &parses)
	for i, step := range []struct {
		text  string
		want  int
		cause string
	}{
		{"1", 1, ""},
		{"\n\nx", 1, "n.json: line 3: not valid JSON"},
		{"\n[  ]", 1, "n.json: line 2: expected a whole number, found array"},
		{"\xef\xbb\xbf2\r\n", 2, ""},
		{"\xff\xfe3\x00", 3, ""},
	} {
		if err := os.WriteFile(f.Path, []byte(step.text), 0o644); err != nil {
			t.Fatal(err)
		}
		for range 3 {
			got, err := f.Load()
			if *got != step.want || parses != i+1 || (err == nil) != (step.cause == "") || err != nil && !strings.Contains(err.Error(), step.cause) {
				t.Fatalf("%q: got %d, %v after %d parses", step.text, *got, err, parses)
			}
		}
	}
}

func TestPipeIsRefusedWithoutBlocking(t *testing.T) {
	f := numberFile(t, new(int))
	if err := syscall.Mkfifo(f.Path, 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := f.Load(); err == nil || !strings.Contains(err.Error(), "not a regular file") {
		t.Errorf("got %v", err)
	}
}
