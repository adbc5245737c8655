package sim_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

func is(t *testing.T, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func errOf[T any](_ T, err error) error { return err }

func start(t *testing.T, profile string) (*sim.Driver, []ascend.Address) {
	d := must(sim.New(profile))
	t.Cleanup(func() { d.Close() })
	is(t, "Init", d.Init(), nil)
	return d, must(d.List()).Chips
}

func TestProfilesAreConsistent(t *testing.T) {
	for _, name := range sim.Profiles() {
		t.Run(name, func(t *testing.T) {
			d, _ := start(t, name)
			p := must(sim.Lookup(name))
			var decoded sim.Profile
			is(t, "decode", json.Unmarshal(must(json.Marshal(p)), &decoded), nil)
			equal(t, "profile after JSON", decoded, p)
			seen := map[any]bool{}
			for i, c := range p.Chips {
				equal(t, "family", must(ascend.FamilyOf(must(d.ChipInfo(c.Address)).Name, must(d.Board(c.Address)))), p.Family)
				for j, link := range c.Links {
					equal(t, "link back", p.Chips[j].Links[i], link)
				}
				unique := []any{c.Die, c.PCI, c.IP}
				for _, eid := range slices.Concat(c.EIDs...) {
					unique = append(unique, eid)
				}
				for _, value := range unique {
					if seen[value] && !reflect.ValueOf(value).IsZero() {
						t.Errorf("two chips have %v", value)
					}
					seen[value] = true
				}
				card, logic, physical := int(c.Card), int(c.Logic), int(c.Physical)
				if strings.HasSuffix(name, "shuffled") && (logic == physical || card == physical || card == logic && p.Family != ascend.FamilyA5) {
					t.Errorf("card %d has logic ID %d and physical ID %d", card, logic, physical)
				}
			}
		})
	}
}

func TestBadProfilesAreRefused(t *testing.T) {
	if _, err := sim.New("910b"); err == nil || !strings.Contains(err.Error(), "910B-16") {
		t.Errorf("an unknown name gave %v", err)
	}
	p := must(sim.Resized("310", 64))
	equal(t, "chips", len(must(sim.FromProfile(p)).Profile().Chips), 64)
	p.Chips[63].Physical = 0
	if _, err := sim.FromProfile(p); err == nil {
		t.Error("a repeated ID was accepted")
	}
}

func TestALateChipNeedsAnotherInit(t *testing.T) {
	d, chips := start(t, "910B")
	d.Hide(3)
	is(t, "Init", d.Init(), nil)
	d.Reveal(3)
	listing := must(d.List())
	equal(t, "listed and missing", [2]int{len(listing.Chips), len(listing.Missing)}, [2]int{7, 1})
	is(t, "Health", errOf(d.Health(chips[3])), ascend.StatusInvalidDevice)
	is(t, "Init", d.Init(), nil)
	equal(t, "listing", must(d.List()), ascend.Listing{Chips: chips})
}

func TestEventsReachOneSubscriptionAndAreNotReplayed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, chips := start(t, "910B-shuffled")
		var got []ascend.Event
		record := func(e ascend.Event) { got = append(got, e) }
		d.Raise(2, sim.Fault{Code: 1, Severity: ascend.SeverityMajor})
		is(t, "Subscribe", d.Subscribe(record), nil)
		is(t, "Subscribe again", d.Subscribe(record), ascend.StatusInUse)
		d.Emit(2, sim.Fault{Code: 2}, ascend.OneOff)
		d.Mute(true)
		d.Raise(2, sim.Fault{Code: 3, Severity: ascend.SeverityMinor})
		d.Mute(false)
		d.Clear(2, 1)
		d.Overflow()
		synctest.Wait()
		equal(t, "events", got, []ascend.Event{
			{Code: 2, Assertion: ascend.OneOff}, {Code: 1, Severity: ascend.SeverityMajor}, {Overflow: true},
		})
		equal(t, "codes", must(d.FaultCodes(chips[0])), []ascend.FaultCode{3})
		equal(t, "health", must(d.Health(chips[0])), ascend.SeverityMinor)
		d.Close()
		equal(t, "subscribed", d.Subscribed(), false)
		is(t, "Subscribe after Close", d.Subscribe(record), nil)
	})
}

