// Package ascend describes Huawei Ascend NPUs: their IDs, families and names,
// and the interface to their driver. It knows nothing of the kubelet.
package ascend

// CardID names a card to the first-generation driver interface. Card IDs need
// not start at 0 or be consecutive.
type CardID int32

// CardSlot is a chip's index on its card. The driver calls it the device ID.
type CardSlot int32

// LogicID is the driver's software ID of a chip. Fault events carry it.
type LogicID int32

// PhysicalID is a chip's hardware ID. Kubernetes device names carry it. No
// arithmetic leads from one kind of ID to another.
type PhysicalID int32

// VNPUID names a virtual NPU. The driver issues them from 100 up.
type VNPUID uint32

// VGroupID names the group of a chip's resources that a vNPU is cut from.
type VGroupID uint32

// BoardID identifies the type of a chip's board.
type BoardID uint32

// MainBoardID identifies the type of the board that carries the chips' boards.
type MainBoardID uint32

// DieID is a chip's unique serial: five groups of eight upper-case hex digits,
// joined by dashes.
type DieID string

// PCIAddress is spelled as in sysfs, in lower case: "0000:c1:00.0".
type PCIAddress string

// EID is an endpoint ID of an A5 chip, in the driver's byte order.
type EID [16]byte

// Address tells the driver which chip is meant. The first-generation interface
// goes by Card and Slot. The second goes by Logic, and lists each chip as slot
// 0 of a card with the chip's logic ID.
type Address struct {
	Card  CardID
	Slot  CardSlot
	Logic LogicID
}
