package ascend

import (
	"fmt"
	"strconv"
	"strings"
)

// Resource is a Kubernetes extended resource, such as "huawei.com/Ascend910".
type Resource string

// DeviceName is a device as the kubelet and MindCluster name it, such as
// "Ascend910-3" or "Ascend310P-2c-100-0".
type DeviceName string

const (
	domain = "huawei.com/"

	// CoreResource counts AI cores when vNPUs are created on demand.
	CoreResource Resource = domain + "npu-core"
)

// Device is what a container can be given: a whole chip, or a vNPU on it.
type Device struct {
	Chip PhysicalID `json:"chip"`
	// VNPU and Template are zero for a whole chip.
	VNPU     VNPUID   `json:"vnpu,omitempty"`
	Template Template `json:"template,omitempty"`
}

// Virtual reports whether d is a vNPU.
func (d Device) Virtual() bool { return d.Template != "" }

// On is the vNPU as a device of the given chip.
func (v VNPU) On(chip PhysicalID) Device {
	return Device{Chip: chip, VNPU: v.ID, Template: v.Template}
}

// Names prints and parses the names of a node's resources and devices.
type Names struct {
	family Family
	// Type is the stem of the whole-chip resource's socket.
	Type string
	// Resource is the resource of whole chips.
	Resource Resource
	// Prefix precedes the physical ID in a whole chip's name.
	Prefix string
	// PodConfiguration is the pod annotation that describes a pod's chips.
	PodConfiguration string
}

// NamesOf returns the family's standard names.
func NamesOf(family Family) Names {
	names := Names{family: family, PodConfiguration: "ascend.kubectl.kubernetes.io/ascend-910-configuration"}
	if family == FamilyA5 {
		names.PodConfiguration = "ascend.kubectl.kubernetes.io/ascend-npu-configuration"
	}
	return names.withType(family.Traits().Base)
}

func (n Names) withType(name string) Names {
	n.Type, n.Resource, n.Prefix = name, Resource(domain+name), name+"-"
	return n
}

// ForFusionDirector returns the names under that edge manager, which differ on
// 310 and 310B.
func (n Names) ForFusionDirector() Names {
	if n.family.Traits().Base != "Ascend310" {
		return n
	}
	return n.withType("davinci-mini")
}

// ForProduct returns the names of a 310P card model on a node that keeps its
// models apart. It reports false for a product that has none.
func (n Names) ForProduct(product Product) (Names, bool) {
	suffix, ok := map[Product]string{Product300V: "-V", Product300VPro: "-VPro", Product300IPro: "-IPro"}[product]
	return n.withType(n.family.Traits().Base + suffix), ok && n.family == Family310P
}

// ForTemplate returns the names whose Type and Resource are those of a size of vNPU.
func (n Names) ForTemplate(template Template) Names {
	return n.withType(n.family.Traits().Base + "-" + template.suffix())
}

// Chip names a whole chip.
func (n Names) Chip(id PhysicalID) DeviceName {
	return DeviceName(n.Prefix + strconv.Itoa(int(id)))
}

// Device names a whole chip or a vNPU.
func (n Names) Device(d Device) DeviceName {
	if !d.Virtual() {
		return n.Chip(d.Chip)
	}
	return DeviceName(fmt.Sprintf("%s%d-%d", n.ForTemplate(d.Template).Prefix, d.VNPU, d.Chip))
}

// Share names one of the shares of a chip.
func (n Names) Share(id PhysicalID, index int) DeviceName {
	return n.Chip(id) + DeviceName("-"+strconv.Itoa(index))
}

// CoreName names one unit of [CoreResource].
func CoreName(index int) DeviceName { return DeviceName("npu-core-" + strconv.Itoa(index)) }

// Parse is the inverse of [Names.Device]. It accepts no other spelling.
func (n Names) Parse(name DeviceName) (Device, error) {
	if rest, ok := strings.CutPrefix(string(name), n.Prefix); ok {
		if chip, ok := parseNumber(rest); ok {
			return Device{Chip: PhysicalID(chip)}, nil
		}
	}
	for _, template := range n.family.Traits().Templates {
		rest, found := strings.CutPrefix(string(name), n.ForTemplate(template).Prefix)
		first, second, _ := strings.Cut(rest, "-")
		vnpu, vnpuOK := parseNumber(first)
		chip, chipOK := parseNumber(second)
		if found && vnpuOK && chipOK {
			return Device{Chip: PhysicalID(chip), VNPU: VNPUID(vnpu), Template: template}, nil
		}
	}
	return Device{}, fmt.Errorf("%.64q is not a device name such as %q", name, n.Chip(0))
}

// Behind returns the device that a kubelet ID of any mode stands for, if the ID
// says so: a whole chip, a vNPU, a share of a chip or a chip of a mixed node.
func (n Names) Behind(name DeviceName) (Device, bool) {
	if device, err := n.Parse(name); err == nil {
		return device, true
	}
	if last := strings.LastIndexByte(string(name), '-'); last > 0 {
		_, indexed := parseNumber(string(name[last+1:]))
		if device, err := n.Parse(name[:last]); err == nil && indexed && !device.Virtual() {
			return device, true
		}
	}
	for _, product := range []Product{Product300V, Product300VPro, Product300IPro} {
		if names, ok := n.ForProduct(product); ok {
			if device, err := names.Parse(name); err == nil {
				return device, true
			}
		}
	}
	return Device{}, false
}

// parseNumber accepts a number only as strconv.Itoa writes it.
func parseNumber(text string) (uint16, bool) {
	number, err := strconv.ParseUint(text, 10, 16)
	return uint16(number), err == nil && strconv.FormatUint(number, 10) == text
}
