// Package placement knows which Ascend chips go well together, and which NUMA
// nodes they are near.
package placement

import (
	"cmp"
	"slices"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/topology"
	"github.com/berth/berth/framework/topology/linkscore"
)

// Links are the driver's link types between pairs of chips. One direction of a
// pair is enough. Pairs may be missing, and the map may be nil.
type Links map[[2]ascend.PhysicalID]ascend.LinkType

// New returns the policy for whole chips: the product's rules, then the scores
// of the links, then the lowest physical IDs. It answers every request that can
// be met. id gives each chip of inv its own device ID, advertised or not, and is
// not called after New returns.
func New(inv ascend.Inventory, id func(ascend.Chip) framework.DeviceID, links Links) topology.Policy {
	n := newNode(inv, id)
	var order []framework.DeviceID
	physical := map[framework.DeviceID]ascend.PhysicalID{}
	for _, chip := range n.chips {
		order = append(order, id(chip))
		physical[id(chip)] = chip.Physical
	}
	scored := linkscore.New(order, func(a, b framework.DeviceID) linkscore.Link {
		return links.quality(physical[a], physical[b])
	})
	return topology.First(n.rules(), scored, topology.Lowest(order))
}

func (l Links) quality(a, b ascend.PhysicalID) linkscore.Link {
	link, ok := l[[2]ascend.PhysicalID{a, b}]
	if !ok {
		link = l[[2]ascend.PhysicalID{b, a}]
	}
	switch link {
	case ascend.LinkAcrossNUMA:
		return linkscore.AcrossNUMA
	case ascend.LinkHostBridge:
		return linkscore.HostBridge
	case ascend.LinkPCIeSwitches:
		return linkscore.Switches
	case ascend.LinkPCIeSwitch:
		return linkscore.Switch
	case ascend.LinkSwitchedHCCS:
		return linkscore.Fabric
	case ascend.LinkHCCS, ascend.LinkUB:
		return linkscore.Fabric + 1
	case ascend.LinkSIO:
		return linkscore.Fabric + 3
	}
	return linkscore.None
}

// node is an inventory with its chips in physical order.
type node struct {
	family ascend.Family
	chips  []ascend.Chip
	id     func(ascend.Chip) framework.DeviceID
}

func newNode(inv ascend.Inventory, id func(ascend.Chip) framework.DeviceID) node {
	byPhysical := func(a, b ascend.Chip) int { return cmp.Compare(a.Physical, b.Physical) }
	return node{inv.Family, slices.SortedFunc(slices.Values(inv.Chips), byPhysical), id}
}

func (n node) has(match func(ascend.Chip) bool) bool { return slices.ContainsFunc(n.chips, match) }

func groupBy[K comparable](n node, key func(ascend.Chip) K) []topology.Group {
	var groups []topology.Group
	index := map[K]int{}
	for _, chip := range n.chips {
		i, ok := index[key(chip)]
		if !ok {
			i, index[key(chip)] = len(groups), len(groups)
			groups = append(groups, nil)
		}
		groups[i] = append(groups[i], n.id(chip))
	}
	return groups
}

// blocks groups the chips by runs of physical IDs, so a missing chip leaves a
// gap and does not shift the others.
func (n node) blocks(size ascend.PhysicalID) []topology.Group {
	return groupBy(n, func(c ascend.Chip) ascend.PhysicalID { return c.Physical / size })
}

// cards groups the chips by the driver's cards or, where it lists each chip as a
// card of its own, by blocks of size.
func (n node) cards(size ascend.PhysicalID) []topology.Group {
	if cards := groupBy(n, func(c ascend.Chip) ascend.CardID { return c.Card }); len(cards) < len(n.chips) {
		return cards
	}
	return n.blocks(size)
}
