package sim

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/berth/berth/ascend"
)

// offered returns value if the call is supported.
func offered[T any](value T, supported bool) (T, error) {
	if !supported {
		var zero T
		return zero, ascend.StatusUnsupported
	}
	return value, nil
}

// property answers with a field of the profile, unless that is zero.
func property[T comparable](d *Driver, call Call, a ascend.Address, field func(*chip) T) (T, error) {
	return ask(d, call, a, func(c *chip) (T, error) {
		var zero T
		return offered(field(c), field(c) != zero)
	})
}

// Init implements [ascend.Enumerator].
func (d *Driver) Init() error {
	return d.do(CallInit, nil, func() error {
		d.listed = map[*chip]bool{}
		for _, c := range d.chips {
			d.listed[c] = !c.hidden
		}
		return nil
	})
}

// Version implements [ascend.Enumerator].
func (d *Driver) Version() (version string, err error) {
	err = d.do(CallVersion, nil, func() (err error) {
		version, err = offered(d.version, d.version != "")
		return err
	})
	return version, err
}

// List implements [ascend.Enumerator].
func (d *Driver) List() (listing ascend.Listing, err error) {
	err = d.do(CallList, nil, func() error {
		if d.listed == nil {
			return ascend.StatusNotReady
		}
		for _, c := range d.chips {
			if d.listed[c] {
				listing.Chips = append(listing.Chips, c.Address)
			} else {
				listing.Missing = append(listing.Missing, fmt.Errorf("card %d, chip %d: %w", c.Card, c.Slot, ascend.StatusNotReady))
			}
		}
		return nil
	})
	return listing, err
}

// PhysicalID implements [ascend.Enumerator].
func (d *Driver) PhysicalID(a ascend.Address) (id ascend.PhysicalID, err error) {
	err = d.onChip(CallPhysicalID, a, func(c *chip) error { id = c.Physical; return nil })
	return id, err
}

// ChipInfo implements [ascend.Enumerator].
func (d *Driver) ChipInfo(a ascend.Address) (ascend.ChipInfo, error) {
	return property(d, CallChipInfo, a, func(c *chip) ascend.ChipInfo { return ascend.ChipInfo{Name: c.Name, Cores: c.Cores} })
}

// Product implements [ascend.Enumerator].
func (d *Driver) Product(a ascend.Address) (ascend.Product, error) {
	return property(d, CallProduct, a, func(c *chip) ascend.Product { return c.Product })
}

// Board implements [ascend.Enumerator].
func (d *Driver) Board(a ascend.Address) (ascend.BoardID, error) {
	return ask(d, CallBoard, a, func(c *chip) (ascend.BoardID, error) { return c.Board, nil })
}

// MainBoard implements [ascend.Enumerator].
func (d *Driver) MainBoard(a ascend.Address) (ascend.MainBoardID, error) {
	return property(d, CallMainBoard, a, func(c *chip) ascend.MainBoardID { return c.MainBoard })
}

// DieID implements [ascend.Enumerator].
func (d *Driver) DieID(a ascend.Address) (ascend.DieID, error) {
	return property(d, CallDieID, a, func(c *chip) ascend.DieID { return c.Die })
}

// HBMSize implements [ascend.Enumerator].
func (d *Driver) HBMSize(a ascend.Address) (uint64, error) {
	return property(d, CallHBMSize, a, func(c *chip) uint64 { return c.HBM })
}

// IP implements [ascend.Enumerator].
func (d *Driver) IP(a ascend.Address) (netip.Addr, error) {
	return ask(d, CallIP, a, func(c *chip) (netip.Addr, error) {
		usable := c.IP.Is4() || c.IP.IsGlobalUnicast()
		if !usable && d.family.Traits().RoCE {
			return netip.Addr{}, ascend.StatusNotConfigured
		}
		return offered(c.IP, usable)
	})
}

// SuperPod implements [ascend.Enumerator].
func (d *Driver) SuperPod(a ascend.Address) (ascend.SuperPod, error) {
	pod, err := property(d, CallSuperPod, a, func(c *chip) *ascend.SuperPod { return c.SuperPod })
	if err != nil {
		return ascend.SuperPod{}, err
	}
	return *pod, nil
}

// PCIAddress implements [ascend.Enumerator].
func (d *Driver) PCIAddress(a ascend.Address) (ascend.PCIAddress, error) {
	return property(d, CallPCIAddress, a, func(c *chip) ascend.PCIAddress { return c.PCI })
}

// CPUAffinity implements [ascend.Enumerator].
func (d *Driver) CPUAffinity(a ascend.Address) (string, error) {
	return property(d, CallCPUAffinity, a, func(c *chip) string { return c.CPUs })
}

// Link implements [ascend.Enumerator].
func (d *Driver) Link(a, b ascend.Address) (ascend.LinkType, error) {
	return ask(d, CallLink, a, func(c *chip) (ascend.LinkType, error) {
		switch peer := d.find(CallLink, b); {
		case !d.listed[peer]:
			return 0, ascend.StatusInvalidDevice
		case peer.index >= len(c.Links):
			return 0, ascend.StatusUnsupported
		default:
			return c.Links[peer.index], nil
		}
	})
}

// EIDs implements [ascend.Enumerator].
func (d *Driver) EIDs(a ascend.Address) ([][]ascend.EID, error) {
	return ask(d, CallEIDs, a, func(c *chip) ([][]ascend.EID, error) {
		var devices [][]ascend.EID
		for _, eids := range c.EIDs {
			devices = append(devices, slices.Clone(eids))
		}
		return offered(devices, d.family == ascend.FamilyA5)
	})
}

