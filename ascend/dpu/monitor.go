// Package dpu watches the host network interfaces, called DPUs, through which
// A5 chips reach other nodes: which chip uses which, whether they are up, and
// what their RoCE addresses are.
package dpu

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/internal/jsonfile"
	"github.com/berth/berth/ascend/mindcluster"
)

// The files that turn the features on, below [Config.Root].
const (
	// ConfigPath selects the DPUs. It gives health and addresses.
	ConfigPath = "/user/mindx-dl/dpu/dpu-config.json"
	// MappingPath names each chip's interfaces. It gives addresses only, and
	// these take precedence.
	MappingPath = "/user/mindx-dl/npu/npu-nic-mapping.json"
)

const namespaceHint = " (the plugin needs hostNetwork to see the host's interfaces)"

// Config is where a [Monitor] looks.
type Config struct {
	// Root precedes /sys, [ConfigPath] and [MappingPath]. Empty means "/".
	Root string
	// File replaces [ConfigPath].
	File string
	// Addresses lists an interface's addresses; none if there is no such
	// interface. After an error the last address stands. Nil means those of this
	// process's network namespace, so a pod needs hostNetwork.
	Addresses func(name string) ([]netip.Addr, error)
}

// State is the result of one sample. It is never modified once it is returned.
type State struct {
	// Chips has the chips that have a DPU. The zero Chip of any other is Healthy.
	Chips map[ascend.PhysicalID]Chip
	// Info is for [mindcluster.DeviceInfo], and always agrees with Chips. It is
	// nil while no chip has a DPU.
	Info *mindcluster.DPUs
	RoCE RoCE
	// Problems say what is configured but does not work. The text of one stays
	// the same for as long as it lasts.
	Problems []string
}

// Chip is the debounced state of one chip's DPUs.
type Chip struct {
	Health Health
	// Since is when Health was first seen. It is zero for a Healthy chip.
	Since time.Time
	// Interfaces are sorted. Down are those of them that are seen to be down.
	Interfaces, Down []string
	// WasUp says that the Monitor has seen one of them up. If not, a job that runs
	// on the chip may well not depend on them.
	WasUp bool
}

func (s *State) report(format string, args ...any) {
	if problem := fmt.Sprintf(format, args...); !slices.Contains(s.Problems, problem) {
		s.Problems = append(s.Problems, problem)
	}
}

// Monitor carries what one sample needs to know of the earlier ones. It is not
// safe for concurrent use.
type Monitor struct {
	root      string
	lookup    func(name string) ([]netip.Addr, error)
	selection jsonfile.File[selection]
	mapping   jsonfile.File[mapping]
	addresses map[string]netip.Addr
	history
}

// history is dropped when the configuration is removed.
type history struct {
	nics   []nic // by name, including those that have vanished
	places map[ascend.PhysicalID]string
	links  map[string]link
	chips  map[ascend.PhysicalID]Chip
}

// New returns a Monitor. It reads nothing yet.
func New(config Config) *Monitor {
	root := cmp.Or(config.Root, "/")
	m := &Monitor{
		root:      root,
		lookup:    config.Addresses,
		selection: jsonfile.File[selection]{Path: filepath.Join(root, cmp.Or(config.File, ConfigPath)), Limit: fileLimit, Parse: parseSelection},
		mapping:   jsonfile.File[mapping]{Path: filepath.Join(root, MappingPath), Limit: fileLimit, Parse: parseMapping},
	}
	if m.lookup == nil {
		m.lookup = func(name string) ([]netip.Addr, error) { return hostAddresses(root, name) }
	}
	return m
}

// Update discovers the interfaces anew and samples them. Call it every period.
// A file that is absent turns its feature off. One that is unusable is a
// problem, and its last good content stands, if it had any. On other families
// than A5 the State is zero.
func (m *Monitor) Update(inv ascend.Inventory, now time.Time) State {
	var state State
	if inv.Family != ascend.FamilyA5 {
		return state
	}
	selected, err := m.selection.LoadOptional()
	if err != nil {
		state.report("DPU configuration: %v", err)
	}
	mapped, err := m.mapping.LoadOptional()
	if err != nil {
		state.report("NIC mapping: %v", err)
	}
	if selected == nil {
		m.history = history{}
	} else {
		m.sample(inv.Chips, selected, now, &state)
	}
	m.roce(inv.Chips, mapped, &state)
	return state
}

