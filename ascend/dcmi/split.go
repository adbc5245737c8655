package dcmi

// #include "glue.h"
import "C"

import (
	"fmt"
	"strings"
	"unsafe"

	"github.com/berth/berth/ascend"
)

// Partition implements [ascend.Splitter].
func (d *Driver) Partition(chip ascend.Address) (ascend.Partition, error) {
	var info C.partition_info
	if err := deviceInfo(d, chip, command{52, 1}, &info); err != nil {
		return ascend.Partition{}, err
	}
	if err := within("the number of vNPUs", uint32(info.count), 0, len(info.ids)); err != nil {
		return ascend.Partition{}, err
	}
	partition := ascend.Partition{Cores: cores(float64(info.total.cores))}
	for _, id := range info.ids[:info.count] {
		vnpu := C.vnpu_info{id: id}
		err := deviceInfo(d, chip, command{52, 0}, &vnpu)
		if ascend.IsUnsupported(err) {
			// Passed on, that would say that the chip cannot be split, and so is whole.
			err = fmt.Errorf("%s: %w", err.Error(), ascend.StatusInternal)
		}
		if err != nil {
			return ascend.Partition{}, fmt.Errorf("vNPU %d: %w", id, err)
		}
		partition.VNPUs = append(partition.VNPUs, ascend.VNPU{
			ID: ascend.VNPUID(id), Group: ascend.VGroupID(vnpu.group),
			Template: ascend.Template(text(vnpu.template_name[:])), Cores: cores(float64(vnpu.share.cores)),
		})
	}
	return partition, nil
}

// CreateVNPU implements [ascend.Splitter].
func (d *Driver) CreateVNPU(chip ascend.Address, template ascend.Template) (ascend.VNPU, error) {
	request := C.vnpu_request{id: invalid, group: invalid} // the driver chooses both
	if len(template) >= len(request.template_name) || strings.ContainsRune(string(template), 0) {
		return ascend.VNPU{}, fmt.Errorf("vNPU template %.40q: %w", template, ascend.StatusBadParameter)
	}
	for i := range len(template) {
		request.template_name[i] = C.char(template[i])
	}
	var created C.vnpu_created
	if err := d.onChip(chip, function{v1: "dcmi_create_vdevice"}, args{first: unsafe.Pointer(&request), second: unsafe.Pointer(&created)}); err != nil {
		return ascend.VNPU{}, err
	}
	return ascend.VNPU{ID: ascend.VNPUID(created.id), Group: ascend.VGroupID(created.group), Template: template, Cores: template.Cores()}, nil
}

// DestroyVNPU implements [ascend.Splitter].
func (d *Driver) DestroyVNPU(chip ascend.Address, id ascend.VNPUID) error {
	const allVNPUs = 65535
	if id >= allVNPUs {
		return fmt.Errorf("vNPU ID %d could destroy all of the chip's vNPUs: %w", id, ascend.StatusBadParameter)
	}
	return d.onChip(chip, function{v1: "dcmi_set_destroy_vdevice"}, args{before: []int32{int32(id)}})
}

// ShareMode implements [ascend.Splitter].
func (d *Driver) ShareMode(chip ascend.Address) (bool, error) {
	on, err := query[int32](d, chip, function{v1: "dcmi_get_device_share_enable"})
	return on != 0, err
}

// SetSingleDie implements [ascend.Splitter].
func (d *Driver) SetSingleDie(single bool) error {
	var policy int32
	if single {
		policy = 1
	}
	return d.call(function{v1: "dcmi_set_multi_die_policy"}, args{before: []int32{policy}})
}
