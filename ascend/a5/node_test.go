package a5_test

import (
	"encoding/hex"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/a5"
	"github.com/berth/berth/ascend/a5/a5test"
)

const none = 0xFFFFFFFF

// rig is a node with one chip, in super pod 7, rack 3, as server 2.
type rig struct {
	testing.TB
	a5.Input
	root string
	node *a5.Node
	chip *ascend.Chip
}

func newRig(t testing.TB, layout a5.Layout, board ascend.MainBoardID, superPodType uint32) *rig {
	r := &rig{TB: t, root: t.TempDir()}
	r.node = a5.New(a5.Config{Root: r.root, Layout: layout})
	r.NodeIP = netip.MustParseAddr("192.0.2.10")
	r.Inventory = ascend.Inventory{Family: ascend.FamilyA5, Chips: []ascend.Chip{{
		MainBoard: board,
		SuperPod:  &ascend.SuperPod{Size: 64, ID: 7, RackID: 3, ServerIndex: 2, Type: superPodType},
	}}}
	r.chip = &r.Inventory.Chips[0]
	r.writeTopology()
	return r
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (r *rig) writeTopology() { must(r, a5test.WriteTopology(r.root, a5.Identify(r.Inventory))) }

func (r *rig) topologyPath() string {
	return filepath.Join(r.root, a5.Identify(r.Inventory).TopologyPath)
}

func (r *rig) setTopology(text string) { must(r, os.WriteFile(r.topologyPath(), []byte(text), 0o644)) }

// setEIDs takes one string for each URMA device.
func (r *rig) setEIDs(devices ...string) {
	all := make([][]ascend.EID, len(devices))
	for i, device := range devices {
		for text := range strings.FieldsSeq(device) {
			eid, err := hex.DecodeString(text)
			must(r, err)
			all[i] = append(all[i], ascend.EID(eid))
		}
	}
	r.EIDs = map[ascend.PhysicalID][][]ascend.EID{r.chip.Physical: all}
}

func (r *rig) setRoCE(addresses ...string) {
	r.RoCE.Addresses = map[ascend.PhysicalID][]netip.Addr{}
	for _, text := range addresses {
		r.RoCE.Addresses[r.chip.Physical] = append(r.RoCE.Addresses[r.chip.Physical], netip.MustParseAddr(text))
	}
}

// expect checks the exact bytes of the chip's levels, and a part of each problem.
func (r *rig) expect(levels []string, problems ...string) a5.State {
	r.Helper()
	state, want := r.node.Update(r.Input), ""
	if levels != nil {
		want = "[" + strings.Join(levels, ",") + "]"
	}
	if diff := cmp.Diff(want, string(state.Levels[r.chip.Physical])); diff != "" {
		r.Errorf("levels (-want +got):\n%s", diff)
	}
	if len(state.Problems) != len(problems) {
		r.Fatalf("problems are %q, want %q", state.Problems, problems)
	}
	for i, part := range problems {
		if !strings.Contains(state.Problems[i], part) {
			r.Errorf("problem %q lacks %q", state.Problems[i], part)
		}
	}
	return state
}

func level(n int, key, id string, addresses ...string) string {
	kind := "CLOS"
	if n == 0 {
		kind = "TOPO_FILE_DESC"
	}
	return fmt.Sprintf(`{"level":%d,"info":{%q:{"net_layer":%d,"net_instance_id":%q,"net_type":%q,"net_attr":"","rank_addr_list":[%s]}}}`,
		n, key, n, id, kind, strings.Join(addresses, ","))
}

func addr(kind, value, ports, plane string) string {
	list, _ := json.Marshal(append([]string{}, strings.Fields(ports)...))
	return fmt.Sprintf(`{"addr_type":%q,"addr":%q,"ports":%s,"plane_id":%q}`, kind, value, list, plane)
}

const (
	meshEID    = "000000000000002000100000df00040b"
	uplinkEID  = "000000000000000000100000df0000b5"
	eightPorts = "0/1 0/2 0/3 0/4 0/5 0/6 0/7 0/8"
	sixPorts   = "1/0 1/1 1/2 1/3 1/5 1/6"
)

// newServer returns a super-pod server and its four levels.
func newServer(t testing.TB) (*rig, []string) {
	r := newRig(t, a5.LayoutV260, 0x25, 0)
	r.setEIDs(meshEID + " " + uplinkEID + " 00000000000001200000ffffc6336402 00000000000001000000ffffc6336401")
	r.setRoCE("203.0.113.1", "203.0.113.9")
	return r, []string{
		level(0, "UB", "7_2", addr("EID", meshEID, "", "1")),
		level(1, "UB", "7", addr("EID", uplinkEID, eightPorts, "0")),
		level(2, "UBOE", "CLUSTER1", addr("IPV4", "198.51.100.1", "1/8", "CLUSTER"), addr("IPV4", "198.51.100.2", "1/8", "CLUSTER")),
		level(3, "ROCE", "CLUSTER1", addr("IPV4", "203.0.113.1", "", "CLUSTER"), addr("IPV4", "203.0.113.9", "", "CLUSTER")),
	}
}

func TestIdentify(t *testing.T) {
	pod := func(kind, size, id uint32) *ascend.SuperPod { return &ascend.SuperPod{Type: kind, Size: size, ID: id} }
	for name, c := range map[string]struct {
		chip  ascend.Chip
		card  a5.CardType
		class a5.Class
		model string
	}{
		"1P card":              {ascend.Chip{Board: 0x1B, MainBoard: 0x68}, "300I-Atlas350", a5.ClassCard1P, "350_1"},
		"4P card":              {ascend.Chip{Board: 0x1A, MainBoard: 0x6C, SuperPod: pod(1, 64, 7)}, "300I-Atlas350-4p", a5.ClassCard4P, "350_3"},
		"card on a new board":  {ascend.Chip{Board: 0x18, MainBoard: 0x68}, "300I-Atlas350", a5.ClassCard1P, "350_1"},
		"2P card goes by type": {ascend.Chip{Board: 0x1A, MainBoard: 0x6A, SuperPod: pod(0, none, none)}, "", a5.ClassServer, "850_1"},
		"card, no main board":  {chip: ascend.Chip{Board: 0x1A, SuperPod: pod(0, none, none)}},
		"no super pod":         {chip: ascend.Chip{MainBoard: 0x25}},
		"8P in a super pod":    {ascend.Chip{SuperPod: pod(0, 64, 7)}, "", a5.ClassSuperPodServer, "850_1"},
		"8P without size":      {ascend.Chip{SuperPod: pod(0, none, 7)}, "", a5.ClassServer, "850_1"},
		"1D pod":               {ascend.Chip{SuperPod: pod(1, 64, 7)}, "", a5.ClassPod, "950_1"},
		"2D pod":               {ascend.Chip{SuperPod: pod(2, 64, 7)}, "", a5.ClassPod, "950_2"},
		"16P":                  {ascend.Chip{SuperPod: pod(3, 64, 7)}, "", a5.ClassServer, "850_2"},
		"32P":                  {ascend.Chip{SuperPod: pod(4, 64, 7)}, "", a5.ClassServer, "850_3"},
		"type of a card":       {ascend.Chip{SuperPod: pod(6, none, none)}, "", a5.ClassServer, "350_3"},
		"unknown type":         {ascend.Chip{SuperPod: pod(7, 64, 7)}, "", a5.ClassSuperPodServer, ""},
	} {
		want := a5.Product{Card: c.card, Class: c.class}
		if c.model != "" {
			want.TopologyPath = "/usr/local/Ascend/driver/topo/950/atlas_" + c.model + ".json"
		}
		inv := ascend.Inventory{Family: ascend.FamilyA5, Chips: []ascend.Chip{{}, c.chip}}
		if got := a5.Identify(inv); got != want {
			t.Errorf("%s: got %+v, want %+v", name, got, want)
		}
	}
}

func TestOtherFamiliesHaveNothing(t *testing.T) {
	r, _ := newServer(t)
	r.Inventory.Family = ascend.FamilyA3
	if state := r.expect(nil); state.Product != (a5.Product{}) || a5.Identify(r.Inventory) != (a5.Product{}) {
		t.Error("an A3 has an A5 product")
	}
}

func TestParseLayout(t *testing.T) {
	for text, want := range map[string]a5.Layout{"v26.0": a5.LayoutV260, "v26.1": a5.LayoutV261} {
		if got, err := a5.ParseLayout(text); got != want || err != nil {
			t.Errorf("%s: got %v, %v", text, got, err)
		}
	}
	if _, err := a5.ParseLayout("v26.2"); err == nil {
		t.Error("accepted an unknown layout")
	}
}

func TestFourChipCardLevelsUnderEitherLayout(t *testing.T) {
	const stem = "000000000000000000100000dfdf00"
	for _, layout := range []a5.Layout{a5.LayoutV260, a5.LayoutV261} {
		r := newRig(t, layout, 0x6C, 0)
		r.setEIDs(stem+"20", stem+"28", stem+"30", stem+"50")
		r.expect([]string{
			`{"level":0,"info":{"UB":{"net_layer":0,"net_instance_id":"192.0.2.10","net_type":"TOPO_FILE_DESC","net_attr":"","rank_addr_list":[` +
				`{"addr_type":"EID","addr":"000000000000000000100000dfdf0020","ports":["0/4"],"plane_id":"1"},` +
				`{"addr_type":"EID","addr":"000000000000000000100000dfdf0028","ports":["0/5"],"plane_id":"0"},` +
				`{"addr_type":"EID","addr":"000000000000000000100000dfdf0030","ports":["0/6"],"plane_id":"1"}]}}}`,
		})
	}
}

func TestPodLevels(t *testing.T) {
	r := newRig(t, a5.LayoutV260, 0x03, 1)
	e := []string{
		"000000000000002000100000df000001", "000000000000002000100000df00040a", "000000000000002000100000df000802",
		uplinkEID, "000000000000000000100000df0004b7", "000000000000006000100000df0000c1",
	}
	r.setEIDs(strings.Join(e, " "))
	r.expect([]string{
		level(0, "UB", "7_3", addr("EID", e[0], "0/1 0/2", "0"), addr("EID", e[1], sixPorts, "1")),
		level(1, "UB", "7", addr("EID", e[3], "0/1 0/2", "0"), addr("EID", e[4], sixPorts, "1")),
		level(2, "UBG", "CLUSTER1", addr("EID", e[5], "0/1 0/2 1/1 1/2", "CLUSTER")),
	})
}

func TestSuperPodServerLevels(t *testing.T) {
	r, levels := newServer(t)
	r.expect(levels)
}

func TestServerOutsideASuperPodGoesByNodeIP(t *testing.T) {
	r, levels := newServer(t)
	mesh := level(0, "UB", "192.0.2.10", addr("EID", meshEID, "", "1"))
	r.chip.SuperPod.ID = none
	r.expect([]string{mesh, levels[2], levels[3]})

	r.chip.SuperPod = &ascend.SuperPod{Type: 3, Size: 64, ID: 7}
	r.setTopology(`{"edge_list":[{"link_type":"PEER2PEER","local_b":1,"local_a_ports":["1/7"]}]}`)
	r.expect([]string{mesh, strings.ReplaceAll(levels[2], `"1/8"`, ""), levels[3]})
}

func TestPortsFollowTheChipsOwnEdges(t *testing.T) {
	r, levels := newServer(t)
	r.setTopology(`{"hardwareType":"x","edge_list":[
		{"net_layer":1,"link_type":"PEER2NET","local_a_ports":["0/3","d2h","0/1/2","1/1","00/5"]},
		{"net_layer":1,"link_type":"PEER2NET","local_a":0,"local_a_ports":["0/1","0/3"]},
		{"net_layer":1,"link_type":"peer2net","local_a_ports":["0/6"]},
		{"net_layer":1,"link_type":"PEER2NET","local_a":1,"local_b":0,"local_a_ports":["0/7"]},
		{"net_layer":2,"link_type":"PEER2PEER","local_a_ports":["1/8","1/8"]},
		{"net_layer":3,"link_type":"PEER2NET","local_a_ports":["d2h"]}]}`)
	levels[1] = level(1, "UB", "7", addr("EID", uplinkEID, "0/3 0/1", "0"))
	r.expect(levels)
}

func TestNoIdentityIsInvented(t *testing.T) {
	t.Run("super pod unknown, then known, then lost", func(t *testing.T) {
		r, levels := newServer(t)
		pod := r.chip.SuperPod
		r.chip.SuperPod = nil
		if state := r.expect(levels[3:], "product is not known"); state.Product != (a5.Product{}) {
			t.Errorf("guessed %+v", state.Product)
		}
		r.chip.SuperPod = pod
		known := r.expect(levels).Product
		r.chip.SuperPod, r.chip.MainBoard = nil, 0
		if got := r.expect(levels).Product; got != known || got.TopologyPath == "" {
			t.Errorf("the product went from %+v to %+v", known, got)
		}
	})
	t.Run("server index not set", func(t *testing.T) {
		r, levels := newServer(t)
		r.chip.SuperPod.ServerIndex = none
		r.expect(levels[1:], "level 0 is left out")
	})
	t.Run("pod without an ID", func(t *testing.T) {
		r := newRig(t, a5.LayoutV260, 0x03, 1)
		r.setEIDs(meshEID, uplinkEID)
		r.chip.SuperPod.ID = none
		r.expect(nil, "level 0 is left out", "level 1 is left out")
	})
	t.Run("node IP unknown", func(t *testing.T) {
		r, levels := newServer(t)
		r.chip.SuperPod.ID, r.NodeIP = none, netip.Addr{}
		r.expect(levels[2:], "IP address is not known")
	})
	t.Run("unknown type", func(t *testing.T) {
		r, levels := newServer(t)
		r.chip.SuperPod.Type = 9
		r.expect(levels[3:], "super pod type 9")
	})
}

func TestTopologyFileMayComeLateAndBreak(t *testing.T) {
	r, levels := newServer(t)
	must(t, os.Remove(r.topologyPath()))
	r.expect(levels[3:], "atlas_850_1.json: no such file")
	r.writeTopology()
	r.expect(levels)
	r.setTopology(`{"edge_list":[`)
	r.expect(levels, "atlas_850_1.json: line 1: not valid JSON")
	r.expect(levels, "atlas_850_1.json: line 1: not valid JSON")
	must(t, os.Remove(r.topologyPath()))
	r.expect(levels, "no such file")
}

func TestUnusableTopologyCostsOnlyItsLevels(t *testing.T) {
	var manyPorts, manyChips string
	for i := range 4097 {
		manyPorts += fmt.Sprintf(`"0/%d",`, i)
		manyChips += fmt.Sprintf(`{"net_layer":2,"local_a":%d},`, i)
	}
	for cause, text := range map[string]string{
		"not valid JSON":                 "",
		"expected an object":             "[]",
		"edge_list is missing":           `{"edge_list":[]}`,
		"larger than the limit of 8":     strings.Repeat(" ", 8<<20+1),
		"edge 2: expected a whole":       `{"edge_list":[{},{"local_a":"0"}]}`,
		"edge 1: chip 0 is past the":     `{"edge_list":[{"net_layer":2,"local_a_ports":[` + manyPorts + `""]}]}`,
		"edge 1: longer than the limit":  `{"edge_list":[{"local_a_ports":[` + manyPorts + manyPorts + `""]}]}`,
		"edge 4097: more than the limit": `{"edge_list":[` + manyChips + `{}]}`,
	} {
		r, levels := newServer(t)
		r.setTopology(text)
		if state := r.expect(levels[3:], cause); !strings.Contains(state.Problems[0], r.topologyPath()) {
			t.Errorf("%q does not name the file", state.Problems[0])
		}
	}
}

func TestEIDsMayComeLateChangeAndFail(t *testing.T) {
	r, levels := newServer(t)
	eids := r.EIDs
	r.EIDs = nil
	r.expect(levels[3:], "no EID for chip 0")
	r.EIDs = eids
	r.expect(levels)

	const afterReset = "000000000000002000100000df00040c"
	r.setEIDs(afterReset)
	levels = []string{level(0, "UB", "7_2", addr("EID", afterReset, "", "1")), levels[3]}
	r.expect(levels)
	r.EIDs = nil
	r.expect(levels, "the last ones stand")
}

func TestZeroEIDIsNoAddress(t *testing.T) {
	r, levels := newServer(t)
	r.setEIDs(strings.Repeat("0", 32))
	r.expect(levels[3:], "no EID for chip 0")
}

func TestRoCELevelHasTrueFamilyAndMappedPorts(t *testing.T) {
	r := newRig(t, a5.LayoutV260, 0x68, 0)
	must(t, os.Remove(r.topologyPath())) // a 1P card needs neither it nor EIDs
	r.expect(nil)
	r.setRoCE("2001:db8::1")
	r.RoCE.Mapped = true
	r.expect([]string{level(3, "ROCE", "CLUSTER1", addr("IPV6", "2001:db8::1", "d2h", "CLUSTER"))})
}

func TestNewLayoutServerLevels(t *testing.T) {
	const mesh, group = "000000000047020000100000df000001", "00000000003f030000100000df000002"
	const uboe, linkLocal = "000000000000c6c00000000033640100", "000000000000fec00000000001020300"
	r := newRig(t, a5.LayoutV261, 0x27, 0)
	must(t, os.Remove(r.topologyPath())) // this layout does not read it
	levels := []string{
		level(0, "UB", "7_2", addr("EID", mesh, "1/7", "1")),
		level(1, "UB", "7", addr("EID", group, eightPorts, "0")),
		level(2, "UBOE", "CLUSTER1", addr("IPV4", "198.51.100.1", "1/8", "CLUSTER")),
	}
	r.setEIDs(mesh, group, uboe)
	r.expect(levels)

	const lowerEntity, meshGroup, tie = "000000000041010000100000df000003", "00000000007f020000100000df000004", "000000000042020000100000df000005"
	r.setEIDs("", lowerEntity, mesh+" "+meshGroup, tie, group, linkLocal, linkLocal+" "+uboe)
	r.expect(levels)

	r.chip.MainBoard = 0x23
	r.expect([]string{levels[0], levels[2]})
}

func TestNewLayoutPodLevelsDependOnTheHalf(t *testing.T) {
	const mesh0, mesh1 = "000000000003050000100000df000001", "000000000044050000100000df000002"
	const group0, group1 = "00000000003f020000100000df000003", "00000000007f020000100000df000004"
	for id, want := range map[ascend.PhysicalID][]string{
		11: {
			level(0, "UB", "7_2", addr("EID", mesh0, "0/3", "0")),
			level(1, "UB", "7", addr("EID", group1, sixPorts, "0"), addr("EID", group0, "0/1 0/2", "1")),
		},
		12: {
			level(0, "UB", "7_2", addr("EID", mesh1, "1/4", "1")),
			level(1, "UB", "7", addr("EID", group0, "0/0 0/1 0/2 0/3 0/4 0/5", "0"), addr("EID", group1, "1/1 1/2", "1")),
		},
	} {
		r := newRig(t, a5.LayoutV261, 0x07, 1)
		r.chip.Physical = id
		r.setEIDs(mesh0, mesh1, group0, group1, "000000000000c6c00000000033640100")
		r.expect(want)
	}
}

func TestWrongLayoutIsReported(t *testing.T) {
	r := newRig(t, a5.LayoutV261, 0x25, 0)
	r.setEIDs(meshEID, uplinkEID)
	r.expect(nil, "EID layout is set to v26.1")
}

func BenchmarkUpdateOfEightChips(b *testing.B) {
	r, _ := newServer(b)
	for id := ascend.PhysicalID(1); id < 8; id++ {
		r.Inventory.Chips = append(r.Inventory.Chips, ascend.Chip{Physical: id})
		r.EIDs[id], r.RoCE.Addresses[id] = r.EIDs[0], r.RoCE.Addresses[0]
	}
	b.ReportAllocs()
	for b.Loop() {
		r.node.Update(r.Input)
	}
}
