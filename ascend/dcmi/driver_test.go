//go:build cgo

package dcmi_test

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
)

// transcript takes a node through every call, and notes each answer.
func transcript(d ascend.Driver, node *sim.Driver) (lines []string) {
	note := func(what string) func(...any) {
		return func(results ...any) {
			for i, result := range results {
				var status ascend.Status
				if err, ok := result.(error); ok && errors.As(err, &status) {
					results[i] = status
				}
			}
			lines = append(lines, fmt.Sprintf("%s: %+v", what, results))
		}
	}
	list := func() {
		note("Init")(d.Init())
		listing, err := d.List()
		note("List")(listing.Chips, len(listing.Missing), err)
	}
	profile := node.Profile()
	last := profile.Chips[len(profile.Chips)-1]
	node.Hide(last.Physical)
	list()
	node.Reveal(last.Physical)
	list()
	node.Raise(last.Physical, sim.Fault{Code: 0x80E18402, Severity: ascend.SeverityMajor})
	node.Raise(last.Physical, sim.Fault{Code: ascend.CodeLinkDown, SurvivesReset: true})
	node.SetProcesses(last.Physical, ascend.Process{PID: 41, Memory: 5 << 32}, ascend.Process{PID: 42, Memory: 1})
	node.SetShareMode(last.Physical, true)
	node.Switch(ascend.SwitchEvent{
		Type: 1, Subtype: 2, PeerDevice: 3, PeerPort: 4, Chip: 5, Port: 6,
		Severity: ascend.SeverityMajor, Assertion: ascend.Raised, RaisedAt: time.UnixMilli(1790000000123),
	})
	note("Version")(d.Version())
	note("SwitchFaults")(d.SwitchFaults())
	note("Subscribe")(d.Subscribe(func(ascend.Event) {}))
	note("SubscribeSwitch")(d.SubscribeSwitch(func(ascend.SwitchEvent) {}))
	note("SetSingleDie")(d.SetSingleDie(true), node.SingleDie())
	for _, template := range profile.Family.Traits().Templates {
		vnpu, err := d.CreateVNPU(last.Address, template)
		note("CreateVNPU")(vnpu, err)
		if template.Cores()%2 == 0 {
			note("Partition")(d.Partition(last.Address))
			note("DestroyVNPU")(d.DestroyVNPU(last.Address, vnpu.ID))
		}
	}
	for _, chip := range profile.Chips {
		a := chip.Address
		note("PhysicalID")(d.PhysicalID(a))
		note("ChipInfo")(d.ChipInfo(a))
		note("Product")(d.Product(a))
		note("Board")(d.Board(a))
		note("MainBoard")(d.MainBoard(a))
		note("DieID")(d.DieID(a))
		note("HBMSize")(d.HBMSize(a))
		note("IP")(d.IP(a))
		note("SuperPod")(d.SuperPod(a))
		note("PCIAddress")(d.PCIAddress(a))
		note("CPUAffinity")(d.CPUAffinity(a))
		note("EIDs")(d.EIDs(a))
		note("Health")(d.Health(a))
		note("FaultCodes")(d.FaultCodes(a))
		note("Partition")(d.Partition(a))
		note("ShareMode")(d.ShareMode(a))
		note("Processes")(d.Processes(a))
		note("Partner")(d.Partner(a))
		note("OutOfBandReady")(d.OutOfBandReady(a))
		for _, peer := range profile.Chips {
			note("Link")(d.Link(a, peer.Address))
		}
	}
	for _, channel := range []ascend.ResetChannel{ascend.InBand, ascend.OutOfBand} {
		note("PreReset")(d.PreReset(last.Address))
		note("Reset")(d.Reset(last.Address, channel), node.Resets())
		note("Rescan")(d.Rescan(last.Address))
		for range 3 {
			note("Booted")(d.Booted(last.Address))
			note("FaultCodes")(d.FaultCodes(last.Address))
		}
	}
	node.Drop(last.Physical)
	note("Health")(d.Health(last.Address))
	return lines
}

func TestTheBindingAnswersAsTheSimulatorDoes(t *testing.T) {
	for _, profile := range sim.Profiles() {
		t.Run(profile, func(t *testing.T) {
			direct, r := must(sim.New(profile)), load(t, profile)
			defer direct.Close()
			if diff := cmp.Diff(transcript(direct, direct), transcript(r.Driver, r.node)); diff != "" {
				t.Errorf("-simulator +binding:\n%s", diff)
			}
		})
	}
}

func TestInitSaysWhyTheFittingInterfaceFailed(t *testing.T) {
	for _, profile := range []string{"910B", "A5-card"} {
		r := load(t, profile)
		undo := r.node.Fail(sim.CallInit, sim.AllChips, ascend.StatusNotReady)
		if err := r.Init(); !errors.Is(err, ascend.StatusNotReady) || ascend.IsUnsupported(err) {
			t.Errorf("%s: Init gave %v", profile, err)
		}
		is(t, "List", errOf(r.List()), ascend.StatusNotReady)
		equal(t, "calls before a good Init", r.node.Calls(sim.CallList), 0)
		undo()
		is(t, "Init", r.Init(), nil)
	}
}

