package dcmi

// #include "glue.h"
import "C"

import (
	"fmt"
	"slices"
	"unsafe"

	"github.com/berth/berth/ascend"
)

// Processes implements [ascend.Resetter].
func (d *Driver) Processes(chip ascend.Address) ([]ascend.Process, error) {
	// The driver is not told the size. It documents 32 entries and writes up to 64.
	var list [1024]C.process_info
	var count int32
	err := d.onChip(chip, function{"dcmi_get_device_resource_info", "dcmiv2_get_device_proc_mem_info"},
		args{first: unsafe.Pointer(&list), second: unsafe.Pointer(&count)})
	if err == nil {
		err = within("the number of processes", count, 0, len(list))
	}
	if err != nil {
		return nil, err
	}
	var processes []ascend.Process
	for _, p := range list[:count] {
		processes = append(processes, ascend.Process{PID: int32(p.pid), Memory: uint64(p.memory)})
	}
	return processes, nil
}

// Partner implements [ascend.Resetter].
func (d *Driver) Partner(chip ascend.Address) (card ascend.CardID, ok bool, err error) {
	card, err = query[ascend.CardID](d, chip, function{v1: "dcmi_get_netdev_brother_device"})
	if err != nil || card < 0 {
		return 0, false, err
	}
	return card, true, nil
}

// disturb is onChip for a step of a reset, which must never reach every chip.
func (d *Driver) disturb(chip ascend.Address, f function, a args) error {
	if slices.ContainsFunc(d.target(chip), func(id int32) bool { return id < 0 || id == 255 }) {
		return fmt.Errorf("the driver could take %+v for all chips: %w", chip, ascend.StatusBadParameter)
	}
	return d.onChip(chip, f, a)
}

// Reset implements [ascend.Resetter].
func (d *Driver) Reset(chip ascend.Address, channel ascend.ResetChannel) error {
	return d.disturb(chip, function{"dcmi_set_device_reset", "dcmiv2_reset_device"}, args{before: []int32{int32(channel)}})
}

// OutOfBandReady implements [ascend.Resetter].
func (d *Driver) OutOfBandReady(chip ascend.Address) (bool, error) {
	state, err := query[int32](d, chip, function{"dcmi_get_device_outband_channel_state", "dcmiv2_get_device_outband_channel_state"})
	return state == 1, err
}

// PreReset implements [ascend.Resetter].
func (d *Driver) PreReset(chip ascend.Address) error {
	f := function{"dcmi_pre_reset_soc", "dcmiv2_pre_reset_device"}
	if _, err := d.lib.symbol(f.v1); err != nil {
		f.v1 = "dcmi_set_device_pre_reset" // the successor of that deprecated name
	}
	return d.disturb(chip, f, args{})
}

// Rescan implements [ascend.Resetter].
func (d *Driver) Rescan(chip ascend.Address) error {
	return d.disturb(chip, function{"dcmi_rescan_soc", "dcmiv2_rescan_device"}, args{})
}

// Booted implements [ascend.Resetter].
func (d *Driver) Booted(chip ascend.Address) (bool, error) {
	const serviceStarted = 16
	stage, err := query[uint32](d, chip, function{"dcmi_get_device_boot_status", "dcmiv2_get_device_boot_status"})
	return stage == serviceStarted, err
}
