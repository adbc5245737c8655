package ascend

import "net/netip"

// Driver is the Ascend management interface, DCMI. Its methods block, cannot be
// cancelled and must never overlap, so reach them through an [Owner]. A failure
// that the driver reports wraps a [Status].
type Driver interface {
	Enumerator
	Monitor
	Splitter
	Resetter

	// Close ends the delivery of events. It makes no driver call, so it may be
	// used while another method hangs.
	Close() error
}

// Enumerator finds chips and describes them.
type Enumerator interface {
	// Init takes the snapshot of the hardware that List returns. It comes
	// before any other call, and again to see a chip that came up late.
	Init() error
	// Version is the version of the management interface.
	Version() (string, error)
	List() (Listing, error)
	PhysicalID(Address) (PhysicalID, error)
	ChipInfo(Address) (ChipInfo, error)
	// Product is a name such as "Atlas 300I Duo". The 910 families have none.
	Product(Address) (Product, error)
	Board(Address) (BoardID, error)
	MainBoard(Address) (MainBoardID, error)
	DieID(Address) (DieID, error)
	// HBMSize is the chip's on-package memory in MiB.
	HBMSize(Address) (uint64, error)
	// IP is the RoCE address: IPv4 if there is one, else a routable IPv6.
	IP(Address) (netip.Addr, error)
	SuperPod(Address) (SuperPod, error)
	PCIAddress(Address) (PCIAddress, error)
	// CPUAffinity lists the CPUs near the chip, as in "0-23,48-71".
	CPUAffinity(Address) (string, error)
	Link(a, b Address) (LinkType, error)
	// EIDs are an A5 chip's endpoints, by URMA device.
	EIDs(Address) ([][]EID, error)
}

// Monitor reports faults.
type Monitor interface {
	// Health is the chip's worst present severity. For a chip that has dropped
	// off the bus the error is [StatusNotReady].
	Health(Address) (Severity, error)
	// FaultCodes are the chip's active faults.
	FaultCodes(Address) ([]FaultCode, error)
	// Subscribe has deliver called with the events of all chips, in order, from
	// one goroutine, until Close. It succeeds once per process, and after that
	// the error is [StatusInUse]. Earlier faults are not replayed, and delivery
	// can end without notice, so keep polling.
	Subscribe(deliver func(Event)) error
	// SwitchFaults are all the active faults of an A3's switch chips. Without
	// the switch library the error is [StatusUnsupported].
	SwitchFaults() ([]SwitchEvent, error)
	// SubscribeSwitch is Subscribe for the switch chips.
	SubscribeSwitch(deliver func(SwitchEvent)) error
}

// Splitter divides and shares chips.
type Splitter interface {
	// Partition fails unless every vNPU of the chip could be read.
	Partition(Address) (Partition, error)
	CreateVNPU(Address, Template) (VNPU, error)
	// DestroyVNPU refuses the ID that the driver takes for "all".
	DestroyVNPU(Address, VNPUID) error
	// ShareMode reports whether several containers may open the chip.
	ShareMode(Address) (bool, error)
	// SetSingleDie says whether the dies of an A3 card may go into different
	// containers. It holds for the whole host.
	SetSingleDie(bool) error
}

// Resetter restarts chips.
type Resetter interface {
	// Processes are the host processes that have the chip open.
	Processes(Address) ([]Process, error)
	// Partner is the A3 card that resets together with the chip's own, if any.
	Partner(Address) (card CardID, ok bool, err error)
	// Reset refuses the address that the driver takes for "all".
	Reset(Address, ResetChannel) error
	OutOfBandReady(Address) (bool, error)
	PreReset(Address) error
	Rescan(Address) error
	// Booted reports whether the chip's management service has started.
	Booted(Address) (bool, error)
}

// Listing is the driver's snapshot of the hardware.
type Listing struct {
	// Chips are in the driver's order.
	Chips []Address
	// Missing has an error for each card or chip that the driver expects but
	// cannot address yet.
	Missing []error
}

// ChipInfo is what a chip says it is.
type ChipInfo struct {
	// Name is a model such as "910B3".
	Name string
	// Cores is the number of AI cores, or 0 if the driver does not tell.
	Cores int
}

// SuperPod places a chip in a super pod. The driver uses 0xFFFFFFFF for "none".
type SuperPod struct {
	DeviceID    uint32
	Size        uint32
	ID          uint32
	ServerIndex uint32
	RackID      uint32
	Type        uint32
}

// LinkType is how two chips reach each other.
type LinkType int32

// The link types, numbered as the driver numbers them.
const (
	LinkSelf LinkType = iota
	LinkAcrossNUMA
	LinkHostBridge
	LinkHCCS
	LinkPCIeSwitches
	LinkPCIeSwitch
	LinkSIO
	LinkSwitchedHCCS
	LinkUB
	LinkUnknown
)

// Partition is how a chip is split.
type Partition struct {
	// Cores is the chip's total of AI cores.
	Cores int
	VNPUs []VNPU
}

// VNPU is a virtual NPU: a part of a chip with a device node of its own.
type VNPU struct {
	ID       VNPUID
	Group    VGroupID
	Template Template
	Cores    int
}

// Process is a user of a chip.
type Process struct {
	// PID is valid in the host's PID namespace.
	PID int32
	// Memory is in bytes.
	Memory uint64
}

// ResetChannel is the way by which a reset reaches a chip.
type ResetChannel uint32

// The reset channels, numbered as the driver numbers them.
const (
	OutOfBand ResetChannel = iota
	InBand
)