func TestMissingSymbolsAreWorkedAroundOrUnsupported(t *testing.T) {
	r := start(t, "A5-card", "dcmi_*", "lq_dcmi_init")
	equal(t, "chips of a library without the first interface", must(r.List()).Chips, r.chips)
	is(t, "SwitchFaults", errOf(r.SwitchFaults()), ascend.StatusUnsupported)

	r = start(t, "A3", "dcmiv2_*", "dcmi_get_device_chip_info_v2", "dcmi_pre_reset_soc", "dcmi_get_device_type",
		"dcmi_get_mainboard_id", "*_subscribe_fault_event")
	equal(t, "ChipInfo", must(r.ChipInfo(r.chips[0])), ascend.ChipInfo{Name: "910B4", Cores: 24})
	is(t, "PreReset", r.PreReset(r.chips[0]), nil)
	is(t, "Partition", errOf(r.Partition(r.chips[0])), nil)
	is(t, "MainBoard", errOf(r.MainBoard(r.chips[0])), ascend.StatusUnsupported)
	is(t, "Subscribe", r.Subscribe(func(ascend.Event) {}), ascend.StatusUnsupported)
	is(t, "SubscribeSwitch", r.SubscribeSwitch(func(ascend.SwitchEvent) {}), ascend.StatusUnsupported)
	is(t, "SwitchFaults", errOf(r.SwitchFaults()), nil)
}

func TestOneBadEntryLeavesTheOtherChipsListed(t *testing.T) {
	const minusOne = 0xFFFFFFFF
	for name, c := range map[string]struct {
		profile, symbol string
		status          ascend.Status
		outputs         []uint32
	}{
		"failed logic ID":   {"310P", "dcmi_get_device_logic_id", ascend.StatusInternal, nil},
		"huge logic ID":     {"310P", "dcmi_get_device_logic_id", 0, []uint32{256}},
		"huge chip count":   {"310P", "dcmi_get_device_num_in_card", 0, []uint32{1 << 30}},
		"negative logic ID": {"A5-card", "dcmiv2_get_device_list", 0, []uint32{4, minusOne, 1, 2, 3}},
		"repeated logic ID": {"A5-card", "dcmiv2_get_device_list", 0, []uint32{4, 1, 1, 2, 3}},
	} {
		t.Run(name, func(t *testing.T) {
			r := start(t, c.profile)
			r.server.Override(c.symbol, c.status, c.outputs...)
			listing := must(r.List())
			equal(t, "chips", listing.Chips, r.chips[1:])
			equal(t, "missing", len(listing.Missing), 1)
		})
	}
}

func TestAnswersOutOfRangeAreErrors(t *testing.T) {
	r := start(t, "A5-pod")
	a := r.chips[0]
	for symbol, call := range map[string]func() error{
		"dcmiv2_get_device_list":                func() error { return errOf(r.List()) },
		"dcmiv2_get_chip_phy_id_by_dev_id":      func() error { return errOf(r.PhysicalID(a)) },
		"dcmiv2_get_device_health":              func() error { return errOf(r.Health(a)) },
		"dcmiv2_get_device_error_code_list":     func() error { return errOf(r.FaultCodes(a)) },
		"dcmiv2_get_device_proc_mem_info":       func() error { return errOf(r.Processes(a)) },
		"dcmiv2_get_urma_device_cnt":            func() error { return errOf(r.EIDs(a)) },
		"dcmiv2_get_eid_list_by_urma_dev_index": func() error { return errOf(r.EIDs(a)) },
		"lq_dcmi_get_fault_info":                func() error { return errOf(r.SwitchFaults()) },
	} {
		for _, value := range []uint32{1025, 1 << 31} {
			r.server.Override(symbol, 0, value)
			is(t, symbol, call(), ascend.StatusInternal)
		}
	}
	r.server.Override("dcmiv2_get_device_info", 0, 20, 33)
	is(t, "33 vNPUs", errOf(r.Partition(a)), ascend.StatusInternal)
}

func TestMarkersForNoValueAreNotValues(t *testing.T) {
	const none = 0xFFFFFFFF
	r := start(t, "910B")
	a := r.chips[0]
	r.server.Override("dcmi_get_device_health", 0, none)
	is(t, "an absent chip", errOf(r.Health(a)), ascend.StatusNotReady)
	r.server.Override("dcmi_get_device_board_info", 0, none, none, none, none)
	is(t, "Board", errOf(r.Board(a)), ascend.StatusInternal)
	r.server.Override("dcmi_get_mainboard_id", 0, none)
	is(t, "MainBoard", errOf(r.MainBoard(a)), ascend.StatusUnsupported)
	r.server.Override("dcmi_get_device_chip_info_v2", 0)
	is(t, "ChipInfo", errOf(r.ChipInfo(a)), ascend.StatusInternal)
	r.server.Override("dcmi_get_topo_info_by_device_id", 0, 8)
	equal(t, "an older driver's unknown link", must(r.Link(a, r.chips[1])), ascend.LinkUnknown)
	r.server.Override("dcmi_get_device_type", 0, 1)
	is(t, "an MCU", errOf(r.Partition(a)), ascend.StatusInvalidDevice)
}

