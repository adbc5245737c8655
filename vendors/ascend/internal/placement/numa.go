package placement

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
)

// NUMANodes are the nodes, in ascending order, that hold any CPU of a chip's
// affinity list, such as "0-23,48-71". If that gives none, it is the node of the
// chip's PCI device. Either may be empty. sysfs is where /sys is mounted.
//
// The result is nil if neither tells: no hint is better than a wrong one.
func NUMANodes(sysfs, affinity string, pci ascend.PCIAddress) []framework.NUMANode {
	if nodes, err := nodesOfCPUs(sysfs, affinity); err == nil && len(nodes) > 0 {
		return nodes
	}
	text, err := os.ReadFile(filepath.Join(sysfs, "bus/pci/devices", string(pci), "numa_node"))
	if err != nil {
		return nil
	}
	// The kernel writes -1 when the firmware does not tell.
	if node, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil && node >= 0 {
		return []framework.NUMANode{framework.NUMANode(node)}
	}
	return nil
}

func nodesOfCPUs(sysfs, affinity string) ([]framework.NUMANode, error) {
	near, err := parseCPUs(affinity)
	if err != nil {
		return nil, err
	}
	dir := filepath.Join(sysfs, "devices/system/node")
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	var nodes []framework.NUMANode
	for _, entry := range entries {
		var node framework.NUMANode
		if _, err := fmt.Sscanf(entry.Name(), "node%d", &node); err != nil {
			continue
		}
		text, err := os.ReadFile(filepath.Join(dir, entry.Name(), "cpulist"))
		if err != nil {
			return nil, err
		}
		cpus, err := parseCPUs(string(text))
		if err != nil {
			return nil, err
		}
		if slices.ContainsFunc(cpus, func(c cpuRange) bool { return slices.ContainsFunc(near, c.overlaps) }) {
			nodes = append(nodes, node)
		}
	}
	slices.Sort(nodes)
	return nodes, nil
}

type cpuRange struct{ first, last int }

func (a cpuRange) overlaps(b cpuRange) bool { return a.first <= b.last && b.first <= a.last }

func parseCPUs(list string) ([]cpuRange, error) {
	var ranges []cpuRange
	for _, part := range strings.Fields(strings.ReplaceAll(list, ",", " ")) {
		from, to, isRange := strings.Cut(part, "-")
		if !isRange {
			to = from
		}
		first, err1 := strconv.Atoi(from)
		last, err2 := strconv.Atoi(to)
		if err1 != nil || err2 != nil || last < first {
			return nil, fmt.Errorf("%q is not a range of CPUs", part)
		}
		ranges = append(ranges, cpuRange{first, last})
	}
	return ranges, nil
}
