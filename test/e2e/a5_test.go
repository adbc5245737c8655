//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/berth/berth/ascend/a5"
	"github.com/berth/berth/ascend/a5/a5test"
)

func TestA5PodGetsItsRankLevels(t *testing.T) {
	const (
		resource = "huawei.com/npu"
		topology = driverDir + "/topo/950/atlas_850_1.json"
	)
	n := newNode(t, "A5-shuffled")
	n.must(a5test.WriteTopology(n.file("/"), a5.Product{Class: a5.ClassSuperPodServer, TopologyPath: topology}))
	n.deploy(daemonSet{})
	n.awaitAllocatable(resource, 8)
	pod := newPod("job", resource, 2)
	n.start(pod)
	n.expect("the topology file", n.shell(pod, "echo $HCCL_TOPO_FILE_PATH"), topology)

	// On an A5, device nodes are numbered by logic ID and all else by physical ID.
	config := n.configuration(pod, "ascend.kubectl.kubernetes.io/ascend-npu-configuration", 2)
	infos, chips := n.baseDeviceInfos(), n.sim.Profile().Chips
	ranked := map[string]json.RawMessage{}
	for _, device := range config.Devices {
		ranked["npu-"+device.ID] = device.LevelList
	}
	addresses := map[string]bool{}
	for _, logic := range n.chipsOf(pod, 2) {
		name := fmt.Sprint("npu-", chips[logic].Physical)
		n.expect("logic ID of "+name, infos[name].DeviceID, logic)
		n.expect("the pod's levels of "+name, string(ranked[name]), string(infos[name].LevelList))

		var levels []struct {
			Level int
			Info  map[string]struct {
				Instance  string                  `json:"net_instance_id"`
				Addresses []struct{ Addr string } `json:"rank_addr_list"`
			}
		}
		n.must(json.Unmarshal(infos[name].LevelList, &levels))
		var got []string
		for _, level := range levels {
			for kind, info := range level.Info {
				got = append(got, fmt.Sprint(level.Level, " ", kind, " ", info.Instance))
				if len(info.Addresses) == 0 || addresses[info.Addresses[0].Addr] {
					t.Fatalf("level %d of %s has no address of its own: %s", level.Level, name, infos[name].LevelList)
				}
				addresses[info.Addresses[0].Addr] = true
			}
		}
		n.expect("levels of "+name, got, []string{"0 UB 7_2", "1 UB 7", "2 UBOE CLUSTER1"})
	}
}
