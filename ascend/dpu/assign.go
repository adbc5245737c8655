package dpu

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/berth/berth/ascend"
)

// assignment ties interfaces to chips.
type assignment struct {
	chips map[ascend.PhysicalID][]string
	// published is the same, under the keys that DpuInfoCfg uses.
	published map[int][]string
	problems  []string
}

func newAssignment() assignment {
	return assignment{chips: map[ascend.PhysicalID][]string{}, published: map[int][]string{}}
}

// vacancy stands in for an interface that a half of a UB node lacks. No real
// name has a slash.
func vacancy(half int) string { return fmt.Sprint("/", half) }

func isVacancy(name string) bool { return strings.HasPrefix(name, "/") }

// assignUB gives each half of the node, four chips, the two interfaces in its slots.
func assignUB(chips []ascend.Chip, nics []nic) assignment {
	a := newAssignment()
	for half, slots := range [][]string{{"1", "9"}, {"2", "10"}} {
		var names []string
		for _, n := range nics {
			if slices.Contains(slots, n.slot) {
				names = append(names, n.name)
			}
		}
		members := slices.DeleteFunc(slices.Clone(chips), func(c ascend.Chip) bool { return int(c.Physical)%8/4 != half })
		if len(names) != 2 && len(members) > 0 {
			a.problems = append(a.problems, fmt.Sprintf("UB slots %s and %s should hold two DPU interfaces, but hold %q", slots[0], slots[1], names))
		}
		if len(names) == 0 || len(names) > 2 {
			continue
		}
		for i := range 4 {
			a.published[4*half+i] = names
		}
		if len(names) == 1 {
			names = []string{names[0], vacancy(half)}
		}
		for _, chip := range members {
			a.chips[chip.Physical] = names
		}
	}
	return a
}

// assignPCIe gives each chip the interface nearest to it in the PCI tree, and
// spreads chips evenly over interfaces that are equally near. places may hold
// more than chips, so that a chip's absence does not move its neighbours.
func assignPCIe(chips []ascend.Chip, places map[ascend.PhysicalID]string, nics []nic) assignment {
	best := map[ascend.PhysicalID]int{}
	for id, place := range places {
		for _, n := range nics {
			best[id] = max(best[id], nearness(place, n.place))
		}
	}
	// Chips with a close neighbour go first, so that the others can avoid it.
	order := slices.SortedFunc(maps.Keys(best), func(a, b ascend.PhysicalID) int {
		return cmp.Or(cmp.Compare(best[b], best[a]), cmp.Compare(a, b))
	})
	chosen, load := map[ascend.PhysicalID]string{}, map[string]int{}
	for _, id := range order {
		for _, n := range nics {
			if best[id] == 0 || nearness(places[id], n.place) < best[id] {
				continue
			}
			// As in MindCluster, an extra chip joins the last interface, not the first.
			if rival, ok := chosen[id]; !ok || load[rival] > 0 && load[n.name] <= load[rival] {
				chosen[id] = n.name
			}
		}
		load[chosen[id]]++
	}

	a := newAssignment()
	for _, chip := range chips {
		switch name, ok := chosen[chip.Physical]; {
		case ok:
			a.chips[chip.Physical], a.published[int(chip.Physical)] = []string{name}, []string{name}
		case places[chip.Physical] == "":
			a.problems = append(a.problems, fmt.Sprintf("chip %d has no DPU: its PCI address %q is not in sysfs", chip.Physical, chip.PCI))
		default:
			a.problems = append(a.problems, fmt.Sprintf("chip %d has no DPU: none is under its PCI host bridge", chip.Physical))
		}
	}
	return a
}

// nearness counts the ancestors that two devices share, from the host bridge down.
func nearness(a, b string) int {
	as, bs := strings.Split(a, "/"), strings.Split(b, "/")
	shared := 0
	for i := 0; i < min(len(as), len(bs)) && as[i] == bs[i]; i++ {
		if shared > 0 || strings.HasPrefix(as[i], "pci") {
			shared++
		}
	}
	return shared
}
