package mindcluster

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/health"
)

// Fault is an entry of the fault list: the faults of one class on one device.
// An entry does not by itself make a chip unhealthy.
type Fault struct {
	kind   string
	device ascend.DeviceName
	class  health.Class
}

// FaultsOf returns a device's entries: one for each class that has a fault or is
// Unhealthy. For a chip that is out because of a neighbour, set Unhealthy in a
// copy of its report.
func FaultsOf(device ascend.DeviceName, report health.Report) []Fault {
	both := []Fault{{"CardNetworkUnhealthy", device, report.Network}, {"CardUnhealthy", device, report.Chip}}
	return slices.DeleteFunc(both, func(f Fault) bool { return len(f.class.Faults) == 0 && !f.class.Unhealthy })
}

// DPUSubhealthy is the entry of a chip that has lost some of its DPUs.
func DPUSubhealthy(device ascend.DeviceName, since time.Time) Fault {
	fault := health.Fault{Code: 0x200001001, Level: ascend.NotHandleFault, Time: since}
	return Fault{"DpuSubhealthy", device, health.Class{Level: fault.Level, Faults: []health.Fault{fault}}}
}

type timeAndLevel struct {
	Time  int64  `json:"fault_time"`
	Level string `json:"fault_level"`
}

func encodeFaults(faults []Fault) string {
	type entry struct {
		Type            string                  `json:"fault_type"`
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
		for _, c := range f.class.Faults {
			code := cmp.Or(c.Spelling, c.Code.String())
			codes, details[code] = append(codes, code), timeAndLevel{millis(c.Time), c.Level.String()}
		}
		level := f.class.Level
		entries[i] = entry{f.kind, f.device, level, level, level, strings.Join(codes, ","), details}
	}
	return encode(entries)
}

func millis(t time.Time) int64 {
	if t.IsZero() {
		return 0
	}
	return t.UnixMilli()
}

func encodeSwitches(s *health.SwitchReport, updateTime int64) string {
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
	cfg.FaultLevel, cfg.NodeStatus = s.Level.String(), s.Level.NodeStatus()
	for _, f := range s.Faults {
		e, raised := f.SwitchEvent, millis(f.RaisedAt)
		cfg.FaultCode = append(cfg.FaultCode,
			encode(item{e.Type, f.Code, e.PeerDevice, e.PeerPort, e.Chip, e.Port, e.Severity, e.Assertion, raised}))
		cfg.FaultTimeAndLevelMap[fmt.Sprintf("%s_%d_%d", f.Code, e.Chip, e.Port)] = timeAndLevel{raised, f.Level.String()}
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