func (m *Monitor) sample(chips []ascend.Chip, selected *selection, now time.Time, state *State) {
	present, err := m.discover(chips, selected)
	if err != nil {
		state.report("look for DPUs: %v", err)
	}
	m.remember(present, selected)
	if len(m.nics) == 0 {
		state.report("DPUs are configured in %s, but none was found%s", m.selection.Path, namespaceHint)
		m.history = history{places: m.places}
		return
	}
	var assigned assignment
	if selected.bus == busUB {
		assigned = assignUB(chips, m.nics)
	} else {
		assigned = assignPCIe(chips, m.places, m.nics)
	}
	state.Problems = append(state.Problems, assigned.problems...)

	links := map[string]link{}
	for _, n := range m.nics {
		links[n.name] = m.links[n.name].observe(n.state, now)
		switch n.state {
		case stateAbsent:
			state.report("DPU interface %q has disappeared", n.name)
		case "":
			state.report("the state of DPU interface %q cannot be read", n.name)
		}
	}
	state.Chips = map[ascend.PhysicalID]Chip{}
	for id, names := range assigned.chips {
		if last := names[len(names)-1]; isVacancy(last) {
			links[last] = m.links[last].observe(stateAbsent, now)
		}
		state.Chips[id] = judge(names, links, m.chips[id])
	}
	m.links, m.chips = links, state.Chips
	if len(assigned.chips) > 0 {
		state.Info = m.snapshot(selected.bus, assigned)
	}
}

// discover lists the selected interfaces, and notes where the chips are. A chip
// leaves sysfs while it is reset, so its last place stands.
func (m *Monitor) discover(chips []ascend.Chip, selected *selection) ([]nic, error) {
	sys, err := openSysfs(m.root)
	if err != nil {
		return nil, err
	}
	defer sys.root.Close()
	if m.places == nil {
		m.places = map[ascend.PhysicalID]string{}
	}
	for _, chip := range chips {
		if place := sys.chipPlace(chip.PCI); place != "" {
			m.places[chip.Physical] = place
		}
	}
	return sys.nics(selected)
}

// remember keeps a vanished interface until another takes its place. Otherwise
// its chips would move to, and be judged by, an interface that they do not use.
func (m *Monitor) remember(present []nic, selected *selection) {
	named := func(nics []nic, name string) bool {
		return slices.ContainsFunc(nics, func(n nic) bool { return n.name == name })
	}
	nics := slices.Clone(present)
	for _, old := range m.nics {
		replaces := func(n nic) bool {
			return !named(m.nics, n.name) && (n.place == old.place || selected.bus == busUB && n.slot == old.slot)
		}
		if selected.selects(old) && !named(present, old.name) && !slices.ContainsFunc(present, replaces) {
			old.state = stateAbsent
			nics = append(nics, old)
		}
	}
	slices.SortFunc(nics, func(a, b nic) int { return cmp.Compare(a.name, b.name) })
	m.nics = nics
}

func (m *Monitor) snapshot(bus bus, assigned assignment) *mindcluster.DPUs {
	info := &mindcluster.DPUs{Bus: string(bus), ByPosition: assigned.published}
	used := slices.Concat(slices.Collect(maps.Values(assigned.published))...)
	for _, n := range m.nics {
		if slices.Contains(used, n.name) {
			info.Interfaces = append(info.Interfaces, mindcluster.DPU{
				Name: n.name, DeviceID: string(n.device), VendorID: string(n.vendor),
				// MindCluster publishes no more than ten bytes of a state.
				Operstate: fmt.Sprintf("%.10s", m.links[n.name].state),
			})
		}
	}
	return info
}
