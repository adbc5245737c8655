package dpu

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/ascend"
)

// host is a node with a sysfs whose links are laid out like the kernel's.
type host struct {
	testing.TB
	root      string
	monitor   *Monitor
	inv       ascend.Inventory
	now       time.Time
	addresses map[string]string
	lookupErr error
}

func newHost(t testing.TB, bus string, chips ...ascend.PhysicalID) *host {
	h := &host{TB: t, root: t.TempDir(), now: time.Unix(1700000000, 0), addresses: map[string]string{}}
	h.inv.Family = ascend.FamilyA5
	for i, id := range chips {
		h.inv.Chips = append(h.inv.Chips, ascend.Chip{Physical: id, Address: ascend.Address{Logic: ascend.LogicID(i)}})
	}
	h.monitor = New(Config{Root: h.root, Addresses: func(name string) (all []netip.Addr, _ error) {
		for text := range strings.FieldsSeq(h.addresses[name]) {
			all = append(all, netip.MustParseAddr(text))
		}
		return all, h.lookupErr
	}})
	h.write("sys/devices/virtual/net/veth0/operstate", "down\n")
	h.link("sys/class/net/veth0", "../../devices/virtual/net/veth0")
	h.write("sys/class/net/bonding_masters", "\n")
	if bus != "" {
		h.write(ConfigPath, `{"configList":[{"busType":"`+bus+`","selectors":{"vendor":["0x10b5"],"deviceIds":["0x1825"]}}]}`)
	}
	return h
}

// newUBHost has eight chips and four interfaces, all up.
func newUBHost(t testing.TB) *host {
	h := newHost(t, "ub", 0, 1, 2, 3, 4, 5, 6, 7)
	for i, slot := range []string{"1", "2", "9", "10"} {
		h.addUB(fmt.Sprint("enps", i+1), slot)
	}
	return h
}

func (h *host) must(err error) {
	h.Helper()
	if err != nil {
		h.Fatal(err)
	}
}

func (h *host) path(name string) string {
	path := filepath.Join(h.root, name)
	h.must(os.MkdirAll(filepath.Dir(path), 0o755))
	return path
}

func (h *host) write(name, text string) {
	h.must(os.WriteFile(h.path(name+".new"), []byte(text), 0o644))
	h.must(os.Rename(h.path(name+".new"), h.path(name)))
}

func (h *host) link(name, target string) { h.must(os.Symlink(target, h.path(name))) }

func (h *host) remove(name string) { h.must(os.RemoveAll(h.path(name))) }

func (h *host) addNIC(name, place string) {
	dir := "sys/devices/" + place
	h.write(dir+"/vendor", "0x10b5\n")
	h.write(dir+"/device", "0x1825\n")
	h.link(dir+"/net/"+name+"/device", "../../../"+filepath.Base(place))
	h.link("sys/class/net/"+name, "../../devices/"+place+"/net/"+name)
	h.set("up", name)
	h.addresses[name] = fmt.Sprint("203.0.113.", len(h.addresses)+1)
}

func (h *host) addUB(name, slot string) {
	h.addNIC(name, "ub/"+slot)
	h.write("sys/devices/ub/"+slot+"/slot_id", slot+"\n")
}

func (h *host) placeChip(index int, place string) {
	address := filepath.Base(place)
	h.write("sys/devices/"+place+"/vendor", "0x19e5\n")
	h.link("sys/bus/pci/devices/"+address, "../../../devices/"+place)
	h.inv.Chips[index].PCI = ascend.PCIAddress(strings.ToUpper(address))
}

func (h *host) set(state string, names ...string) {
	for _, name := range names {
		h.write("sys/class/net/"+name+"/operstate", state+"\n")
	}
}

// after samples once d has passed.
func (h *host) after(d time.Duration) State {
	h.now = h.now.Add(d)
	return h.monitor.Update(h.inv, h.now)
}

// settle samples until the present states count.
func (h *host) settle() State {
	h.after(0)
	return h.after(Debounce)
}

// expect takes a letter of health for each chip, or a dash for one without a
// DPU, and a part of each problem.
func (h *host) expect(state State, health string, problems ...string) State {
	h.Helper()
	got := ""
	for _, chip := range h.inv.Chips {
		if c, ok := state.Chips[chip.Physical]; ok {
			got += c.Health.String()[:1]
		} else {
			got += "-"
		}
	}
	if got != health {
		h.Errorf("health is %s, want %s", got, health)
	}
	if len(state.Problems) != len(problems) {
		h.Fatalf("problems are %q, want %q", state.Problems, problems)
	}
	for i, part := range problems {
		if !strings.Contains(state.Problems[i], part) {
			h.Errorf("problem %q lacks %q", state.Problems[i], part)
		}
	}
	return state
}

func (h *host) equal(got any, want string) {
	h.Helper()
	if text := fmt.Sprint(got); text != want {
		h.Errorf("got  %s\nwant %s", text, want)
	}
}

func (h *host) interfaces(state State) (names []string) {
	for _, chip := range h.inv.Chips {
		names = append(names, strings.Join(state.Chips[chip.Physical].Interfaces, "+"))
	}
	return names
}
