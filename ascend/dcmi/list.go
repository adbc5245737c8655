//go:build cgo

package dcmi

import (
	"fmt"
	"slices"
	"unsafe"

	"github.com/berth/berth/ascend"
)

const (
	maxListed = 64 // cards in the first interface, chips in the second
	maxSlots  = 4
	maxID     = 255
)

// List implements [ascend.Enumerator]. A card or chip that cannot be addressed
// is reported as missing, and the others are still listed.
func (d *Driver) List() (ascend.Listing, error) {
	var count int32
	var ids [maxListed]int32
	a := args{first: unsafe.Pointer(&count), second: unsafe.Pointer(&ids), after: []int32{maxListed}}
	if d.api == v2 {
		a.first, a.second = a.second, a.first
	}
	if err := d.call(function{"dcmi_get_card_list", "dcmiv2_get_device_list"}, a); err != nil {
		return ascend.Listing{}, err
	}
	if err := within("the length of its list", count, 0, maxListed); err != nil {
		return ascend.Listing{}, err
	}
	var l listing
	for i, id := range ids[:count] {
		switch {
		case id < 0:
			l.miss(fmt.Errorf("entry %d of the driver's list: %w", i, ascend.StatusNotReady))
		case d.api == v2:
			l.add(ascend.Address{Card: ascend.CardID(id), Logic: ascend.LogicID(id)})
		default:
			d.listCard(&l, ascend.CardID(id))
		}
	}
	// An unprivileged container may not ask, and then the list is all we know.
	var expected int32
	if d.call(function{v2: "dcmiv2_get_all_device_count"}, into(&expected)) == nil {
		for i := count; i < min(expected, maxListed); i++ {
			l.miss(fmt.Errorf("the driver lists %d of %d chips: %w", count, expected, ascend.StatusNotReady))
		}
	}
	return ascend.Listing(l), nil
}

func (d *Driver) listCard(l *listing, card ascend.CardID) {
	var slots ascend.CardSlot
	err := d.call(function{v1: "dcmi_get_device_num_in_card"}, args{before: []int32{int32(card)}, first: unsafe.Pointer(&slots)})
	if err == nil {
		err = within("the number of chips", slots, 1, maxSlots)
	}
	if err != nil {
		l.miss(fmt.Errorf("card %d: %w", card, err))
		return
	}
	for slot := range slots {
		chip := ascend.Address{Card: card, Slot: slot}
		var logic ascend.LogicID
		if err := d.call(function{v1: "dcmi_get_device_logic_id"}, args{first: unsafe.Pointer(&logic), after: d.target(chip)}); err != nil {
			l.miss(fmt.Errorf("card %d, chip %d: %w", card, slot, err))
			continue
		}
		chip.Logic = logic
		l.add(chip)
	}
}

type listing ascend.Listing

func (l *listing) miss(err error) { l.Missing = append(l.Missing, err) }

func (l *listing) add(chip ascend.Address) {
	err := within("a logic ID", chip.Logic, 0, maxID)
	if slices.ContainsFunc(l.Chips, func(other ascend.Address) bool { return other.Logic == chip.Logic }) {
		err = fmt.Errorf("the driver gave logic ID %d twice: %w", chip.Logic, ascend.StatusInternal)
	}
	if err != nil {
		l.miss(fmt.Errorf("card %d, chip %d: %w", chip.Card, chip.Slot, err))
		return
	}
	l.Chips = append(l.Chips, chip)
}

// PhysicalID implements [ascend.Enumerator].
func (d *Driver) PhysicalID(chip ascend.Address) (ascend.PhysicalID, error) {
	var id ascend.PhysicalID
	err := d.call(function{"dcmi_get_device_phyid_from_logicid", "dcmiv2_get_chip_phy_id_by_dev_id"},
		args{before: []int32{int32(chip.Logic)}, first: unsafe.Pointer(&id)})
	if err == nil {
		err = within("a physical ID", id, 0, maxID)
	}
	if err != nil {
		return 0, err
	}
	return id, nil
}
