package reset_test

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/reset"
	"github.com/berth/berth/ascend/sim"
)

type node struct {
	*sim.Driver
	owner *ascend.Owner
	inv   ascend.Inventory
}

func newNode(t *testing.T, name string, chips int) node {
	t.Helper()
	profile, err := sim.Resized(name, chips)
	if err != nil {
		t.Fatal(err)
	}
	driver, _ := sim.FromProfile(profile)
	n := node{Driver: driver, owner: ascend.NewOwner(driver)}
	t.Cleanup(n.owner.Close)
	if n.inv, err = ascend.NewScanner(n.owner).Scan(t.Context(), time.Now()); err != nil {
		t.Fatal(err)
	}
	return n
}

func (n node) group(t *testing.T, id ascend.PhysicalID) reset.Group {
	chip, _ := n.inv.Chip(id)
	return reset.GroupOf(t.Context(), n.owner, n.inv, chip)
}

func TestGroupIsWhatTheHardwareTakesDown(t *testing.T) {
	for _, name := range sim.Profiles() {
		n := newNode(t, name, 0)
		procedure := reset.Procedure{Owner: n.owner, Beat: time.Nanosecond}
		for i, chip := range n.inv.Chips {
			g := n.group(t, chip.Physical)
			if err := procedure.Start(t.Context(), g); err != nil {
				t.Fatalf("%s, chip %d: %v", name, chip.Physical, err)
			}
			if down := n.Resets()[i].Group; !slices.Equal(down, g.IDs()) {
				t.Errorf("%s, chip %d: the group is %v, but %v went down", name, chip.Physical, g.IDs(), down)
			}
			procedure.Beat = time.Microsecond
			if err := procedure.AwaitBoot(t.Context(), g, 1e7*time.Second); err != nil {
				t.Fatal(err)
			}
		}
	}
}

func TestGroupsOfUnusualNodes(t *testing.T) {
	if got := newNode(t, "910B", 3).group(t, 1).IDs(); !slices.Equal(got, []ascend.PhysicalID{0, 1, 2}) {
		t.Errorf("fewer chips than a ring: %v", got)
	}
	if got := newNode(t, "A3-9000", 0).group(t, 3); !slices.Equal(got.IDs(), []ascend.PhysicalID{2, 3}) || got.Partner != -1 {
		t.Errorf("no partner card: %v, partner %d", got.IDs(), got.Partner)
	}
	n := newNode(t, "A3", 0)
	n.Fail(sim.CallPartner, sim.AllChips, ascend.StatusInternal)
	if got := n.group(t, 3).IDs(); len(got) != 16 {
		t.Errorf("unknown partner card: %v", got)
	}
}

func TestProcessesStopEveryTry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t, "300I-Duo", 0)
		n.Fail(sim.CallReset, sim.AllChips, ascend.StatusResetFailed)
		time.AfterFunc(7*time.Second, func() { n.SetProcesses(0, ascend.Process{PID: 9}) })
		err := reset.Procedure{Owner: n.owner, Beat: time.Second}.Start(t.Context(), n.group(t, 1))
		if !errors.Is(err, reset.ErrBusy) || n.Calls(sim.CallReset) != 2 {
			t.Errorf("%d calls, then %v", n.Calls(sim.CallReset), err)
		}
	})
}

func TestEachResetIsJudgedAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t, "A3", 0)
		procedure, g, began := reset.Procedure{Owner: n.owner, OutOfBand: true, Beat: time.Second}, n.group(t, 2), time.Now()
		undo := n.Fail(sim.CallReset, sim.AllChips, ascend.StatusResetFailed)
		time.AfterFunc(29*time.Second, func() {
			// The fourth call in band, at 30 s, is still refused.
			hang := n.Hang(sim.CallPreReset, sim.AllChips)
			time.AfterFunc(2*time.Second, func() { undo(); hang() })
		})
		for range 2 {
			if err := errors.Join(procedure.Start(t.Context(), g), procedure.AwaitBoot(t.Context(), g, time.Minute)); err != nil {
				t.Fatalf("after %v: %v", time.Since(began), err)
			}
		}
		if resets := n.Resets(); len(resets) != 2 || resets[0].Channel != ascend.OutOfBand || resets[1].Channel != ascend.InBand {
			t.Errorf("resets: %+v", resets)
		}
	})
}

func TestStartOutlastsACallThatHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t, "910", 0)
		time.AfterFunc(time.Hour, n.Hang(sim.CallReset, sim.AllChips))
		err := reset.Procedure{Owner: n.owner, Beat: time.Second}.Start(t.Context(), n.group(t, 1))
		if err != nil || len(n.Resets()) != 1 {
			t.Errorf("it returned %v after %d resets", err, len(n.Resets()))
		}
	})
}

func TestBootWaitOutlastsErrorsUntilItsLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t, "910", 0)
		procedure, g := reset.Procedure{Owner: n.owner, Beat: time.Second}, n.group(t, 5)
		time.AfterFunc(175*time.Second, n.Fail(sim.CallBooted, 7, ascend.StatusInternal))
		if err := procedure.AwaitBoot(t.Context(), g, 180*time.Second); err != nil {
			t.Error(err)
		}
		n.Fail(sim.CallBooted, 7, ascend.StatusNotReady)
		if err := procedure.AwaitBoot(t.Context(), g, time.Minute); !errors.Is(err, ascend.StatusNotReady) {
			t.Errorf("a chip that never boots: %v", err)
		}
	})
}

func TestBudget(t *testing.T) {
	start := time.Unix(1700000000, 0)
	var records reset.Records
	var minutes []float64
	for now := start; len(minutes) < 5; {
		if allowed := records.Allowed(1, now); allowed.After(now) {
			now = allowed
			continue
		}
		records = records.Begin(reset.Running{Faulty: []ascend.PhysicalID{1}, Members: []ascend.PhysicalID{0, 1}}, now)
		minutes = append(minutes, now.Sub(start).Minutes())
	}
	if want := []float64{0, 5, 25, 360, 380}; !slices.Equal(minutes, want) {
		t.Errorf("resets at the minutes %v, want %v", minutes, want)
	}
	if !records.Allowed(0, start).IsZero() {
		t.Error("a healthy neighbour was charged")
	}
}
