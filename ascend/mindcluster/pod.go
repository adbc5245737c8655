package mindcluster

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/berth/berth/ascend"
)

// Pod annotations. The key of [Node.PodConfiguration] is in [ascend.Names].
const (
	// KubeletDevicesAnnotation lists the IDs that the kubelet gave a pod.
	KubeletDevicesAnnotation = "huawei.com/kltDev"
	// RealDevicesAnnotation lists the devices that a pod really has.
	RealDevicesAnnotation = "huawei.com/AscendReal"
	// PredicateTimeAnnotation is when Volcano placed a pod, in Unix nanoseconds.
	PredicateTimeAnnotation = "predicate-time"
	// PredicateTimeServed replaces that time once the pod has its devices.
	PredicateTimeServed = "18446744073709551615"
)

// InGroup names a vNPU that was created on demand, for [RealDevicesAnnotation].
func InGroup(vnpu ascend.DeviceName, group ascend.VGroupID) ascend.DeviceName {
	return ascend.DeviceName(fmt.Sprintf("%s_%d", vnpu, group))
}

// Pod is what a pod's configuration annotation is made from.
type Pod struct {
	Name, UID string
	// HostIP is the node's InternalIP.
	HostIP netip.Addr
	// Chips are those that the pod's devices are on, one for each device.
	Chips []ascend.PhysicalID
	// StaticVNPU says that the devices are vNPUs that were made in advance.
	StaticVNPU bool
	// NodeLabels are read for an operator's "server-usage".
	NodeLabels map[string]string
}

// PodConfiguration returns the annotation from which rank tables are built. It
// reports false if pods on such a node get none.
func (n Node) PodConfiguration(pod Pod) (string, bool) {
	type device struct {
		ID            string          `json:"device_id"`
		IP            string          `json:"device_ip"`
		SuperDeviceID string          `json:"super_device_id,omitempty"`
		LevelList     json.RawMessage `json:"levelList,omitempty"`
	}
	inv := n.Inventory
	if !inv.Family.Traits().Is910 && !inv.Only(ascend.Product300IDuo) {
		return "", false
	}
	devices := []device{}
	for _, id := range slices.Sorted(slices.Values(pod.Chips)) {
		d := device{fmt.Sprint(id), "-1", fmt.Sprint(unknownPlace), n.levelList(id)}
		if chip, ok := inv.Chip(id); ok {
			d.SuperDeviceID = fmt.Sprint(superDeviceID(chip))
			d.IP = cmp.Or(addressText(chip.IP), d.IP)
		}
		if pod.StaticVNPU {
			d.IP, d.SuperDeviceID = "127.0.0.1", ""
		}
		if forInference(inv, pod.NodeLabels) {
			d.IP = ""
		}
		devices = append(devices, d)
	}
	place, host := placeOf(inv.SuperPod()), addressText(pod.HostIP)
	if inv.Family != ascend.FamilyA5 {
		place.rack = 0
	}
	return encode(struct {
		Name        string   `json:"pod_name"`
		UID         string   `json:"server_id"`
		HostIP      string   `json:"host_ip"`
		SuperPodID  int32    `json:"super_pod_id"`
		Devices     []device `json:"devices"`
		RackID      int32    `json:"rack_id"`
		ServerIndex string   `json:"server_index"`
		ServerIP    string   `json:"server_ip"`
	}{pod.Name, pod.UID, host, place.superPod, devices, place.rack, fmt.Sprint(place.server), host}), true
}

func addressText(address netip.Addr) string {
	if !address.IsValid() {
		return ""
	}
	return address.String()
}

func forInference(inv ascend.Inventory, nodeLabels map[string]string) bool {
	board := firstKnown(inv, func(c ascend.Chip) ascend.BoardID { return c.Board })
	return !inv.Family.Traits().Is910 || nodeLabels["server-usage"] == "infer" ||
		inv.Family == ascend.Family910B && slices.Contains([]ascend.BoardID{0x28, 0x29, 0x33, 0x3c, 0x69}, board)
}

// SlowNodeEnv returns the container variables that the data of the ConfigMap
// [SlowNodeName] asks for. Of several keys, the last in sorted order that sets a
// variable decides it. One value that cannot be read spoils all.
func SlowNodeEnv(data map[string]string) (map[string]string, error) {
	var value struct {
		Data struct{ PerfDumpPath, PerfDumpConfig string }
	}
	for _, key := range slices.Sorted(maps.Keys(data)) {
		if err := json.Unmarshal([]byte(strings.TrimPrefix(data[key], "\uFEFF")), &value); err != nil {
			return nil, fmt.Errorf("key %q: %w", key, err)
		}
	}
	return map[string]string{"PERF_DUMP_PATH": value.Data.PerfDumpPath, "PERF_DUMP_CONFIG": value.Data.PerfDumpConfig}, nil
}
