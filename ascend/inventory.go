package ascend

import (
	"net/netip"
	"slices"
)

// Inventory is the hardware of one node. It is never modified once it is made.
type Inventory struct {
	Family Family
	// DriverVersion is empty if the driver does not tell.
	DriverVersion string
	// Chips are in the driver's order.
	Chips []Chip
	// Problems say what could not be read, and is being tried again.
	Problems []string
}

// Chip is one NPU; on an A3, one die. What the driver does not tell is zero.
type Chip struct {
	Address
	Physical PhysicalID
	// Name is a model such as "910B3".
	Name      string
	Cores     int
	Product   Product
	Board     BoardID
	MainBoard MainBoardID
	// HBM is in MiB.
	HBM      uint64
	Die      DieID
	IP       netip.Addr
	PCI      PCIAddress
	SuperPod *SuperPod
	// VNPUs are the parts that the chip is split into.
	VNPUs []VNPU
	// SplitUnknown is set until VNPUs has been read. Such a chip may be split.
	SplitUnknown bool
	// SplitStale is set if the latest try to read VNPUs has failed.
	SplitStale bool
	// Unlisted is set when the driver has stopped listing the chip. Its Address
	// may now be another chip's.
	Unlisted bool
}

// Chip finds a chip by its physical ID.
func (inv Inventory) Chip(id PhysicalID) (Chip, bool) {
	return inv.find(func(c Chip) bool { return c.Physical == id })
}

// ChipByLogic finds a listed chip by its logic ID.
func (inv Inventory) ChipByLogic(id LogicID) (Chip, bool) {
	return inv.find(func(c Chip) bool { return c.Logic == id && !c.Unlisted })
}

func (inv Inventory) find(match func(Chip) bool) (Chip, bool) {
	if i := slices.IndexFunc(inv.Chips, match); i >= 0 {
		return inv.Chips[i], true
	}
	return Chip{}, false
}

// Products are the distinct known products of the node, sorted.
func (inv Inventory) Products() []Product {
	var products []Product
	for _, chip := range inv.Chips {
		if chip.Product != "" {
			products = append(products, chip.Product)
		}
	}
	slices.Sort(products)
	return slices.Compact(products)
}

// Only reports whether product is the node's one known product.
func (inv Inventory) Only(product Product) bool {
	return slices.Equal(inv.Products(), []Product{product})
}

// SuperPod is the node's place in a super pod, from the first chip that told
// it, or nil.
func (inv Inventory) SuperPod() *SuperPod {
	chip, _ := inv.find(func(c Chip) bool { return c.SuperPod != nil })
	return chip.SuperPod
}
