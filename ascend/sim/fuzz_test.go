package sim_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
)

// A file is refused by name, or gives a node that answers every query.
func FuzzProfileFile(f *testing.F) {
	for _, name := range sim.Profiles() {
		profile, err := sim.Lookup(name)
		if err != nil {
			f.Fatal(err)
		}
		profile.Chips = profile.Chips[:min(2, len(profile.Chips))]
		text, _ := json.Marshal(profile)
		f.Add(text)
	}
	f.Add([]byte("\uFEFF" + `{"Family":"Ascend910B","Chips":[{}]}`))
	path := filepath.Join(f.TempDir(), "profile.json")
	f.Fuzz(func(t *testing.T, text []byte) {
		if err := os.WriteFile(path, text, 0o600); err != nil {
			t.Fatal(err)
		}
		driver, err := sim.New(path)
		if err != nil {
			if !strings.Contains(err.Error(), path) {
				t.Errorf("the error does not name the file: %v", err)
			}
			return
		}
		defer driver.Close()
		owner := ascend.NewOwner(driver)
		defer owner.Close()
		if _, err := sim.Record(t.Context(), owner); err != nil && strings.Contains(err.Error(), "panic") {
			t.Error(err)
		}
	})
}
