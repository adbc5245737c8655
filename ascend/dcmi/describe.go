package dcmi

// #include "glue.h"
import "C"

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"unsafe"

	"github.com/berth/berth/ascend"
)

// invalid is what the driver leaves in a field that has no value.
const invalid = 0xFFFFFFFF

// Version implements [ascend.Enumerator].
func (d *Driver) Version() (string, error) {
	var version [256]C.char
	err := d.call(function{"dcmi_get_dcmi_version", "dcmiv2_get_dcmi_version"}, args{first: unsafe.Pointer(&version), after: []int32{33}})
	if err != nil {
		return "", err
	}
	return text(version[:]), nil
}

// ChipInfo implements [ascend.Enumerator].
func (d *Driver) ChipInfo(chip ascend.Address) (ascend.ChipInfo, error) {
	info, err := query[C.chip_info](d, chip, function{"dcmi_get_device_chip_info_v2", "dcmiv2_get_device_chip_info"})
	if err != nil {
		older, olderErr := query[C.chip_info](d, chip, function{v1: "dcmi_get_device_chip_info"})
		if !ascend.IsUnsupported(olderErr) {
			info, err = older, olderErr
		}
	}
	if err != nil {
		return ascend.ChipInfo{}, err
	}
	if info.name[0] == 0 {
		return ascend.ChipInfo{}, fmt.Errorf("the driver gave no name for the chip: %w", ascend.StatusInternal)
	}
	return ascend.ChipInfo{Name: text(info.name[:]), Cores: cores(float64(info.cores))}, nil
}

// cores is a number of AI cores, or 0 for one that no chip could have.
func cores(count float64) int {
	if count > 0 && count <= 1024 {
		return int(count)
	}
	return 0
}

// Product implements [ascend.Enumerator].
func (d *Driver) Product(chip ascend.Address) (ascend.Product, error) {
	var product [256]C.char
	if err := d.onChip(chip, function{v1: "dcmi_get_product_type"}, args{first: unsafe.Pointer(&product), after: []int32{65}}); err != nil {
		return "", err
	}
	return ascend.Product(text(product[:])), nil
}

// Board implements [ascend.Enumerator].
func (d *Driver) Board(chip ascend.Address) (ascend.BoardID, error) {
	info, err := query[C.board_info](d, chip, function{"dcmi_get_device_board_info", "dcmiv2_get_device_board_info"})
	if info.board&info.pcb&info.bom&info.slot == invalid {
		return 0, fmt.Errorf("the driver gave no board ID: %w", ascend.StatusInternal)
	}
	return ascend.BoardID(info.board), err
}

// MainBoard implements [ascend.Enumerator].
func (d *Driver) MainBoard(chip ascend.Address) (ascend.MainBoardID, error) {
	id, err := query[ascend.MainBoardID](d, chip, function{"dcmi_get_mainboard_id", "dcmiv2_get_mainboard_id"})
	if id == invalid {
		return 0, fmt.Errorf("the driver gave no main board ID: %w", ascend.StatusUnsupported)
	}
	return id, err
}

// DieID implements [ascend.Enumerator].
func (d *Driver) DieID(chip ascend.Address) (ascend.DieID, error) {
	const vdie, ddie = 1, 2 // an A5 refuses the first
	kind := int32(vdie)
	if d.api == v2 {
		kind = ddie
	}
	var id [5]uint32
	err := d.onChip(chip, function{"dcmi_get_device_die_v2", "dcmiv2_get_device_die_id"}, args{before: []int32{kind}, first: unsafe.Pointer(&id)})
	if err != nil {
		return "", err
	}
	return ascend.DieID(fmt.Sprintf("%08X-%08X-%08X-%08X-%08X", id[0], id[1], id[2], id[3], id[4])), nil
}

// HBMSize implements [ascend.Enumerator].
func (d *Driver) HBMSize(chip ascend.Address) (uint64, error) {
	info, err := query[C.hbm_info](d, chip, function{"dcmi_get_device_hbm_info", "dcmiv2_get_device_hbm_info"})
	return uint64(info.size), err
}

// IP implements [ascend.Enumerator].
func (d *Driver) IP(chip ascend.Address) (netip.Addr, error) {
	ip, err := d.ip(chip, ipv4)
	// A passing failure must not swap a chip's IPv4 address for its other one.
	if err == nil || errors.Is(err, ascend.StatusNotReady) || errors.Is(err, ascend.StatusTimeout) {
		return ip, err
	}
	if ip, err := d.ip(chip, ipv6); err == nil {
		return ip, nil
	}
	return netip.Addr{}, err
}

const ipv4, ipv6 = 0, 1

