package statefile_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/vendors/ascend/internal/statefile"
)

type doc struct{ Count int }

func open(t *testing.T, dir string) *statefile.File[doc] {
	t.Helper()
	f := statefile.New[doc](dir)
	t.Cleanup(f.Close)
	return f
}

func TestSavedValueComesBack(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "not", "there")
	f := open(t, dir)
	if got, err := f.Load(); got != (doc{}) || err != nil {
		t.Fatalf("first Load = %v, %v", got, err)
	}
	for range 2 {
		// The second round finds that the folder was removed under it.
		if err := errors.Join(os.RemoveAll(dir), f.Save(doc{7})); err != nil {
			t.Fatal(err)
		}
		if got, err := open(t, dir).Load(); got.Count != 7 || err != nil {
			t.Fatalf("Load = %v, %v", got, err)
		}
	}
}

func TestUnusableFileIsKept(t *testing.T) {
	for name, tc := range map[string]struct {
		text, says string
		savable    bool
	}{
		"cut short":     {`{"version":1,"state":{"Cou`, "damaged", true},
		"empty":         {``, "damaged", true},
		"wrong type":    {`{"version":1,"state":{"Count":"x"}}`, "damaged", true},
		"no version":    {`{"state":{"Count":1}}`, "no format version", true},
		"newer":         {`{"version":2,"state":{"Count":1}}`, "version 2", false},
		"newer, unlike": {`{"state":{"Count":[]},"version":2}`, "version 2", false},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			if err := os.WriteFile(filepath.Join(dir, "state.json"), []byte(tc.text), 0o600); err != nil {
				t.Fatal(err)
			}
			f := open(t, dir)
			if got, err := f.Load(); got != (doc{}) || err == nil || !strings.Contains(err.Error(), tc.says) {
				t.Fatalf("Load = %v, %v; want an error with %q", got, err, tc.says)
			}
			if err := f.Save(doc{1}); (err == nil) != tc.savable {
				t.Errorf("Save = %v", err)
			}
			paths, _ := filepath.Glob(filepath.Join(dir, "state.json*"))
			if kept, err := os.ReadFile(paths[len(paths)-1]); err != nil || string(kept) != tc.text {
				t.Errorf("%v: the last holds %q, %v", paths, kept, err)
			}
		})
	}
}

func TestSecondUserWaitsForTheFirst(t *testing.T) {
	dir := t.TempDir()
	first, second := open(t, dir), open(t, dir)
	if err := first.Lock(t.Context(), func() { t.Error("the first had to wait") }); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	if err := second.Lock(ctx, cancel); !errors.Is(err, context.Canceled) {
		t.Fatalf("Lock beside a holder = %v", err)
	}
	if second.Save(doc{1}) == nil {
		t.Error("saved without the lock")
	}
	if err := second.Lock(t.Context(), first.Close); err != nil {
		t.Fatalf("Lock after the holder left = %v", err)
	}
}
