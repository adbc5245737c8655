package dpu

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/mindcluster"
)

func TestUBHealthReachesTheConfigMap(t *testing.T) {
	h := newUBHost(t)
	h.set("down", "enps2", "enps3", "enps4")
	state := h.expect(h.settle(), "ssssuuuu")

	info := mindcluster.DeviceInfo{Family: ascend.FamilyA5, Names: ascend.NamesOf(ascend.FamilyA5), DPUs: state.Info}
	for _, chip := range h.inv.Chips {
		switch name, c := info.Names.Chip(chip.Physical), state.Chips[chip.Physical]; c.Health {
		case Unhealthy:
			info.DPUUnhealthy = append(info.DPUUnhealthy, name)
		case SubHealthy:
			info.Faults = append(info.Faults, mindcluster.DPUSubhealthy(name, c.Since))
		}
	}
	data := info.Data(1700000000, nil)
	var config struct {
		DeviceInfo struct{ DeviceList map[string]string }
	}
	h.must(json.Unmarshal([]byte(data["DeviceInfoCfg"]), &config))
	var faults []string
	for id := range 4 {
		faults = append(faults, fmt.Sprintf(`{"fault_type":"DpuSubhealthy","npu_name":"npu-%d","large_model_fault_level":"NotHandleFault",`+
			`"fault_level":"NotHandleFault","fault_handling":"NotHandleFault","fault_code":"200001001",`+
			`"fault_time_and_level_map":{"200001001":{"fault_time":1700000000000,"fault_level":"NotHandleFault"}}}`, id))
	}
	h.equal(config.DeviceInfo.DeviceList["huawei.com/npu-Fault"], "["+strings.Join(faults, ",")+"]")
	h.equal(config.DeviceInfo.DeviceList["huawei.com/npu-DPUUnhealthy"], "npu-4,npu-5,npu-6,npu-7")
	h.equal(data["DpuInfoCfg"], `{"BusType":"ub","DPUList":[`+
		`{"Name":"enps1","Operstate":"up","DeviceID":"0x1825","VendorID":"0x10b5"},`+
		`{"Name":"enps2","Operstate":"down","DeviceID":"0x1825","VendorID":"0x10b5"},`+
		`{"Name":"enps3","Operstate":"down","DeviceID":"0x1825","VendorID":"0x10b5"},`+
		`{"Name":"enps4","Operstate":"down","DeviceID":"0x1825","VendorID":"0x10b5"}],`+
		`"NpuToDpusMap":{"0":["enps1","enps3"],"1":["enps1","enps3"],"2":["enps1","enps3"],"3":["enps1","enps3"],`+
		`"4":["enps2","enps4"],"5":["enps2","enps4"],"6":["enps2","enps4"],"7":["enps2","enps4"]},"UpdateTime":1700000000}`)
	h.equal(state.Chips[0].Down, "[enps3]")
	h.equal(state.RoCE.Addresses[0], "[203.0.113.1 203.0.113.3]")
}

func TestUBGoesByPositionInTheNode(t *testing.T) {
	h := newUBHost(t)
	h.inv.Chips = []ascend.Chip{{Physical: 10}, {Physical: 15}}
	h.equal(h.interfaces(h.settle()), "[enps1+enps3 enps2+enps4]")
}

func TestOffWithoutFilesAndOnOtherFamilies(t *testing.T) {
	h := newUBHost(t)
	h.inv.Family = ascend.Family910B
	h.expect(h.settle(), "--------")
	h.inv.Family = ascend.FamilyA5
	h.expect(h.settle(), "hhhhhhhh")
	h.remove(ConfigPath)
	state := h.expect(h.settle(), "--------")
	h.equal(state.Info, "<nil>")
	h.equal(state.RoCE.Addresses, "map[]")
}

