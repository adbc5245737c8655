package mindcluster_test

import (
	"encoding/json"
	"maps"
	"net/netip"
	"strings"
	"testing"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/ascend/mindcluster"
)

type pairs = map[string]string

// nodeOf has count chips like first, with consecutive IDs and addresses.
func nodeOf(family ascend.Family, count int, first ascend.Chip) mindcluster.Node {
	n := mindcluster.Node{Inventory: ascend.Inventory{Family: family}, Names: ascend.NamesOf(family), Devices: map[ascend.DeviceName]ascend.PhysicalID{}}
	for chip := first; len(n.Devices) < count; chip.Physical, chip.Logic, chip.IP = chip.Physical+1, chip.Logic+1, chip.IP.Next() {
		n.Inventory.Chips, n.Devices[n.Names.Chip(chip.Physical)] = append(n.Inventory.Chips, chip), chip.Physical
	}
	return n
}

func eight910B(firstIP string) mindcluster.Node {
	return nodeOf(ascend.Family910B, 8, ascend.Chip{Name: "910B3", Cores: 20, HBM: 65536, Board: 0x30, IP: netip.MustParseAddr(firstIP)})
}

func patched(m mindcluster.NodeMetadata, labels, annotations pairs) (newLabels, newAnnotations pairs) {
	apply := func(old pairs, patch map[string]*string) pairs {
		result := pairs{}
		maps.Copy(result, old)
		for key, value := range patch {
			if delete(result, key); value != nil {
				result[key] = *value
			}
		}
		return result
	}
	labelPatch, annotationPatch := m.Patch(labels, annotations)
	return apply(labels, labelPatch), apply(annotations, annotationPatch)
}

func TestNodeMatchesTheObservedOne(t *testing.T) {
	var node struct {
		Before, After struct{ Labels, Annotations pairs }
	}
	observed(t, "node.json", &node)
	labels, annotations := patched(eight910B("198.51.100.10").Metadata(), node.Before.Labels, node.Before.Annotations)
	equal(t, "labels", labels, node.After.Labels)
	equal(t, "annotations", annotations, node.After.Annotations)
}

func TestLabels(t *testing.T) {
	const name, memory = "node.kubernetes.io/npu.chip.name", "mind-cluster/npu-chip-memory"
	place := &ascend.SuperPod{ID: 7, ServerIndex: 1, RackID: 2}
	renamed := nodeOf(ascend.Family910, 1, ascend.Chip{Cores: 32})
	renamed.Names.Prefix, renamed.Stowing, renamed.Inventory.DriverVersion = "xpu-", &health.Stowing{Chips: health.Hold{Back: chips{0, 3}}}, "25.0.rc1"
	for what, c := range map[string]struct {
		node       mindcluster.Node
		have, want pairs
	}{
		"cores unknown": {node: nodeOf(ascend.Family310B, 1, ascend.Chip{Name: "310B1"}), want: pairs{name: "310B1"}},
		"error code for cores": {
			nodeOf(ascend.Family310B, 1, ascend.Chip{Cores: 1}), pairs{"servertype": "Ascend310B-8255"}, pairs{"servertype": "Ascend310B-1"},
		},
		"bad name": {node: nodeOf(ascend.Family310B, 1, ascend.Chip{Name: " 310 B/\xff" + strings.Repeat("x", 56) + "..x"}), want: pairs{name: "310-B-" + strings.Repeat("x", 56)}},
		"operator's values": {
			nodeOf(ascend.Family310P, 2, ascend.Chip{Cores: 8, HBM: 1, Product: ascend.Product300IDuo}), pairs{"servertype": "soc", "accelerator": "mine"},
			pairs{"servertype": "soc", "accelerator": "mine", "infer-card-type": "card-300i-duo"},
		},
		"inference card": {
			nodeOf(ascend.Family910B, 1, ascend.Chip{Board: 0x28, HBM: 33000, SuperPod: place}), pairs{"huawei.com/Ascend910-Recover": "1"},
			pairs{"accelerator": "huawei-Ascend910", "accelerator-type": "card-910b-infer", memory: "32G"},
		},
		"A3": {
			node: nodeOf(ascend.FamilyA3, 1, ascend.Chip{Cores: 24, SuperPod: place}),
			want: pairs{"accelerator": "huawei-Ascend910", "servertype": "Ascend910A3-24", "huawei.com/topotree.superpodid": "7"},
		},
		"A5": {nodeOf(ascend.FamilyA5, 1, ascend.Chip{Cores: 36, SuperPod: place}), pairs{"servertype": "old"}, pairs{
			"accelerator": "huawei-npu", "servertype": "npu-36",
			"huawei.com/topotree.superpodid": "7", "huawei.com/topotree.serverid": "1", "huawei.com/topotree.rackid": "2",
		}},
		"renamed, holding back": {node: renamed, want: pairs{
			"accelerator": "huawei-Ascend910", "servertype": "xpu-32", "huawei.com/driver.version": "25.0.rc1",
			"huawei.com/Ascend910-Recover": "0.3", "huawei.com/Ascend910-NetworkRecover": "",
		}},
	} {
		labels, annotations := patched(c.node.Metadata(), c.have, nil)
		equal(t, what, labels, c.want)
		labelPatch, annotationPatch := c.node.Metadata().Patch(labels, annotations)
		equal(t, what+": size of a second patch", len(labelPatch)+len(annotationPatch), 0)
	}
}

