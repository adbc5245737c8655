package statefile_test

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/berth/berth/vendors/ascend/internal/node"
	"github.com/berth/berth/vendors/ascend/internal/statefile"
)

// A file that is refused is kept, and one that is accepted can be saved again.
func FuzzStateFile(f *testing.F) {
	f.Add([]byte(`{"version":1,"state":{"bootID":"b","tablesAsked":true,"cordons":{"3":{"reason":"r"}}}}`))
	f.Add([]byte(`{"version":2,"state":[]}`))
	stored, _ := filepath.Glob("../../testdata/state/*.json")
	for _, path := range stored {
		text, err := os.ReadFile(path)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, "state.json"), text, 0o600); err != nil {
			t.Fatal(err)
		}
		file := statefile.New[node.Saved](dir)
		defer file.Close()
		saved, err := file.Load()
		if err != nil {
			_ = file.Save(saved) // It may refuse.
			paths, _ := filepath.Glob(filepath.Join(dir, "state.json*"))
			if !slices.ContainsFunc(paths, func(path string) bool {
				kept, err := os.ReadFile(path)
				return err == nil && bytes.Equal(kept, text)
			}) {
				t.Errorf("the file is lost after: %v", err)
			}
			return
		}
		if err := file.Save(saved); err != nil {
			t.Fatalf("what was loaded cannot be saved: %v", err)
		}
		if _, err := file.Load(); err != nil {
			t.Errorf("what was saved cannot be loaded: %v", err)
		}
	})
}
