package a5_test

import (
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/a5"
	"github.com/berth/berth/ascend/dpu"
	"github.com/berth/berth/ascend/mindcluster"
)

func (r *rig) published() mindcluster.Node {
	state, names := r.node.Update(r.Input), ascend.NamesOf(ascend.FamilyA5)
	return mindcluster.Node{
		Inventory: r.Inventory, Names: names, LevelLists: state.Levels, CardType: string(state.Product.Card),
		Devices: map[ascend.DeviceName]ascend.PhysicalID{names.Chip(r.chip.Physical): r.chip.Physical},
	}
}

func TestOneChipCardAnnotations(t *testing.T) {
	r := newRig(t, a5.LayoutV260, 0x68, 0)
	r.chip.Board, r.chip.Physical = 0x1B, 4
	r.chip.SuperPod = &ascend.SuperPod{ID: none, RackID: none, ServerIndex: none}
	for name, text := range map[string]string{
		dpu.ConfigPath:                       `{"configList":[{"busType":"ub","selectors":{"vendor":["0x10b5"]}}]}`,
		"sys/class/net/enps2/device/vendor":  "0x10b5",
		"sys/class/net/enps2/device/device":  "0x1825",
		"sys/class/net/enps2/device/slot_id": "2",
	} {
		path := filepath.Join(r.root, name)
		must(t, os.MkdirAll(filepath.Dir(path), 0o755))
		must(t, os.WriteFile(path, []byte(text), 0o644))
	}
	r.RoCE = dpu.New(dpu.Config{Root: r.root, Addresses: func(string) ([]netip.Addr, error) {
		return []netip.Addr{netip.MustParseAddr("203.0.113.2")}, nil
	}}).Update(r.Inventory, time.Now()).RoCE

	node := r.published()
	annotations := node.Metadata().Annotations
	pod, _ := node.PodConfiguration(mindcluster.Pod{Name: "p", UID: "u", HostIP: r.NodeIP, Chips: []ascend.PhysicalID{4}})
	const levels = `"levelList":[{"level":3,"info":{"ROCE":{"net_layer":3,"net_instance_id":"CLUSTER1","net_type":"CLOS","net_attr":"",` +
		`"rank_addr_list":[{"addr_type":"IPV4","addr":"203.0.113.2","ports":[],"plane_id":"CLUSTER"}]}}}]`
	want := []string{
		"300I-Atlas350",
		`{"npu-4":{"DeviceID":0,"IP":"","SuperDeviceID":0,` + levels + `}}`,
		`{"pod_name":"p","server_id":"u","host_ip":"192.0.2.10","super_pod_id":-1,` +
			`"devices":[{"device_id":"4","device_ip":"-1","super_device_id":"0",` + levels + `}],` +
			`"rack_id":-1,"server_index":"-1","server_ip":"192.0.2.10"}`,
	}
	if diff := cmp.Diff(want, []string{annotations["cardType"], annotations["baseDeviceInfos"], pod}); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestServerOutsideASuperPodHasNoSuperPodLabel(t *testing.T) {
	r, _ := newServer(t)
	r.chip.SuperPod.ID = none
	metadata := r.published().Metadata()
	if _, labelled := metadata.Labels["huawei.com/topotree.superpodid"]; labelled || metadata.Annotations["superPodID"] != "-1" {
		t.Errorf("got %+v", metadata)
	}
}
