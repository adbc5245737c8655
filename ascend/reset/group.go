// Package reset restarts faulty chips: which chips go down together, how often
// that may be tried, and the driver calls that do it. Making sure that no pod
// holds the chips is the caller's job.
package reset

import (
	"context"
	"slices"

	"github.com/berth/berth/ascend"
)

// Group is the chips that one reset takes down.
type Group struct {
	// Target is the chip on which the call is made.
	Target ascend.Chip
	// Members include Target, and are in the driver's order.
	Members []ascend.Chip
	// Partner is the other card of an A3's group, or -1.
	Partner ascend.CardID
}

// IDs are the members' physical IDs.
func (g Group) IDs() []ascend.PhysicalID {
	ids := make([]ascend.PhysicalID, len(g.Members))
	for i, chip := range g.Members {
		ids[i] = chip.Physical
	}
	return ids
}

// GroupOf returns the group of one of inv's chips. It calls the driver on an A3
// only. Where it cannot tell, the group is the whole node.
func GroupOf(ctx context.Context, owner *ascend.Owner, inv ascend.Inventory, chip ascend.Chip) Group {
	g := Group{Target: chip, Partner: -1}
	member := func(c ascend.Chip) bool { return c.Physical == chip.Physical }
	// Those of the 300I A2 and the 800I A2 have no HCCS to a neighbour.
	standalone := slices.Contains([]ascend.BoardID{0x28, 0x29, 0x33, 0x3c}, chip.Board)
	switch {
	case inv.Family == ascend.Family910:
		member = func(c ascend.Chip) bool { return c.Logic/4 == chip.Logic/4 }
	case inv.Family == ascend.Family910B && !standalone:
		member = func(ascend.Chip) bool { return true }
	case inv.Family == ascend.FamilyA3:
		partner, err := ascend.Call(ctx, owner, "read the partner card", func(d ascend.Driver) (ascend.CardID, error) {
			card, ok, err := d.Partner(chip.Address)
			if !ok {
				card = -1
			}
			return card, err
		})
		if err == nil {
			g.Partner = partner
		}
		member = func(c ascend.Chip) bool { return err != nil || c.Card == chip.Card || c.Card == partner }
	case inv.Family == ascend.Family310P:
		// Only the 300I Duo has two chips on a card, and it takes the call on the first.
		member = func(c ascend.Chip) bool { return c.Card == chip.Card }
		if i := slices.IndexFunc(inv.Chips, func(c ascend.Chip) bool { return member(c) && c.Slot == 0 }); i >= 0 {
			g.Target = inv.Chips[i]
		}
	}
	for _, c := range inv.Chips {
		if member(c) {
			g.Members = append(g.Members, c)
		}
	}
	return g
}
