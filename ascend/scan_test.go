package ascend_test

import (
	"testing"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
)

func scanner(t *testing.T, profile sim.Profile) (*sim.Driver, func(after time.Duration) ascend.Inventory) {
	t.Helper()
	node, err := sim.FromProfile(profile)
	if err != nil {
		t.Fatal(err)
	}
	owner := ascend.NewOwner(node)
	t.Cleanup(owner.Close)
	s, now := ascend.NewScanner(owner), time.Now()
	return node, func(after time.Duration) ascend.Inventory {
		t.Helper()
		now = now.Add(after)
		inv, err := s.Scan(t.Context(), now)
		if err != nil {
			t.Fatal(err)
		}
		return inv
	}
}

func TestScanFindsEveryProfile(t *testing.T) {
	for _, name := range sim.Profiles() {
		profile, _ := sim.Lookup(name)
		profile.Chips[0].Cores = 48 // More than any chip of today has.
		_, scan := scanner(t, profile)
		inv := scan(0)
		if inv.Family != profile.Family || len(inv.Chips) != len(profile.Chips) || len(inv.Problems) > 0 {
			t.Fatalf("%s: %+v", name, inv)
		}
		for i, got := range inv.Chips {
			if want := profile.Chips[i]; got.Address != want.Address || got.Physical != want.Physical || got.Cores != want.Cores ||
				got.IP != want.IP || got.PCI != want.PCI || got.HBM != want.HBM || got.SplitUnknown {
				t.Errorf("%s: got %+v, want %+v", name, got, want.Chip)
			}
		}
	}
}

func TestScanNeverForgetsAChipAndSparesTheDriver(t *testing.T) {
	profile, _ := sim.Lookup("910B-shuffled")
	node, scan := scanner(t, profile)
	scan(0)
	if scan(5 * time.Second); node.Calls(sim.CallInit) != 1 {
		t.Errorf("a complete node was listed %d times in 5 s", node.Calls(sim.CallInit))
	}

	node.Hide(4)
	undo := node.Fail(sim.CallPhysicalID, 5, ascend.StatusTimeout)
	inv := scan(time.Minute)
	gone, _ := inv.Chip(4)
	if mute, _ := inv.Chip(5); len(inv.Chips) != 8 || !gone.Unlisted || mute.Unlisted || mute.Name == "" || len(inv.Problems) == 0 {
		t.Errorf("with one chip gone and one mute: %+v", inv)
	}
	if _, found := inv.ChipByLogic(gone.Logic); found {
		t.Error("a chip that is not listed still answers to its logic ID")
	}

	node.Reveal(4)
	undo()
	if inv = scan(time.Second); len(inv.Problems) > 0 || inv.Chips[2].Physical != 4 || inv.Chips[2].Unlisted {
		t.Errorf("once they are back: %+v", inv)
	}
}