// Health implements [ascend.Monitor].
func (d *Driver) Health(a ascend.Address) (ascend.Severity, error) {
	return ask(d, CallHealth, a, func(c *chip) (worst ascend.Severity, _ error) {
		for _, fault := range c.faults {
			worst = max(worst, fault.Severity)
		}
		return worst, nil
	})
}

// FaultCodes implements [ascend.Monitor].
func (d *Driver) FaultCodes(a ascend.Address) ([]ascend.FaultCode, error) {
	return ask(d, CallFaultCodes, a, func(c *chip) (codes []ascend.FaultCode, _ error) {
		for _, fault := range c.faults {
			codes = append(codes, fault.Code)
		}
		return codes, nil
	})
}

// Subscribe implements [ascend.Monitor].
func (d *Driver) Subscribe(deliver func(ascend.Event)) error {
	return subscribe(d, CallSubscribe, d.family != ascend.Family310, &d.events, deliver)
}

// SubscribeSwitch implements [ascend.Monitor].
func (d *Driver) SubscribeSwitch(deliver func(ascend.SwitchEvent)) error {
	return subscribe(d, CallSubscribeSwitch, d.family.Traits().Switches, &d.switches, deliver)
}

func subscribe[T any](d *Driver, call Call, supported bool, slot **feed[T], deliver func(T)) error {
	return d.do(call, nil, func() error {
		switch {
		case !supported:
			return ascend.StatusUnsupported
		case *slot != nil:
			return ascend.StatusInUse
		}
		*slot, d.subscribers[d] = newFeed(deliver), true
		return nil
	})
}

// SwitchFaults implements [ascend.Monitor].
func (d *Driver) SwitchFaults() (faults []ascend.SwitchEvent, err error) {
	err = d.do(CallSwitchFaults, nil, func() (err error) {
		faults, err = offered(copyOf(d.switchFaults), d.family.Traits().Switches)
		return err
	})
	return faults, err
}

// copyOf is [slices.Clone], except that every empty list becomes nil.
func copyOf[T any](list []T) []T { return append([]T(nil), list...) }

// Partition implements [ascend.Splitter].
func (d *Driver) Partition(a ascend.Address) (ascend.Partition, error) {
	return ask(d, CallPartition, a, func(c *chip) (ascend.Partition, error) {
		return offered(ascend.Partition{Cores: c.Cores, VNPUs: copyOf(c.VNPUs)}, len(d.family.Traits().Templates) > 0)
	})
}

// CreateVNPU implements [ascend.Splitter]. A chip without enough free cores
// answers [ascend.StatusInUse].
func (d *Driver) CreateVNPU(a ascend.Address, template ascend.Template) (ascend.VNPU, error) {
	return ask(d, CallCreateVNPU, a, func(c *chip) (ascend.VNPU, error) {
		free := c.Cores
		for _, vnpu := range c.VNPUs {
			free -= vnpu.Cores
		}
		switch templates := d.family.Traits().Templates; {
		case len(templates) == 0:
			return ascend.VNPU{}, ascend.StatusUnsupported
		case !slices.Contains(templates, template):
			return ascend.VNPU{}, ascend.StatusBadParameter
		case template.Cores() > free || len(c.VNPUs) >= vnpusPerChip:
			return ascend.VNPU{}, ascend.StatusInUse
		}
		return c.split(template), nil
	})
}

const vnpusPerChip = 16

// split adds a vNPU with the lowest free ID of the chip's range.
func (c *chip) split(template ascend.Template) ascend.VNPU {
	vnpu := ascend.VNPU{ID: ascend.VNPUID(100 + vnpusPerChip*c.Physical), Template: template, Cores: template.Cores()}
	for slices.ContainsFunc(c.VNPUs, func(v ascend.VNPU) bool { return v.ID == vnpu.ID }) {
		vnpu.ID++
		vnpu.Group++
	}
	c.VNPUs = append(c.VNPUs, vnpu)
	return vnpu
}

// remove reports whether the chip had the vNPU.
func (c *chip) remove(id ascend.VNPUID) bool {
	before := len(c.VNPUs)
	c.VNPUs = slices.DeleteFunc(c.VNPUs, func(v ascend.VNPU) bool { return v.ID == id })
	return len(c.VNPUs) < before
}

// DestroyVNPU implements [ascend.Splitter].
func (d *Driver) DestroyVNPU(a ascend.Address, id ascend.VNPUID) error {
	_, err := ask(d, CallDestroyVNPU, a, func(c *chip) (none struct{}, _ error) {
		switch {
		case len(d.family.Traits().Templates) == 0:
			return none, ascend.StatusUnsupported
		case !c.remove(id):
			return none, ascend.StatusBadParameter
		}
		return none, nil
	})
	return err
}

// ShareMode implements [ascend.Splitter].
func (d *Driver) ShareMode(a ascend.Address) (bool, error) {
	return ask(d, CallShareMode, a, func(c *chip) (bool, error) {
		traits := d.family.Traits()
		return offered(c.shared, (traits.Replicas || traits.SoftShare) && d.family != ascend.FamilyA5)
	})
}

// SetSingleDie implements [ascend.Splitter].
func (d *Driver) SetSingleDie(single bool) error {
	return d.do(CallSetSingleDie, nil, func() error {
		if d.family != ascend.FamilyA3 {
			return ascend.StatusUnsupported
		}
		d.singleDie = single
		return nil
	})
}
