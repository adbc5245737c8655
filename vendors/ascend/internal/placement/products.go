package placement

import (
	"slices"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework/topology"
)

// rules are the product's own preferences. A product without a row has none.
//
// A row applies if any one chip shows the product, so that chips that are lost,
// or that the driver says little about, do not change the rules for the rest.
func (n node) rules() topology.Policy {
	for _, row := range []struct {
		family ascend.Family
		shows  func(ascend.Chip) bool
		rules  func(node) topology.Policy
	}{
		{ascend.Family910, anyChip, rings},
		{ascend.Family910B, onSecondBoard, twoBoards},
		{ascend.FamilyA3, anyChip, diePairs},
		{ascend.FamilyA5, onMeshCard, meshes},
		{ascend.Family310, anyChip, quadCards},
		{ascend.Family310P, onDuoCard, duoCards},
	} {
		if row.family == n.family && n.has(row.shows) {
			return row.rules(n)
		}
	}
	return topology.First()
}

func anyChip(ascend.Chip) bool { return true }

func onSecondBoard(c ascend.Chip) bool {
	withoutHCCS := []ascend.BoardID{0x28, 0x29, 0x33, 0x3c, 0x69}
	return c.Physical >= 8 && !slices.Contains(withoutHCCS, c.Board)
}

func onMeshCard(c ascend.Chip) bool {
	return c.MainBoard == 0x6c && slices.Contains([]ascend.BoardID{0x1a, 0x1b, 0x1c}, c.Board)
}

func onDuoCard(c ascend.Chip) bool { return c.Product == ascend.Product300IDuo || c.Slot > 0 }

// rings is for the first-generation 910, with HCCS rings of four. The fit leaves
// pairs, which are of more use than a single chip and a three.
func rings(n node) topology.Policy {
	rings := n.blocks(4)
	return topology.First(
		topology.OneGroup(rings, topology.Fit{1: {1, 3, 2, 4}, 2: {2, 4, 3}}),
		topology.When(func(size int) bool { return size > 4 }, topology.WholeGroups(rings)),
	)
}

// twoBoards is for the 16-chip A2, where chip i of one board faces chip i+8 of
// the other.
func twoBoards(n node) topology.Policy {
	boards := n.blocks(8)
	pairs := groupBy(n, func(c ascend.Chip) ascend.PhysicalID { return c.Physical % 8 })
	return topology.First(
		topology.OneGroup(boards, nil),
		topology.When(func(size int) bool { return size > 8 },
			topology.First(topology.WholeGroups(pairs), topology.Spread(boards))),
	)
}

// diePairs is for the A3, with two dies to a card.
func diePairs(n node) topology.Policy { return topology.WholeGroups(n.cards(2)) }

// meshes is for the Atlas 350 with meshes of four.
func meshes(n node) topology.Policy {
	return topology.When(func(size int) bool { return size < 4 || size%4 == 0 }, topology.WholeGroups(n.blocks(4)))
}

// quadCards is for the Atlas 300I, with four chips to a card.
func quadCards(n node) topology.Policy {
	cards := n.cards(4)
	return topology.First(topology.OneGroup(cards, topology.Fit{1: {1, 3, 2, 4}}), topology.Drain(cards))
}

// duoCards is for the Atlas 300I Duo.
func duoCards(n node) topology.Policy {
	cards := n.cards(2)
	return topology.First(topology.WholeGroups(cards), topology.Drain(cards))
}
