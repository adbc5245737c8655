// Package linkscore chooses devices by the quality of the links between them,
// with the best-effort policy of NVIDIA's go-gpuallocator. It works for any
// vendor's devices and never loads NVML.
//
// Unlike its parent it needs cgo. go-gpuallocator refers to NVML's functions,
// and a binary in which they are undefined cannot start under LD_BIND_NOW=1 or
// when linked with "-z now". So this package defines them, hidden from other
// libraries, and passes each call on to the real NVML if the process has loaded
// it, as go-nvml's Init does. Functions that a newer go-nvml adds stay undefined.
package linkscore

import (
	"cmp"
	"slices"

	"github.com/NVIDIA/go-gpuallocator/gpuallocator"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/topology"
)

// Link is the quality of the path between two devices. Higher is better.
type Link uint

// The links, worst first. Paths over PCIe score 10 to 60, and Fabric scores 100.
// Each step above Fabric adds 100, up to Fabric+17; higher values count as that.
const (
	// None is for devices with no path between them, or no known one.
	None Link = iota
	// AcrossNUMA crosses from one NUMA node to another.
	AcrossNUMA
	// SameNUMA crosses host bridges within a NUMA node.
	SameNUMA
	// HostBridge passes through one PCIe host bridge.
	HostBridge
	// Switches passes through several PCIe switches.
	Switches
	// Switch passes through one PCIe switch.
	Switch
	// Board stays on one board.
	Board
	// Fabric is the vendor's own interconnect.
	Fabric

	bestLink = Fabric + 17
)

// maxCandidates bounds the library's search, which tries every partition and
// cannot be cancelled: 12 devices take ten times as long, and 16 take seconds.
const maxCandidates = 10

// New returns a policy that prefers well-linked devices, and sets that leave
// well-linked devices for later requests. devices are listed lowest first, each
// once; others are never chosen. New calls link for every ordered pair before it
// returns. Where the two directions differ, the worse counts.
//
// The search is exhaustive up to 10 free devices. With more it is limited to
// those around the best set that a greedy search finds, and for more than 10
// devices that set is the answer.
//
// The policy has no answer if all free devices are linked alike. It keeps the
// promises that [topology.Policy] makes for the policies of its own package.
func New(devices []framework.DeviceID, link func(a, b framework.DeviceID) Link) topology.Policy {
	m := matrix{ids: slices.Clone(devices), links: make([][]Link, len(devices))}
	for a := range devices {
		m.links[a] = make([]Link, len(devices))
		for b := range a {
			worse := min(link(devices[a], devices[b]), link(devices[b], devices[a]), bestLink)
			m.links[a][b], m.links[b][a] = worse, worse
		}
	}
	return topology.First(m.choose)
}

// matrix holds symmetric links. Its methods name devices by their index in ids.
type matrix struct {
	ids   []framework.DeviceID
	links [][]Link
}

func (m matrix) choose(r framework.PreferenceRequest) []framework.DeviceID {
	free, must := m.indexes(r.Available), m.indexes(r.MustInclude)
	if r.Size < max(1, len(must)) || r.Size > len(free) || m.alike(free) {
		return nil
	}
	set := m.greedy(free, must, r.Size)
	if count := min(len(free), maxCandidates); r.Size < count {
		// The library pads the candidates with nil to a multiple of the size, and
		// may answer with the padded set.
		if found := m.bestEffort(m.grow(free, set, count), must, r.Size); len(found) == r.Size && holds(found, must) {
			set = found
		}
	}
	slices.Sort(set)
	answer := make([]framework.DeviceID, len(set))
	for i, d := range set {
		answer[i] = m.ids[d]
	}
	return answer
}

func (m matrix) indexes(ids []framework.DeviceID) []int {
	var found []int
	for d, id := range m.ids {
		if slices.Contains(ids, id) {
			found = append(found, d)
		}
	}
	return found
}

func (m matrix) alike(set []int) bool {
	for i, a := range set {
		for _, b := range set[:i] {
			if m.links[a][b] != m.links[set[0]][set[1]] {
				return false
			}
		}
	}
	return true
}

// greedy grows a set from must or, without any, from each free device in turn,
// and returns the best.
func (m matrix) greedy(free, must []int, size int) []int {
	if len(must) > 0 {
		return m.grow(free, must, size)
	}
	var best []int
	bestScore := -1
	for _, seed := range free {
		set, score := m.grow(free, []int{seed}, size), 0
		for i, d := range set {
			score += m.pull(d, set[:i])
		}
		if score > bestScore {
			best, bestScore = set, score
		}
	}
	return best
}

// grow extends a copy of set to size, each time by the best-linked free device.
// Of equals it takes the one with the best links to those that remain.
func (m matrix) grow(free, set []int, size int) []int {
	set = slices.Clone(set)
	rest := slices.DeleteFunc(slices.Clone(free), func(d int) bool { return slices.Contains(set, d) })
	for len(set) < size {
		best := slices.MaxFunc(rest, func(a, b int) int {
			return cmp.Or(m.pull(a, set)-m.pull(b, set), m.pull(a, rest)-m.pull(b, rest))
		})
		set = append(set, best)
		rest = slices.DeleteFunc(rest, func(d int) bool { return d == best })
	}
	return set
}

// pull sums the scores of d's links into set, on the library's scale.
func (m matrix) pull(d int, set []int) (score int) {
	for _, other := range set {
		if link := m.links[d][other]; link < Fabric {
			score += 10 * int(link)
		} else {
			score += 100 * int(link-Board)
		}
	}
	return score
}

// bestEffort returns the library's choice, less any nil devices in it.
func (m matrix) bestEffort(candidates, must []int, size int) []int {
	var available, required []*gpuallocator.Device
	for _, a := range slices.Sorted(slices.Values(candidates)) {
		device := &gpuallocator.Device{Index: a, Links: map[int][]gpuallocator.P2PLink{}}
		for _, b := range candidates {
			var link gpuallocator.P2PLink
			assign(&link.Type, m.links[a][b])
			device.Links[b] = []gpuallocator.P2PLink{link}
		}
		available = append(available, device)
		if slices.Contains(must, a) {
			required = append(required, device)
		}
	}
	var set []int
	for _, device := range gpuallocator.NewBestEffortPolicy().Allocate(available, required, size) {
		if device != nil {
			set = append(set, device.Index)
		}
	}
	return set
}

// assign converts to the library's link type, which is internal and cannot be named.
func assign[T ~uint](to *T, link Link) { *to = T(link) }

func holds(set, all []int) bool {
	return !slices.ContainsFunc(all, func(d int) bool { return !slices.Contains(set, d) })
}
