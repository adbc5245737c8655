// Package inject turns Ascend devices into what a container needs to use them.
package inject

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/a5"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/cdi"
)

// Method is the way by which devices get into a container.
type Method string

// The methods.
const (
	// Auto stands for whichever of Env and Nodes [Choose] picks.
	Auto Method = "auto"
	// Env sets variables that the Ascend Docker Runtime acts on.
	Env Method = "env"
	// Nodes names device nodes.
	Nodes Method = "nodes"
	// CDI names devices of a spec that the plugin keeps.
	CDI Method = "cdi"
)

const cdiKind cdi.Kind = "huawei.com/ascend"

// Choose picks a method as MindCluster's plugin does, and says why.
func Choose(inv ascend.Inventory, ascendRuntime, mixedInsert bool) (Method, string) {
	switch {
	case !ascendRuntime:
		return Nodes, "ASCEND_DOCKER_RUNTIME is not True, so the Ascend Docker Runtime is not this node's default"
	case mixedInsert:
		return Nodes, "the Ascend Docker Runtime does not handle mixed cards"
	case inv.Only(ascend.Product200ISoC):
		return Nodes, "the Ascend Docker Runtime does not handle the " + string(ascend.Product200ISoC)
	}
	return Env, "ASCEND_DOCKER_RUNTIME is True"
}

// Config says how to inject.
type Config struct {
	// Method is not Auto.
	Method Method
	// HostRoot is where the host's files are visible.
	HostRoot string
	CDIDir   string
	// MountDriver adds the driver's files under Nodes. CDI always has them.
	MountDriver    bool
	FusionDirector bool
}

// Injector answers from what it last saw of the host. It is safe for concurrent use.
type Injector struct {
	config Config
	host   host
	spec   *cdi.File
	seen   atomic.Pointer[shared]
}

// shared is what every container gets, whichever its devices.
type shared struct {
	management, bus []framework.DeviceNode
	files           []framework.Mount
}

// New fails if the host lacks what the method needs.
func New(config Config, inv ascend.Inventory) (*Injector, error) {
	in := &Injector{config: config, host: host(config.HostRoot)}
	if config.Method == CDI {
		spec, err := cdi.NewFile(config.CDIDir, cdiKind)
		if err != nil {
			return nil, err
		}
		in.spec = spec
	}
	return in, in.Refresh(inv)
}

// Method is the one in use.
func (in *Injector) Method() Method { return in.config.Method }

// Refresh looks at the host again, and brings the CDI spec up to date. If a
// device node is missing, the earlier view stands.
func (in *Injector) Refresh(inv ascend.Inventory) error {
	if in.config.Method == Env {
		return nil
	}
	management, err := in.host.managementNodes(inv, in.config.FusionDirector)
	if err != nil {
		return err
	}
	seen := &shared{management: management, bus: in.host.busNodes()}
	if in.config.MountDriver || in.config.Method == CDI {
		seen.files = in.host.driverFiles(inv)
	}
	in.seen.Store(seen)
	if in.spec == nil {
		return nil
	}
	var devices []ascend.Device
	for _, chip := range inv.Chips {
		devices = append(devices, ascend.Device{Chip: chip.Physical})
		for _, vnpu := range chip.VNPUs {
			devices = append(devices, vnpu.On(chip.Physical))
		}
	}
	_, err = in.writeSpec(number(inv, devices))
	return err
}

// Allocation gives a container the devices, which must be on chips of inv. Each
// comes once, in ascending order.
func (in *Injector) Allocation(inv ascend.Inventory, devices []ascend.Device) (framework.Allocation, error) {
	numbered := number(inv, devices)
	result := framework.Allocation{Env: map[string]string{}}
	if path := a5.Identify(inv).TopologyPath; path != "" {
		result.Env[a5.TopologyEnv] = path
	}
	var err error
	switch in.config.Method {
	case Env:
		setRuntimeEnv(result.Env, inv.Family, numbered)
	case CDI:
		result.CDIDevices, err = in.writeSpec(numbered)
	default:
		seen := in.seen.Load()
		result.DeviceNodes = slices.Clone(seen.management)
		for _, device := range numbered {
			result.DeviceNodes = append(result.DeviceNodes, device.node())
		}
		result.DeviceNodes = append(result.DeviceNodes, seen.bus...)
		result.Mounts = slices.Clone(seen.files)
	}
	return result, err
}

func setRuntimeEnv(env map[string]string, family ascend.Family, devices []numberedDevice) {
	numbers := make([]string, len(devices))
	env["ASCEND_RUNTIME_OPTIONS"] = ""
	for i, device := range devices {
		numbers[i] = strconv.Itoa(device.number)
		if device.Virtual() {
			env["ASCEND_RUNTIME_OPTIONS"] = "VIRTUAL"
		}
	}
	env["ASCEND_VISIBLE_DEVICES"] = strings.Join(numbers, ",")
	if family == ascend.Family310B {
		env["ASCEND_ALLOW_LINK"] = "True"
	}
}

// writeSpec makes sure that the spec has the devices, and names them. A chip
// goes by its physical ID, since the kubelet stores the name.
func (in *Injector) writeSpec(devices []numberedDevice) ([]framework.CDIName, error) {
	seen := in.seen.Load()
	spec := cdi.Spec{
		Common:  cdi.Edits{DeviceNodes: slices.Concat(seen.management, seen.bus), Mounts: seen.files},
		Devices: map[cdi.DeviceName]cdi.Edits{},
	}
	var names []framework.CDIName
	for _, device := range devices {
		name := cdi.DeviceName(fmt.Sprint("chip", device.Chip))
		if device.Virtual() {
			name = cdi.DeviceName(fmt.Sprint("vnpu", device.VNPU))
		}
		spec.Devices[name] = cdi.Edits{DeviceNodes: []framework.DeviceNode{device.node()}}
		names = append(names, cdi.Name(cdiKind, name))
	}
	if _, err := in.spec.Write(spec); err != nil {
		return nil, fmt.Errorf("write the CDI spec: %w", err)
	}
	return names, nil
}

// Inherit gives a new vNPU's device node the owner of its chip's. The driver
// makes it root's, which shuts out workloads that may use the chip.
func (in *Injector) Inherit(inv ascend.Inventory, vnpu ascend.Device) error {
	chip := number(inv, []ascend.Device{{Chip: vnpu.Chip}})[0]
	uid, gid, err := in.host.owner(chip.node().HostPath)
	if err != nil {
		return err
	}
	node := number(inv, []ascend.Device{vnpu})[0].node()
	return os.Chown(filepath.Join(in.config.HostRoot, node.HostPath), int(uid), int(gid))
}

// numberedDevice has the number by which the driver knows a device in /dev.
type numberedDevice struct {
	ascend.Device
	number int
}

func number(inv ascend.Inventory, devices []ascend.Device) []numberedDevice {
	numbered := make([]numberedDevice, len(devices))
	byLogic := inv.Family.Traits().LogicNumbers
	for i, device := range devices {
		numbered[i] = numberedDevice{device, int(device.Chip)}
		if device.Virtual() {
			numbered[i].number = int(device.VNPU)
		} else if byLogic {
			chip, _ := inv.Chip(device.Chip)
			numbered[i].number = int(chip.Logic)
		}
	}
	slices.SortFunc(numbered, func(a, b numberedDevice) int { return cmp.Compare(a.number, b.number) })
	return slices.Compact(numbered)
}

func (d numberedDevice) node() framework.DeviceNode {
	name := "davinci" + strconv.Itoa(d.number)
	if d.Virtual() {
		return deviceNode("v"+name, name)
	}
	return deviceNode(name, name)
}