func TestA5AnnotationsKeepTheirShapeWhenAnAddressChanges(t *testing.T) {
	const levels = `[{"level":3,"info":{"ROCE":{"net_layer":3,"net_instance_id":"CLUSTER1","net_type":"CLOS","net_attr":"","rank_addr_list":[{"addr_type":"IPV4","addr":"203.0.113.2","ports":[],"plane_id":"CLUSTER"}]}}}]`
	const none = 0xFFFFFFFF
	node := nodeOf(ascend.FamilyA5, 1, ascend.Chip{Physical: 4, SuperPod: &ascend.SuperPod{ID: none, ServerIndex: none, RackID: none}})
	node.CardType, node.LevelLists = "300I-Atlas350", map[ascend.PhysicalID]json.RawMessage{4: json.RawMessage(levels)}
	_, annotations := patched(node.Metadata(), nil, pairs{"huawei.com/npu-Unhealthy": "legacy"})
	equal(t, "annotations", annotations, pairs{
		"baseDeviceInfos": `{"npu-4":{"DeviceID":0,"IP":"","SuperDeviceID":0,"levelList":` + levels + `}}`,
		"superPodID":      "-1", "serverIndex": "-1", "rackID": "-1", "serverType": "npu", "cardType": "300I-Atlas350",
	})
	equal(t, "leftovers", node.Metadata().DeleteResources, []ascend.Resource{"huawei.com/Ascend910"})
	pod, _ := node.PodConfiguration(mindcluster.Pod{Name: "p", UID: "u", HostIP: netip.MustParseAddr("192.0.2.10"), Chips: chips{4}})
	equal(t, "pod", pod, `{"pod_name":"p","server_id":"u","host_ip":"192.0.2.10","super_pod_id":-1,"devices":[{"device_id":"4","device_ip":"-1","super_device_id":"0","levelList":`+levels+`}],"rack_id":-1,"server_index":"-1","server_ip":"192.0.2.10"}`)

	node.Inventory.Chips[0].IP = netip.MustParseAddr("198.51.100.1")
	equal(t, "with an address", node.Metadata().Annotations["baseDeviceInfos"], strings.Replace(annotations["baseDeviceInfos"], `"IP":""`, `"IP":"198.51.100.1"`, 1))
	node.LevelLists[4] = json.RawMessage("[")
	equal(t, "with broken levels", node.Metadata().Annotations["baseDeviceInfos"], `{"npu-4":{"DeviceID":0,"IP":"198.51.100.1","SuperDeviceID":0}}`)
}

func TestPodConfiguration(t *testing.T) {
	node := eight910B("192.168.100.101")
	got, _ := node.PodConfiguration(mindcluster.Pod{Name: "a", UID: "u", HostIP: netip.MustParseAddr("10.0.0.5"), Chips: chips{5, 4}})
	equal(t, "configuration", got, `{"pod_name":"a","server_id":"u","host_ip":"10.0.0.5","super_pod_id":-2,"devices":[{"device_id":"4","device_ip":"192.168.100.105","super_device_id":"0"},{"device_id":"5","device_ip":"192.168.100.106","super_device_id":"0"}],"rack_id":0,"server_index":"-2","server_ip":"10.0.0.5"}`)

	duo := nodeOf(ascend.Family310P, 1, ascend.Chip{Product: ascend.Product300IDuo})
	for want, c := range map[string]struct {
		node mindcluster.Node
		pod  mindcluster.Pod
	}{
		`[{"device_id":"1","device_ip":"127.0.0.1"}]`:                  {node, mindcluster.Pod{Chips: chips{1}, StaticVNPU: true}},
		`[{"device_id":"1","device_ip":"","super_device_id":"0"}]`:     {node, mindcluster.Pod{Chips: chips{1}, NodeLabels: pairs{"server-usage": "infer"}}},
		`[{"device_id":"10","device_ip":"-1","super_device_id":"-2"}]`: {node, mindcluster.Pod{Chips: chips{10}}},
		`[{"device_id":"0","device_ip":"","super_device_id":"0"}]`:     {duo, mindcluster.Pod{Chips: chips{0}}},
		`"rack_id":0,"server_index":"65"`:                              {node: nodeOf(ascend.FamilyA3, 1, ascend.Chip{SuperPod: &ascend.SuperPod{ServerIndex: 65, RackID: 9}})},
		`"server_index":"0"`:                                           {node: nodeOf(ascend.FamilyA3, 1, ascend.Chip{SuperPod: &ascend.SuperPod{}})},
	} {
		if got, _ := c.node.PodConfiguration(c.pod); !strings.Contains(got, want) {
			t.Errorf("%s lacks %s", got, want)
		}
	}
	_, ok := nodeOf(ascend.Family310P, 1, ascend.Chip{}).PodConfiguration(mindcluster.Pod{})
	equal(t, "other 310P nodes have one", ok, false)
	equal(t, "vNPU", mindcluster.InGroup("Ascend310P-2c-100-0", 1), ascend.DeviceName("Ascend310P-2c-100-0_1"))
}

