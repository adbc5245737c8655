package sim_test

import (
	"bytes"
	"encoding/json"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
)

func record(t *testing.T, d *sim.Driver) sim.Profile {
	owner := ascend.NewOwner(d)
	defer owner.Close()
	return must(sim.Record(t.Context(), owner))
}

func store(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "node.json")
	is(t, "write", os.WriteFile(path, []byte(text), 0o600), nil)
	return path
}

func TestEveryProfileCanBeRecordedAndLoaded(t *testing.T) {
	for _, name := range sim.Profiles() {
		first := must(json.Marshal(record(t, must(sim.New(name)))))
		// As an editor on Windows would save it.
		second := must(json.Marshal(record(t, must(sim.New(store(t, "\uFEFF"+string(first)+"\r\n"))))))
		equal(t, name, string(second), string(first))
	}
}

func TestRecordKeepsFaultsFailuresAndSplits(t *testing.T) {
	d := must(sim.New("910B"))
	d.Raise(1, sim.Fault{Code: 0x80E18402, Severity: ascend.SeverityMajor})
	d.Fail(sim.CallHBMSize, 2, ascend.StatusTimeout)
	vnpu := d.AddVNPU(3, "vir05_1c_16g")
	d.SetShareMode(4, true)
	d.Drop(5)
	d.Hide(7)
	p := record(t, d)
	equal(t, "notes", len(p.Notes), 1)
	equal(t, "calls that change something", d.Calls(sim.CallSubscribe, sim.CallSubscribeSwitch, sim.CallSetSingleDie, sim.CallReset), 0)

	again, chips := start(t, store(t, string(must(json.Marshal(p)))))
	equal(t, "chips", len(chips), 7)
	equal(t, "codes", must(again.FaultCodes(chips[1])), []ascend.FaultCode{0x80E18402})
	equal(t, "health", must(again.Health(chips[1])), ascend.SeverityMajor)
	is(t, "HBM", errOf(again.HBMSize(chips[2])), ascend.StatusTimeout)
	equal(t, "vNPUs", again.VNPUs(3), []ascend.VNPU{vnpu})
	equal(t, "shared", must(again.ShareMode(chips[4])), true)
	is(t, "lost card", errOf(again.Health(chips[5])), ascend.StatusNotReady)
}

func TestRecordHasNothingThatIdentifiesTheNode(t *testing.T) {
	const mark = 0xAB
	p := must(sim.Resized("A5-server", 1))
	c := &p.Chips[0]
	c.IP, c.Die = netip.MustParseAddr("2400:abab::abab"), "ABABABAB-ABABABAB-ABABABAB-ABABABAB-ABABABAB"
	c.SuperPod = &ascend.SuperPod{DeviceID: mark, Size: 64, ID: mark, ServerIndex: mark, RackID: 0xFFFFFFFF}
	marked := ascend.EID(bytes.Repeat([]byte{mark}, 16))
	ub, ethernet260, ethernet261 := marked, marked, marked
	ub[5], ub[6], ub[7], ub[15] = 0x41, 0, 0x20, 0x0b
	ethernet260[5], ethernet260[6], ethernet260[7] = 0, 1, 0
	ethernet261[5], ethernet261[7] = 0, 0xC0
	c.EIDs = [][]ascend.EID{{ub, ethernet260}, {ethernet261}}

	got := record(t, must(sim.FromProfile(p)))
	if text := strings.ToLower(string(must(json.Marshal(got)))); strings.Contains(text, "171") || strings.Contains(text, "abab") {
		t.Errorf("the mark shows in %s", text)
	}
	equal(t, "no rack", got.Chips[0].SuperPod.RackID, 0xFFFFFFFF)
	equal(t, "what an EID says of its port", got.Chips[0].EIDs[0][0], ascend.EID{5: 0x41, 7: 0x20, 14: 0x08, 15: 0x0b})
}

func TestBadProfileFileIsRefusedWithItsCause(t *testing.T) {
	chip := func(fields string) string { return `{"Family":"Ascend910B","Chips":[{` + fields + `}]}` }
	for text, want := range map[string]string{
		"":                             "not valid JSON",
		"null":                         "0 chips",
		"{\n\"Chips\":7}":              "line 2",
		`{"Chips":[{}]}`:               "unknown family",
		chip(`},{`):                    "shares an ID",
		chip(`"Physical":-1`):          "0 to 255",
		chip(`"Cores":2000000000`):     "Cores",
		chip(`"Die":"../x"`):           "Die",
		chip(`"PCI":"../x"`):           "PCI",
		chip(`"Fails":{"Health":0}`):   "no failure",
		strings.Repeat(" ", (4<<20)+1): "limit of 4 MiB",
	} {
		path := store(t, text)
		if _, err := sim.New(path); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) {
			t.Errorf("%.40q: got %v, want the path and %q", text, err, want)
		}
	}
	is(t, "absent file", errOf(sim.New(filepath.Join(t.TempDir(), "absent"))), os.ErrNotExist)
}