func TestUnseenInterfacesNeverMakeAChipUnhealthy(t *testing.T) {
	t.Run("none found, then they appear", func(t *testing.T) {
		h := newHost(t, "ub", 0, 4)
		h.equal(h.expect(h.settle(), "--", "none was found (the plugin needs hostNetwork").Info, "<nil>")
		h.addUB("enps2", "2")
		h.addUB("enps4", "10")
		h.expect(h.settle(), "-h", "slots 1 and 9")
	})
	t.Run("no sysfs", func(t *testing.T) {
		h := newHost(t, "pcie", 0)
		h.remove("sys")
		h.expect(h.settle(), "-", "look for DPUs", "none was found")
	})
	t.Run("one of two never seen", func(t *testing.T) {
		h := newHost(t, "ub", 0)
		h.addUB("enps1", "1")
		h.expect(h.after(0), "h", "slots 1 and 9")
		h.equal(h.expect(h.settle(), "s", "slots 1 and 9").RoCE.Addresses, "map[0:[203.0.113.1]]")
		h.set("down", "enps1")
		h.expect(h.settle(), "s", "slots 1 and 9")
	})
	t.Run("both vanish, then one is back under a new name", func(t *testing.T) {
		h := newUBHost(t)
		h.settle()
		h.remove("sys/class/net/enps1")
		h.remove("sys/class/net/enps3")
		h.expect(h.settle(), "sssshhhh", `"enps1" has disappeared`, `"enps3" has disappeared`)
		h.addUB("renamed", "1")
		h.equal(h.expect(h.settle(), "sssshhhh", `"enps3" has disappeared`).Chips[0].Interfaces, "[enps3 renamed]")
	})
	t.Run("one that was down vanishes", func(t *testing.T) {
		h := newUBHost(t)
		h.set("down", "enps1", "enps3")
		h.expect(h.settle(), "uuuuhhhh")
		h.remove("sys/class/net/enps1")
		h.expect(h.after(time.Second), "sssshhhh", "disappeared")
	})
	t.Run("state unreadable", func(t *testing.T) {
		h := newUBHost(t)
		h.settle()
		h.remove("sys/class/net/enps1/operstate")
		h.set("unknown", "enps3")
		h.expect(h.settle(), "hhhhhhhh", `"enps1" cannot be read`, `"enps3" cannot be read`)
	})
}

func TestCrowdedHalfIsNotGuessedAt(t *testing.T) {
	h := newUBHost(t)
	h.addUB("extra", "9")
	if info := h.expect(h.settle(), "----hhhh", `"extra"`).Info; len(info.Interfaces) != 2 {
		t.Errorf("the snapshot lists an interface that no chip uses: %v", info)
	}
}

func TestLinkChangesAreDebounced(t *testing.T) {
	h := newUBHost(t)
	h.set("down", "enps1", "enps3")
	h.expect(h.after(0), "hhhhhhhh") // not even at start does one sample count
	h.set("up", "enps1", "enps3")
	calm := h.expect(h.after(time.Minute), "hhhhhhhh").Info
	for range 3 {
		h.set("down", "enps1", "enps3")
		h.equal(h.expect(h.after(time.Minute), "hhhhhhhh").Info, fmt.Sprint(calm))
		h.set("up", "enps1", "enps3")
		h.after(time.Minute)
	}
	h.set("down", "enps1", "enps3")
	h.after(time.Minute)
	h.set("lowerlayerdown", "enps1")
	h.expect(h.after(Debounce-time.Millisecond), "hhhhhhhh")
	if info := h.expect(h.after(time.Millisecond), "uuuuhhhh").Info; info.Interfaces[0].Operstate != "lowerlayer" {
		t.Errorf("the snapshot disagrees: %v", info)
	}
	h.set("up", "enps1", "enps3")
	h.expect(h.after(time.Second), "uuuuhhhh")
	h.expect(h.after(Debounce), "hhhhhhhh")
}

func TestCarrierDecidesWhenTheStateIsUnknown(t *testing.T) {
	h := newUBHost(t)
	h.set("unknown", "enps1", "enps2")
	h.write("sys/class/net/enps1/carrier", "1\n")
	h.write("sys/class/net/enps2/carrier", "0\n")
	h.expect(h.settle(), "hhhhssss")
}

func TestLastingTroubleKeepsItsFirstSeenTime(t *testing.T) {
	h := newUBHost(t)
	h.after(0)
	h.set("down", "enps1")
	h.after(time.Minute)
	firstSeen := h.now
	first, later := h.after(Debounce), h.after(time.Hour)
	if !first.Chips[0].Since.Equal(firstSeen) || !later.Chips[0].Since.Equal(firstSeen) || !later.Chips[4].Since.IsZero() {
		t.Errorf("first seen at %v, but got %v and %v", firstSeen, first.Chips, later.Chips)
	}
}

func TestPCIeChipsShareTheirHostBridgesInterfaces(t *testing.T) {
	h := newHost(t, "pcie", 4, 5, 6, 7, 8)
	for i := range 3 {
		h.placeChip(i, fmt.Sprintf("pci0000:c0/0000:c%d:00.0", i+1))
	}
	h.placeChip(3, "pci0000:00/0000:01:00.0")
	h.addNIC("eth0", "pci0000:c0/0000:ca:00.0")
	h.addNIC("eth1", "pci0000:c0/0000:cb:00.0")
	h.set("down", "eth0")
	state := h.expect(h.settle(), "uhh--", "chip 7 has no DPU: none is under", "chip 8 has no DPU: its PCI address")
	h.equal(state.RoCE.Addresses, "map[4:[203.0.113.1] 5:[203.0.113.2] 6:[203.0.113.2]]")
	h.equal(state.Info.ByPosition, "map[4:[eth0] 5:[eth1] 6:[eth1]]")
}

