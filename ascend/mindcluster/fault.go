package mindcluster

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/ascend"
)

// FaultType is the class of a fault entry.
type FaultType string

// The classes. An entry of a class does not by itself make a chip unhealthy.
const (
	NetworkFault FaultType = "CardNetworkUnhealthy"
	ChipFault    FaultType = "CardUnhealthy"
	DPUFault     FaultType = "DpuSubhealthy"
)

// Fault is the faults of one class on one device.
type Fault struct {
	Type   FaultType
	Device ascend.DeviceName
	Level  ascend.Level
	// Codes are the active codes in order of arrival, then the escalated ones.
	Codes []Code
}

// Code is one cause of a [Fault].
type Code struct {
	Code  ascend.FaultCode
	Level ascend.Level
	Since time.Time
}

// DPUSubhealthy is the entry of a chip that has lost some of its DPUs.
func DPUSubhealthy(device ascend.DeviceName, since time.Time) Fault {
	return Fault{DPUFault, device, ascend.NotHandleFault, []Code{{0x200001001, ascend.NotHandleFault, since}}}
}

type timeAndLevel struct {
	Time  int64  `json:"fault_time"`
	Level string `json:"fault_level"`
}

func encodeFaults(faults []Fault) string {
	type entry struct {
		Type            FaultType               `json:"fault_type"`
		Device          ascend.DeviceName       `json:"npu_name"`
		LargeModelLevel ascend.Level            `json:"large_model_fault_level"`
		Level           ascend.Level            `json:"fault_level"`
		Handling        ascend.Level            `json:"fault_handling"`
		Codes           string                  `json:"fault_code"`
		Details         map[string]timeAndLevel `json:"fault_time_and_level_map"`
	}
	entries := make([]entry, len(faults))
	for i, f := range faults {
		var codes []string
		details := map[string]timeAndLevel{}
		for _, c := range f.Codes {
			codes = append(codes, c.Code.String())
			details[c.Code.String()] = timeAndLevel{millis(c.Since), c.Level.String()}
		}
		entries[i] = entry{f.Type, f.Device, f.Level, f.Level, f.Level, strings.Join(codes, ","), details}
	}
	return encode(entries)
}

func millis(t time.Time) int64 {
	if t.IsZero() {
		return 0
	}
	return t.UnixMilli()
}

// Switches is the state of a node's switch chips. Their levels are NormalNPU,
// NotHandleFault, SubHealthFault, RestartRequest, PreSeparateNPU and
// SeparateNPU; any other is published as SeparateNPU.
type Switches struct {
	Level  ascend.Level
	Faults []SwitchFault
}

// SwitchFault is an active fault of a switch chip.
type SwitchFault struct {
	Event ascend.SwitchEvent
	// Code is spelled as in the fault table: "[0x08520003,na,npu,na]".
	Code  string
	Level ascend.Level
}

func switchLevel(level ascend.Level) (name, nodeStatus string) {
	switch level {
	case ascend.NormalNPU:
		return "", "Healthy"
	case ascend.NotHandleFault:
		return "NotHandle", "Healthy"
	case ascend.SubHealthFault:
		return "SubHealthFault", "SubHealthy"
	case ascend.RestartRequest:
		return "RestartRequest", "UnHealthy"
	case ascend.PreSeparateNPU:
		return "PreSeparate", "PreSeparate"
	}
	return "Separate", "UnHealthy"
}

func (s *Switches) encode(updateTime int64) string {
	type item struct {
		EventType          uint32
		AssembledFaultCode string
		PeerPortDevice     uint16
		PeerPortID         uint16 `json:"PeerPortId"`
		SwitchChipID       uint16 `json:"SwitchChipId"`
		SwitchPortID       uint16 `json:"SwitchPortId"`
		Severity           ascend.Severity
		Assertion          ascend.Assertion
		AlarmRaisedTime    int64
	}
	var cfg struct {
		FaultCode            []string
		FaultLevel           string
		UpdateTime           int64
		NodeStatus           string
		FaultTimeAndLevelMap map[string]timeAndLevel
	}
	if s == nil {
		return encode(cfg)
	}
	cfg.FaultCode, cfg.FaultTimeAndLevelMap, cfg.UpdateTime = []string{}, map[string]timeAndLevel{}, updateTime
	cfg.FaultLevel, cfg.NodeStatus = switchLevel(s.Level)
	for _, f := range s.Faults {
		e, raised := f.Event, millis(f.Event.RaisedAt)
		level, _ := switchLevel(f.Level)
		cfg.FaultCode = append(cfg.FaultCode,
			encode(item{e.Type, f.Code, e.PeerDevice, e.PeerPort, e.Chip, e.Port, e.Severity, e.Assertion, raised}))
		cfg.FaultTimeAndLevelMap[fmt.Sprintf("%s_%d_%d", f.Code, e.Chip, e.Port)] = timeAndLevel{raised, level}
	}
	return encode(cfg)
}

// DPUs are the host's network interfaces that serve an A5's chips.
type DPUs struct {
	// Bus is "ub" or "pcie".
	Bus        string
	Interfaces []DPU
	// ByPosition names the interfaces of each chip position.
	ByPosition map[int][]string
}

// DPU is one network interface, with its values from sysfs.
type DPU struct {
	Name      string
	Operstate string
	DeviceID  string
	VendorID  string
}

func (d *DPUs) encode(updateTime int64) string {
	// ClusterD rejects null in place of the list or the map.
	list, positions := append([]DPU{}, d.Interfaces...), d.ByPosition
	slices.SortFunc(list, func(a, b DPU) int { return cmp.Compare(a.Name, b.Name) })
	if positions == nil {
		positions = map[int][]string{}
	}
	return encode(struct {
		BusType      string
		DPUList      []DPU
		NpuToDpusMap map[int][]string
		UpdateTime   int64
	}{d.Bus, list, positions, updateTime})
}
