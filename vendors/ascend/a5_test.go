package ascend

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/a5"
	"github.com/berth/berth/ascend/a5/a5test"
	"github.com/berth/berth/ascend/sim"
)

func TestRankLevelsAreRecomputedWhenInputsTurnUpLate(t *testing.T) {
	t.Parallel()
	r := newRig(t, "A5-shuffled").withAPI()
	noSuperPod := r.chips.Fail(sim.CallSuperPod, sim.AllChips, ascend.StatusInternal)
	r.start(resA5)
	base := func() string { return r.api.Node(nodeName).Annotations["baseDeviceInfos"] }
	r.eventually("the node's annotations", func() bool { return base() != "" })
	r.awaitEvent("RankTopologyProblem")
	if strings.Contains(base(), "levelList") || !strings.Contains(base(), `"npu-2":{"DeviceID":0,`) {
		t.Errorf("with no super pod known: %s", base())
	}

	noSuperPod()
	must(t, a5test.WriteTopology(r.opts.HostRoot, a5.Product{Class: a5.ClassSuperPodServer, TopologyPath: "/usr/local/Ascend/driver/topo/950/atlas_850_1.json"}))
	r.eventually("all levels", func() bool { return strings.Count(base(), `"net_instance_id":"7_2"`) == 8 })
	defer r.chips.Fail(sim.CallSuperPod, sim.AllChips, ascend.StatusInternal)()
	p := r.run("job", nil, taking(resA5, "npu-6", "npu-5"))
	equal(t, "variables", p.grants[0].Allocation.Env, map[string]string{
		"ASCEND_VISIBLE_DEVICES": "3,4", "ASCEND_RUNTIME_OPTIONS": "", "HCCL_TOPO_FILE_PATH": "/usr/local/Ascend/driver/topo/950/atlas_850_1.json",
	})
	config := p.await("ascend.kubectl.kubernetes.io/ascend-npu-configuration")
	for _, want := range []string{`"device_id":"5"`, `"addr":"000000000000002000100005df00040b"`, `"server_index":"2"`} {
		if !strings.Contains(config, want) {
			t.Errorf("the pod's configuration lacks %s: %s", want, config)
		}
	}

	r.opts.RASDir = r.path("ras")
	must(t, os.MkdirAll(r.path("ras/cluster/super-pod-7"), 0o755))
	r.halt(resA5)
	r.chips, _ = sim.New("A5-shuffled")
	r.start(resA5)
	r.eventually("the copy for diagnosis", func() bool {
		_, err := os.Stat(r.path("ras/cluster/super-pod-7/rack-3/topo_2.json"))
		return err == nil
	})
}

func TestChipsWithoutNetworkAreListedAndWithheldOnRequest(t *testing.T) {
	t.Parallel()
	r := newRig(t, "A5-server").withAPI()
	r.opts.DPUWithdraw = true
	r.write("host/user/mindx-dl/dpu-config/dpu-config.json", `{"configList":[{"busType":"ub","selectors":{"vendor":["0x10b5"]}}]}`)
	r.start(resA5)
	r.awaitEvent("DPUProblem")
	r.run("job", nil, taking(resA5, "npu-4"))

	must(t, os.MkdirAll(r.path("host/sys/class/net"), 0o755))
	for slot, state := range map[int]string{1: "up", 9: "down", 2: "down", 10: "down"} {
		name := fmt.Sprint("berthdpu", slot)
		dir := "host/sys/devices/ub/" + name
		for file, text := range map[string]string{"vendor": "0x10b5", "device": "0x1825", "slot_id": fmt.Sprint(slot), "net/" + name + "/operstate": state} {
			r.write(filepath.Join(dir, file), text+"\n")
		}
		must(t, os.Symlink("../..", r.path(dir+"/net/"+name+"/device")))
		must(t, os.Symlink("../../devices/ub/"+name+"/net/"+name, r.path("host/sys/class/net/"+name)))
	}
	data := r.awaitPublished(resA5+"-DPUUnhealthy", "npu-5,npu-6,npu-7") // The job never had its ports.
	equal(t, "sub-healthy chips", strings.Count(data[string(resA5)+"-Fault"], "DpuSubhealthy"), 5)
	r.awaitUnhealthy(resA5, named("npu-", 5, 6, 7)...)
	r.awaitEvent("DPUDown")
}