func TestTextMayFillItsField(t *testing.T) {
	r := start(t, "910B")
	r.server.Override("dcmi_get_device_chip_info_v2", 0, append([]uint32{20}, slices.Repeat([]uint32{'x'}, 32)...)...)
	equal(t, "name", must(r.ChipInfo(r.chips[0])).Name, strings.Repeat("x", 32))
}

func TestAllOf64ProcessesAreListed(t *testing.T) {
	r := start(t, "910B")
	var processes []ascend.Process
	for pid := range int32(64) {
		processes = append(processes, ascend.Process{PID: pid + 1, Memory: uint64(pid) << 30})
	}
	r.node.SetProcesses(0, processes...)
	equal(t, "processes", must(r.Processes(r.chips[0])), processes)
}

func TestEachChipChoosesItsOwnIPVersion(t *testing.T) {
	r := start(t, "910B")
	r.node.SetIP(0, netip.MustParseAddr("2001:db8::1"))
	equal(t, "chip 0", must(r.IP(r.chips[0])).String(), "2001:db8::1")
	equal(t, "chip 1", must(r.IP(r.chips[1])).String(), "198.51.100.11")
	r.server.Override("dcmi_get_device_ip", 0, 0, 0, 0, 0)
	r.server.Override("dcmi_get_device_ip", 0, 0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1)
	is(t, "only a link-local address", errOf(r.IP(r.chips[0])), ascend.StatusNotConfigured)
	r.server.Override("dcmi_get_device_ip", ascend.StatusTimeout)
	is(t, "a timeout", errOf(r.IP(r.chips[0])), ascend.StatusTimeout)
}

func TestPCIAddressIsSpelledAsInSysfs(t *testing.T) {
	r := start(t, "910B")
	r.server.Override("dcmi_get_device_pcie_info_v2", 0, 0xA, 0xC1, 0x1F, 7)
	equal(t, "address", must(r.PCIAddress(r.chips[0])), "000a:c1:1f.7")
}

func TestAnA5OnTheFirstInterfaceHasNoEIDs(t *testing.T) {
	r := load(t, "A5-pod")
	r.server.Override("dcmi_init", 0)
	check(r.Init())
	if eids, err := r.EIDs(r.chips[0]); eids != nil || !ascend.IsUnsupported(err) {
		t.Errorf("got %v, %v", eids, err)
	}
}

func TestAnUnreadableVNPUNeverMakesTheChipLookWhole(t *testing.T) {
	r := start(t, "910B")
	r.server.Override("dcmi_get_device_info", 0, 20, 1, 100)
	r.server.Override("dcmi_get_device_info", ascend.StatusUnsupported)
	if _, err := r.Partition(r.chips[0]); err == nil || ascend.IsUnsupported(err) {
		t.Errorf("got %v", err)
	}
	vnpu := r.node.AddVNPU(0, "vir07_future")
	equal(t, "an unknown template", must(r.Partition(r.chips[0])).VNPUs, []ascend.VNPU{vnpu})
}

func TestIDsThatMeanAllNeverReachTheDriver(t *testing.T) {
	for profile, all := range map[string]ascend.Address{"A3": {Card: 255}, "A5-pod": {Logic: 255}} {
		r := start(t, profile)
		calls := r.node.Calls()
		is(t, "Reset", r.Reset(all, ascend.InBand), ascend.StatusBadParameter)
		is(t, "Reset", r.Reset(ascend.Address{Card: -1, Slot: -1, Logic: -1}, ascend.InBand), ascend.StatusBadParameter)
		is(t, "DestroyVNPU", r.DestroyVNPU(r.chips[0], 65535), ascend.StatusBadParameter)
		is(t, "CreateVNPU", errOf(r.CreateVNPU(r.chips[0], ascend.Template(strings.Repeat("x", 32)))), ascend.StatusBadParameter)
		equal(t, "calls", r.node.Calls(), calls)
	}
}

func TestTheStandInNoticesOverlappingCalls(t *testing.T) {
	r := start(t, "910B")
	equal(t, "overlaps", r.server.Overlaps(), 0)
	eventually(t, "an overlap", func() bool {
		done := make(chan error)
		for range 8 {
			go func() { done <- errOf(r.Health(r.chips[0])) }()
		}
		for range 8 {
			is(t, "Health", <-done, nil)
		}
		return r.server.Overlaps() > 0
	})
}

func BenchmarkHealth(b *testing.B) {
	r := start(b, "910B")
	for b.Loop() {
		must(r.Health(r.chips[0]))
	}
}