func (d *Driver) ip(chip ascend.Address, kind C.uint32_t) (netip.Addr, error) {
	const roce, port = 1, 0
	address, mask := C.ip_address{kind: kind}, C.ip_address{kind: kind}
	err := d.onChip(chip, function{"dcmi_get_device_ip", "dcmiv2_get_device_ip"},
		args{before: []int32{roce, port}, first: unsafe.Pointer(&address), second: unsafe.Pointer(&mask)})
	if err != nil {
		return netip.Addr{}, err
	}
	raw := *(*[16]byte)(unsafe.Pointer(&address.bytes))
	ip := netip.AddrFrom16(raw)
	if kind == ipv4 {
		ip = netip.AddrFrom4([4]byte(raw[:4]))
	}
	if ip.IsUnspecified() || kind == ipv6 && !ip.IsGlobalUnicast() {
		return netip.Addr{}, fmt.Errorf("the chip's address is %s: %w", ip, ascend.StatusNotConfigured)
	}
	return ip, nil
}

// SuperPod implements [ascend.Enumerator].
func (d *Driver) SuperPod(chip ascend.Address) (ascend.SuperPod, error) {
	var pod C.super_pod_info
	if err := deviceInfo(d, chip, command{12, 1}, &pod); err != nil {
		return ascend.SuperPod{}, err
	}
	return ascend.SuperPod{
		DeviceID: uint32(pod.device), Size: uint32(pod.size), ID: uint32(pod.id),
		ServerIndex: uint32(pod.server), RackID: uint32(pod.rack), Type: uint32(pod.kind),
	}, nil
}

// command selects what the general query returns.
type command struct{ main, sub int32 }

// deviceInfo makes the general query, which only an NPU may be sent.
func deviceInfo[T any](d *Driver, chip ascend.Address, c command, out *T) error {
	unit, err := query[uint32](d, chip, function{"dcmi_get_device_type", "dcmiv2_get_device_type"})
	if err != nil && !ascend.IsUnsupported(err) {
		return err
	}
	if unit != 0 {
		return fmt.Errorf("the device is of type %d, not an NPU: %w", unit, ascend.StatusInvalidDevice)
	}
	size := uint32(unsafe.Sizeof(*out))
	return d.onChip(chip, function{"dcmi_get_device_info", "dcmiv2_get_device_info"},
		args{before: []int32{c.main, c.sub}, first: unsafe.Pointer(out), second: unsafe.Pointer(&size)})
}

// PCIAddress implements [ascend.Enumerator].
func (d *Driver) PCIAddress(chip ascend.Address) (ascend.PCIAddress, error) {
	info, err := query[C.pcie_info](d, chip, function{"dcmi_get_device_pcie_info_v2", "dcmiv2_get_device_pcie_info"})
	if err != nil {
		return "", err
	}
	return ascend.PCIAddress(fmt.Sprintf("%04x:%02x:%02x.%x", uint32(info.domain), info.bus, info.device, info.function)), nil
}

// CPUAffinity implements [ascend.Enumerator].
func (d *Driver) CPUAffinity(chip ascend.Address) (string, error) {
	var list [4096]C.char // the driver is not told the size
	var length int32
	err := d.onChip(chip, function{"dcmi_get_affinity_cpu_info_by_device_id", "dcmiv2_get_affinity_cpu_info_by_dev_id"},
		args{first: unsafe.Pointer(&list), second: unsafe.Pointer(&length)})
	if err != nil {
		return "", err
	}
	return strings.TrimSpace(text(list[:])), nil
}

// Link implements [ascend.Enumerator].
func (d *Driver) Link(a, b ascend.Address) (ascend.LinkType, error) {
	var link ascend.LinkType
	err := d.onChip(a, function{"dcmi_get_topo_info_by_device_id", "dcmiv2_get_topo_info_by_device_id"},
		args{before: d.target(b), first: unsafe.Pointer(&link)})
	if err != nil {
		return 0, err
	}
	// Drivers from before UB may use its number for "unknown".
	if link < ascend.LinkSelf || link > ascend.LinkUnknown || link == ascend.LinkUB && d.api == v1 {
		return ascend.LinkUnknown, nil
	}
	return link, nil
}

// EIDs implements [ascend.Enumerator]. The first interface has none.
func (d *Driver) EIDs(chip ascend.Address) ([][]ascend.EID, error) {
	const maxDevices, maxEIDs = 32, 32 // the driver refuses more of either
	count, err := query[int32](d, chip, function{v2: "dcmiv2_get_urma_device_cnt"})
	if err == nil {
		err = within("the number of URMA devices", count, 0, maxDevices)
	}
	if err != nil {
		return nil, err
	}
	var devices [][]ascend.EID
	for index := range count {
		var list [maxEIDs]C.eid_info
		length := uint32(maxEIDs)
		err := d.onChip(chip, function{v2: "dcmiv2_get_eid_list_by_urma_dev_index"},
			args{before: []int32{index}, first: unsafe.Pointer(&list), second: unsafe.Pointer(&length)})
		if err == nil {
			err = within("the number of EIDs", length, 0, maxEIDs)
		}
		if err != nil {
			return nil, fmt.Errorf("URMA device %d: %w", index, err)
		}
		var eids []ascend.EID
		for i := range length {
			eids = append(eids, *(*ascend.EID)(unsafe.Pointer(&list[i].eid)))
		}
		devices = append(devices, eids)
	}
	return devices, nil
}