func TestResetTakesTheGroupDown(t *testing.T) {
	for profile, group := range map[string]string{
		"310P": "[2]", "300I-Duo": "[2 3]", "910": "[0 1 2 3]", "910B": "[0 1 2 3 4 5 6 7]", "910B-infer": "[2]",
		"A3": "[2 3 10 11]", "A3-9000": "[2 3]", "A5-server": "[2]",
	} {
		t.Run(profile, func(t *testing.T) {
			d, chips := start(t, profile)
			d.Raise(2, sim.Fault{Code: 1})
			d.Raise(2, sim.Fault{Code: 2, SurvivesReset: true})
			d.SetProcesses(2, ascend.Process{PID: 9})
			is(t, "Reset", d.Reset(chips[2], ascend.InBand), nil)
			var down []int
			for i, chip := range chips {
				if errors.Is(errOf(d.Health(chip)), ascend.StatusNotReady) {
					down = append(down, i)
				}
			}
			equal(t, "down", fmt.Sprint(down), group)
			equal(t, "record", fmt.Sprint(d.Resets()), "[{2 1 "+group+" [{9 0}]}]")
			is(t, "first poll", errOf(d.Booted(chips[2])), ascend.StatusNotReady)
			equal(t, "later polls", []bool{must(d.Booted(chips[2])), must(d.Booted(chips[2]))}, []bool{false, true})
			is(t, "Health", errOf(d.Health(chips[down[0]])), nil)
			equal(t, "codes", must(d.FaultCodes(chips[2])), []ascend.FaultCode{2})
		})
	}
}

func TestADroppedCardReturnsByAnOutOfBandReset(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, chips := start(t, "A3")
		d.Drop(0)
		is(t, "the other die", errOf(d.Health(chips[1])), ascend.StatusNotReady)
		release, probe := d.Hang(sim.CallHealth, 0), make(chan error, 1)
		go func() { probe <- errOf(d.Health(chips[0])) }()
		synctest.Wait()
		equal(t, "probes returned", len(probe), 0)
		is(t, "in band", d.Reset(chips[0], ascend.InBand), ascend.StatusResetFailed)
		equal(t, "overlaps", d.Overlaps(), 1)
		is(t, "out of band", d.Reset(chips[0], ascend.OutOfBand), nil)
		is(t, "Rescan", d.Rescan(chips[0]), nil)
		release()
		is(t, "the probe", <-probe, ascend.StatusNotReady)
		is(t, "first poll", errOf(d.Booted(chips[0])), ascend.StatusNotReady)
		equal(t, "later polls", []bool{must(d.Booted(chips[0])), must(d.Booted(chips[0]))}, []bool{false, true})
	})
}

func TestVNPUsUseUpTheChip(t *testing.T) {
	d, chips := start(t, "910B")
	first, second := must(d.CreateVNPU(chips[2], "vir10_3c_32g")), must(d.CreateVNPU(chips[2], "vir10_3c_32g"))
	equal(t, "IDs", []ascend.VNPUID{first.ID, second.ID}, []ascend.VNPUID{132, 133})
	is(t, "a third", errOf(d.CreateVNPU(chips[2], "vir05_1c_16g")), ascend.StatusInUse)
	is(t, "a 310P template", errOf(d.CreateVNPU(chips[3], "vir01")), ascend.StatusBadParameter)
	is(t, "another chip's", d.DestroyVNPU(chips[3], first.ID), ascend.StatusBadParameter)
	is(t, "DestroyVNPU", d.DestroyVNPU(chips[2], first.ID), nil)
	equal(t, "left", d.VNPUs(2), []ascend.VNPU{second})
	equal(t, "the freed ID", must(d.CreateVNPU(chips[2], "vir05_1c_16g")).ID, first.ID)
}

func TestCallsFailAndHangAsTold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, chips := start(t, "910B-shuffled")
		undo := d.Fail(sim.CallBoard, 2, ascend.StatusTimeout)
		is(t, "the chip", errOf(d.Board(chips[0])), ascend.StatusTimeout)
		is(t, "another chip", errOf(d.Board(chips[2])), nil)
		undo()
		release, result := d.Hang(sim.CallBoard, sim.AllChips), make(chan error, 1)
		go func() { result <- errOf(d.Board(chips[0])) }()
		synctest.Wait()
		equal(t, "returned, Board calls, all calls", []int{len(result), d.Calls(sim.CallBoard), d.Calls()}, []int{0, 3, 5})
		release()
		is(t, "the released call", <-result, nil)
	})
}
