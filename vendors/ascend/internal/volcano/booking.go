// Package volcano holds the rules of working under the Volcano scheduler, which
// picks the chips itself and writes them on the pod. The kubelet knows nothing of
// that and picks IDs of its own, which are then mere placeholders.
package volcano

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
)

// maxAnnotation is far more than the names of 256 chips need.
const maxAnnotation = 16 << 10

// Booking is what Volcano set aside for a whole pod.
type Booking struct {
	// Devices are in Volcano's order. A vNPU that is yet to be created has ID 0.
	Devices []ascend.Device
	// Size is the number of kubelet IDs that stand for each device.
	Size int
}

// ParseChips reads the annotation named after the whole-chip resource, such as
// "Ascend910-4,Ascend910-5".
func ParseChips(inv ascend.Inventory, names ascend.Names, text string) (Booking, error) {
	devices, err := parseList(text, func(item string) (ascend.Device, error) {
		device, err := names.Parse(ascend.DeviceName(item))
		if err != nil {
			return device, err
		}
		chip, ok := inv.Chip(device.Chip)
		if inv.Family.Traits().LogicNumbers {
			chip, ok = inv.ChipByLogic(ascend.LogicID(device.Chip))
		}
		if !ok || device.Virtual() {
			return device, fmt.Errorf("%s %w", item, ErrNoChip)
		}
		return ascend.Device{Chip: chip.Physical}, nil
	})
	return Booking{Devices: devices, Size: 1}, err
}

// ParseCores reads the annotation named after [ascend.CoreResource]: one vNPU to
// create, as in "0-vir04_3c", or whole chips, as in "0,1".
func ParseCores(inv ascend.Inventory, text string) (Booking, error) {
	size := 0
	devices, err := parseList(text, func(item string) (ascend.Device, error) {
		digits, template, virtual := strings.Cut(item, "-")
		id, err := strconv.ParseUint(digits, 10, 16)
		if err != nil {
			return ascend.Device{}, fmt.Errorf(`%.64q is neither a chip such as "0" nor a vNPU such as "0-vir02"`, item)
		}
		device := ascend.Device{Chip: ascend.PhysicalID(id), Template: ascend.Template(template)}
		chip, ok := inv.Chip(device.Chip)
		switch {
		case !ok:
			return device, fmt.Errorf("%d %w", id, ErrNoChip)
		case !virtual:
			size = chip.Cores
		case strings.Contains(text, ","):
			return device, errors.New("a vNPU cannot be combined with other devices")
		case !slices.Contains(inv.Family.Traits().Templates, device.Template):
			return device, fmt.Errorf("%.64q is not a vNPU template of the %s", template, inv.Family)
		default:
			size = device.Template.Cores()
		}
		return device, nil
	})
	return Booking{Devices: devices, Size: size}, err
}

// ParseReal reads the annotation that records the devices that a pod was given.
func ParseReal(names ascend.Names, text string) ([]ascend.Device, error) {
	return parseList(text, func(item string) (ascend.Device, error) {
		name, _, _ := strings.Cut(item, "_") // A vNPU's group follows.
		return names.Parse(ascend.DeviceName(name))
	})
}

type bookingError string

func (e bookingError) Error() string { return string(e) }

// ErrNoChip is wrapped by the error for a chip that the node lacks.
const ErrNoChip bookingError = "is not a chip of this node"

func parseList(text string, parse func(string) (ascend.Device, error)) ([]ascend.Device, error) {
	if len(text) > maxAnnotation {
		return nil, fmt.Errorf("it is longer than %d bytes", maxAnnotation)
	}
	var devices []ascend.Device
	for item := range strings.SplitSeq(text, ",") {
		if item = strings.TrimSpace(item); item == "" {
			continue
		}
		device, err := parse(item)
		if err != nil {
			return nil, err
		}
		if slices.Contains(devices, device) {
			return nil, fmt.Errorf("it names %.64s twice", item)
		}
		devices = append(devices, device)
	}
	if len(devices) == 0 {
		return nil, errors.New("it names no device")
	}
	return devices, nil
}

// Pairs say which device each kubelet ID stands for.
type Pairs map[framework.DeviceID]ascend.Device

// Assign picks the devices of one container, which the kubelet gave ids. before
// are the pod's pairs so far, and running its IDs that belong to containers that
// will run beside this one. It returns all of the pod's pairs as well.
//
// IDs that come again, from an init container or a repeated call, keep their
// devices as far as that is possible.
func (b Booking) Assign(ids []framework.DeviceID, before Pairs, running []framework.DeviceID) ([]ascend.Device, Pairs, error) {
	if b.Size < 1 || len(ids)%b.Size != 0 {
		return nil, nil, fmt.Errorf("the container asks for %d, but each booked device counts as %d", len(ids), b.Size)
	}
	// Least rank first: devices that the IDs bring along, then untouched ones.
	rank := map[ascend.Device]int{}
	for _, device := range before {
		rank[device] = 1
	}
	for _, id := range ids {
		if device, ok := before[id]; ok {
			rank[device] = min(rank[device], 0) - 1
		}
	}
	chosen := slices.DeleteFunc(slices.Clone(b.Devices), func(device ascend.Device) bool {
		return slices.ContainsFunc(running, func(id framework.DeviceID) bool {
			held, ok := before[id]
			return ok && held == device && !slices.Contains(ids, id)
		})
	})
	if len(chosen) < len(ids)/b.Size {
		return nil, nil, fmt.Errorf("the container needs %d devices, but the pod's other containers leave %d", len(ids)/b.Size, len(chosen))
	}
	slices.SortStableFunc(chosen, func(x, y ascend.Device) int { return cmp.Compare(rank[x], rank[y]) })
	chosen = chosen[:len(ids)/b.Size]

	pairs := b.place(ids, chosen, before)
	others := slices.DeleteFunc(slices.Sorted(maps.Keys(before)), func(id framework.DeviceID) bool { return slices.Contains(ids, id) })
	rest := slices.DeleteFunc(slices.Clone(b.Devices), func(d ascend.Device) bool { return slices.Contains(chosen, d) })
	maps.Copy(pairs, b.place(others, rest, before))
	return chosen, pairs, nil
}

// place gives each device up to Size of ids: first those that it had before.
func (b Booking) place(ids []framework.DeviceID, devices []ascend.Device, before Pairs) Pairs {
	room := map[ascend.Device]int{}
	for _, device := range devices {
		room[device] = b.Size
	}
	pairs := Pairs{}
	var unplaced []framework.DeviceID
	for _, id := range ids {
		if device, ok := before[id]; ok && room[device] > 0 {
			pairs[id] = device
			room[device]--
		} else {
			unplaced = append(unplaced, id)
		}
	}
	for _, device := range devices {
		for ; room[device] > 0 && len(unplaced) > 0; room[device]-- {
			pairs[unplaced[0]], unplaced = device, unplaced[1:]
		}
	}
	return pairs
}
