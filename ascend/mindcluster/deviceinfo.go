// Package mindcluster reads and writes the formats in which MindCluster's
// scheduler and job recovery learn about a node: the device-info ConfigMap, node
// and pod metadata, and Events. It does no I/O.
package mindcluster

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/health"
)

// Where MindCluster's objects are.
const (
	// Namespace holds the ConfigMaps and the Events.
	Namespace = "kube-system"
	// DeviceInfoPrefix and a node's name make the name of its ConfigMap.
	DeviceInfoPrefix = "mindx-dl-deviceinfo-"
	// ConsumerLabel must be "true" for MindCluster to read that ConfigMap.
	ConsumerLabel = "mx-consumer-cim"
	// FaultConfigName is the ConfigMap of fault tables.
	FaultConfigName = health.ConfigMapName
	// SlowNodeName is the ConfigMap that [SlowNodeEnv] reads.
	SlowNodeName = "steptime-dtpgroup"
)

const (
	keyDeviceInfo  = "DeviceInfoCfg"
	keySeparated   = "ManuallySeparateNPU"
	keyReasons     = "UpgradeFaultReason"
	keySwitches    = "SwitchInfoCfg"
	keyDPUs        = "DpuInfoCfg"
	keyDescription = "Description"

	description = "The list of free chips in DeviceInfoCfg is deprecated. Volcano works out free chips by itself, " +
		"and reads that list only when its argument self-maintain-available-card is false."

	// unknownPlace stands for an ID that no chip has told.
	unknownPlace = -2
)

// DeviceInfo is the content of a node's device-info ConfigMap.
type DeviceInfo struct {
	Family   ascend.Family
	Names    ascend.Names
	SuperPod *ascend.SuperPod

	// The lists may be in any order and have repeats.
	Free, Unhealthy []ascend.DeviceName
	// These are published on the 910 families only.
	NetworkUnhealthy, Recovering, DPUUnhealthy []ascend.DeviceName

	// Faults are published in this order: for each device its [FaultsOf], and
	// then any [DPUSubhealthy].
	Faults      []Fault
	Escalations Escalations
	// Switches is nil if the switch chips cannot be monitored.
	Switches *health.SwitchReport
	// DPUs is nil if no DPUs are monitored.
	DPUs *DPUs
}

// checked is what the check code covers. ClusterD encodes the same two fields
// again to verify it, so none can be added.
type checked struct {
	DeviceList map[string]string
	UpdateTime int64
}

func (c checked) code() string {
	sum := sha256.Sum256([]byte(encode(c)))
	return hex.EncodeToString(sum[:])
}

type deviceInfoCfg struct {
	DeviceInfo  checked
	SuperPodID  int32
	ServerIndex int32
	CheckCode   string
	RackID      *int32 `json:",omitempty"`
}

// Data returns the ConfigMap's data at updateTime, in Unix seconds, along with
// the keys of existing that are not MindCluster's.
func (d DeviceInfo) Data(updateTime int64, existing map[string]string) map[string]string {
	data := map[string]string{}
	maps.Copy(data, existing)
	delete(data, keySwitches)
	delete(data, keyDPUs)

	place := placeOf(d.SuperPod)
	cfg := deviceInfoCfg{DeviceInfo: checked{d.lists(), updateTime}, SuperPodID: place.superPod, ServerIndex: place.server}
	cfg.CheckCode = cfg.DeviceInfo.code()
	if d.Family == ascend.FamilyA5 {
		cfg.RackID = &place.rack
	}
	data[keyDeviceInfo] = encode(cfg)
	data[keyDescription] = description
	data[keySeparated], data[keyReasons] = d.Escalations.encode(d.Family, d.Names)
	if d.Family.Traits().SuperPods {
		data[keySwitches] = encodeSwitches(d.Switches, updateTime)
	}
	if d.DPUs != nil {
		data[keyDPUs] = d.DPUs.encode(updateTime)
	}
	return data
}

func (d DeviceInfo) lists() map[string]string {
	resource := string(d.Names.Resource)
	lists := map[string]string{
		resource:                JoinNames(d.Free),
		resource + "-Unhealthy": JoinNames(d.Unhealthy),
		resource + "-Fault":     encodeFaults(d.Faults),
	}
	if d.Family.Traits().Is910 {
		lists[resource+"-NetworkUnhealthy"] = JoinNames(d.NetworkUnhealthy)
		lists[resource+"-Recovering"] = JoinNames(d.Recovering)
		lists[resource+"-DPUUnhealthy"] = JoinNames(d.DPUUnhealthy)
	}
	return lists
}

// UpdateTime returns the time of a device-info ConfigMap's data, or 0 if it has
// no plausible one. It also reports whether the check code is right.
func UpdateTime(data map[string]string) (unix int64, intact bool) {
	const year10000 = 253402300800
	var cfg deviceInfoCfg
	if json.Unmarshal([]byte(data[keyDeviceInfo]), &cfg) != nil {
		return 0, false
	}
	if t := cfg.DeviceInfo.UpdateTime; t > 0 && t < year10000 {
		unix = t
	}
	return unix, cfg.CheckCode == cfg.DeviceInfo.code()
}

// JoinNames makes a list as the ConfigMap and the pod annotations have them:
// distinct names, sorted as strings, with commas between.
func JoinNames(names []ascend.DeviceName) string {
	items := make([]string, len(names))
	for i, name := range names {
		items[i] = string(name)
	}
	slices.Sort(items)
	return strings.Join(slices.Compact(items), ",")
}

// place is a node's position, with the driver's unsigned IDs read as signed.
type place struct{ superPod, server, rack int32 }

func placeOf(pod *ascend.SuperPod) place {
	if pod == nil {
		return place{unknownPlace, unknownPlace, unknownPlace}
	}
	return place{int32(pod.ID), int32(pod.ServerIndex), int32(pod.RackID)}
}

// encode is for this package's own wire types, all of which can be marshalled.
func encode(value any) string {
	text, err := json.Marshal(value)
	if err != nil {
		panic(fmt.Sprintf("encoding %T: %v", value, err))
	}
	return string(text)
}