func TestPCIeChipsTakeTheNearestInterfaceAndKeepIt(t *testing.T) {
	h := newHost(t, "pcie", 0, 1, 2, 3)
	for i := range 4 {
		behind := fmt.Sprintf("platform/soc/pci0000:c0/0000:c0:0%d.0/", i/2)
		h.placeChip(i, fmt.Sprintf("%s0000:c%d:00.0", behind, i+1))
		h.addNIC(fmt.Sprint("eth", 3-i), fmt.Sprintf("%s0000:d%d:00.0", behind, i))
	}
	h.equal(h.interfaces(h.settle()), "[eth2 eth3 eth0 eth1]")

	// Chip 0 is being reset, and chip 2 loses its interface while its neighbour's is down.
	h.inv.Chips = h.inv.Chips[1:]
	h.remove("sys/bus/pci/devices/0000:c1:00.0")
	h.remove("sys/class/net/eth0")
	h.set("down", "eth1", "eth2")
	h.equal(h.interfaces(h.expect(h.settle(), "hsu", `"eth0" has disappeared`)), "[eth3 eth0 eth1]")
}

func TestLinksOutOfSysfsAreNotFollowed(t *testing.T) {
	h := newHost(t, "ub", 0)
	for name, text := range map[string]string{"vendor": "0x10b5", "device": "0x1825", "slot_id": "1"} {
		h.write("outside/device/"+name, text)
	}
	h.link("sys/class/net/relative", "../../../outside")
	h.link("sys/class/net/absolute", h.path("outside"))
	h.expect(h.settle(), "-", "none was found")
}

func TestAddressesAreUsableAndCurrent(t *testing.T) {
	h := newUBHost(t)
	h.addresses["enps1"], h.addresses["enps3"] = "fe80::1 127.0.0.1 169.254.0.1 2001:db8::1", "fe80::3"
	h.equal(h.expect(h.settle(), "hhhhhhhh", `"enps3" has no usable address`).RoCE.Addresses[0], "[2001:db8::1]")
	h.addresses["enps3"] = "::ffff:10.0.0.3"
	h.equal(h.expect(h.settle(), "hhhhhhhh").RoCE.Addresses[0], "[2001:db8::1 10.0.0.3]")

	h.addresses, h.lookupErr = nil, errors.New("interrupted")
	state := h.expect(h.settle(), "hhhhhhhh", slices.Repeat([]string{"interrupted"}, 4)...)
	h.equal(state.RoCE.Addresses[0], "[2001:db8::1 10.0.0.3]")
}

func TestMappingGivesOneAddressAndNoHealth(t *testing.T) {
	h := newHost(t, "", 8, 9, 10)
	h.addresses["a"], h.addresses["b"], h.addresses["c"] = "fe80::1", "10.0.0.2 10.0.0.9", "10.0.0.3"
	h.write(MappingPath, `{"npuNics":[{"npuId":0,"nicNames":["gone","a","b","c"]},{"npuId":1,"nicNames":["a"]},{"npuId":9,"nicNames":["c"]}]}`)
	h.equal(h.expect(h.settle(), "---", `none of ["a"]`, "no nicNames for npuId 2").RoCE, "{map[8:[10.0.0.2]] true}")

	h.inv.Chips = []ascend.Chip{{Physical: 9, MainBoard: 0x44}, {Physical: 4, MainBoard: 0x46}}
	h.equal(h.expect(h.settle(), "--").RoCE.Addresses, "map[4:[10.0.0.2] 9:[10.0.0.3]]")
}

func TestDefaultLookupSeesThisNamespaceOnly(t *testing.T) {
	loopback, err := net.InterfaceByName("lo")
	if err != nil || loopback.Flags&net.FlagUp == 0 {
		t.Skip("no loopback interface")
	}
	h := newHost(t, "")
	lookup := New(Config{Root: h.root}).lookup
	if got, err := lookup("lo"); err != nil || !slices.ContainsFunc(got, netip.Addr.IsLoopback) {
		t.Errorf("got %v, %v", got, err)
	}
	h.write("sys/class/net/lo/address", "02:00:00:00:00:01\n") // the host's namesake
	for _, name := range []string{"lo", "no-such-one"} {
		if got, err := lookup(name); got != nil || err != nil {
			t.Errorf("%s: got %v, %v", name, got, err)
		}
	}
}

func BenchmarkUpdateOfFourInterfaces(b *testing.B) {
	h := newUBHost(b)
	b.ReportAllocs()
	for b.Loop() {
		h.after(time.Second)
	}
}