func TestPodsMatchTheObservedOnesButForTheServerIndex(t *testing.T) {
	type pod struct {
		Name, UID   string
		Annotations pairs
	}
	var plain pod
	var volcano struct{ Settled pod }
	observed(t, "pod-plain.json", &plain)
	observed(t, "pod-volcano.json", &volcano)
	node := eight910B("198.51.100.10")
	for want, ids := range map[*pod]chips{&plain: {0, 1}, &volcano.Settled: {4, 5}} {
		got, _ := node.PodConfiguration(mindcluster.Pod{Name: want.Name, UID: want.UID, HostIP: netip.MustParseAddr("192.0.2.1"), Chips: ids})
		equal(t, "configuration", got, strings.Replace(want.Annotations[node.Names.PodConfiguration], "\uFFFD", "-2", 1))
		equal(t, "real", mindcluster.JoinNames(named(ascend.Family910B, ids...)), want.Annotations[mindcluster.RealDevicesAnnotation])
		equal(t, "kubelet's", mindcluster.JoinNames(named(ascend.Family910B, 1, 0)), want.Annotations[mindcluster.KubeletDevicesAnnotation])
	}
	equal(t, "mark", mindcluster.PredicateTimeServed, volcano.Settled.Annotations[mindcluster.PredicateTimeAnnotation])
}

func TestEvents(t *testing.T) {
	chip := ascend.Chip{Address: ascend.Address{Card: 1, Logic: 2}, Physical: 5}
	describe := func(family ascend.Family, notice health.Notice) []any {
		node := nodeOf(family, 1, chip)
		notice.Chip, notice.Time, notice.Code, notice.Level = 5, at(0).UTC(), 0x8C03A000, ascend.RestartNPU
		e := mindcluster.FaultEvent("n1", node.Inventory, node.Names, notice)
		return []any{e.Name("p"), e.Warning, e.Reason, e.Action, e.Message}
	}
	equal(t, "raised", describe(ascend.Family910, health.Notice{Assertion: ascend.Raised}), []any{
		"p.17000000000002", true, "Occur", "RestartNPU",
		"device fault, nodeName:n1, assertion:Occur, cardID:1, deviceID:0, faultCodes:8C03A000, faultLevelName:RestartNPU, alarmRaisedTime:2023-11-14 22:13:20",
	})
	equal(t, "one-off on A5", describe(ascend.FamilyA5, health.Notice{Assertion: ascend.OneOff, Spelling: "08C03A000"}), []any{
		"p.17000000000002", false, "Notice", "RestartNPU",
		"device fault, nodeName:n1, assertion:Notice, logicID:2, faultCodes:08C03A000, faultLevelName:RestartNPU, alarmRaisedTime:2023-11-14 22:13:20",
	})
	released := []health.Escalation{{Code: ascend.CodeLinkDown, Level: ascend.PreSeparateNPU, Time: at(0), Type: health.ByDuration}}
	equal(t, "released", describe(ascend.Family910, health.Notice{Released: released}), []any{
		"p.EventReleaseUpgradeFault.1700000000000", false, "EventReleaseUpgradeFault", "EventReleaseUpgradeFault",
		`{"Ascend910-5":[{"upgrade_time":1700000000000,"fault_code":"81078603","fault_level":"PreSeparateNPU","upgrade_type":"FaultDuration"}]}`,
	})
}

func TestSlowNodeKeysApplyInSortedOrder(t *testing.T) {
	data := pairs{"b": "\uFEFF{\"data\":{\"PerfDumpPath\":\"/b\"}}\r\n", "a": `{"data":{"PerfDumpPath":"/a","PerfDumpConfig":"c"}}`}
	for range 20 {
		env, err := mindcluster.SlowNodeEnv(data)
		equal(t, "variables", []any{env, err}, []any{pairs{"PERF_DUMP_PATH": "/b", "PERF_DUMP_CONFIG": "c"}, nil})
	}
	data["c"] = "{"
	if env, err := mindcluster.SlowNodeEnv(data); env != nil || err == nil || !strings.Contains(err.Error(), `"c"`) {
		t.Errorf("with a broken key: %v, %v", env, err)
	}
}
