package ascend

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
)

func TestEveryFamilyServesItsChips(t *testing.T) {
	t.Parallel()
	const topo = "/usr/local/Ascend/driver/topo/950/"
	for _, tc := range []struct {
		profile  string
		resource framework.ResourceName
		count    int
		// number is what the driver calls the chip with physical ID 0.
		number, key, value string
	}{
		{"310", "huawei.com/Ascend310", 4, "0", "", ""},
		{"310B", "huawei.com/Ascend310", 1, "0", "ASCEND_ALLOW_LINK", "True"},
		{"310P", res310P, 4, "0", "", ""},
		{"300I-Duo", res310P, 4, "0", "", ""},
		{"910", res910, 8, "0", "", ""},
		{"910B", res910, 8, "0", "", ""},
		{"910B-16", res910, 16, "0", "", ""},
		{"910B-shuffled", res910, 8, "0", "", ""},
		{"A3", res910, 16, "0", "", ""},
		{"A5-card", resA5, 4, "0", "HCCL_TOPO_FILE_PATH", topo + "atlas_350_1.json"},
		{"A5-pod", resA5, 8, "0", "HCCL_TOPO_FILE_PATH", topo + "atlas_950_1.json"},
		{"A5-shuffled", resA5, 8, "6", "HCCL_TOPO_FILE_PATH", topo + "atlas_850_1.json"},
	} {
		t.Run(tc.profile, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, tc.profile)
			list := r.start(tc.resource)
			prefix := strings.TrimPrefix(string(tc.resource), "huawei.com/") + "-"
			var want []framework.DeviceID
			for _, chip := range r.chips.Profile().Chips {
				want = append(want, named(prefix, int(chip.Physical))...)
			}
			equal(t, "healthy IDs", list.Healthy(), want)
			equal(t, "count", len(want), tc.count)
			env := map[string]string{"ASCEND_VISIBLE_DEVICES": tc.number, "ASCEND_RUNTIME_OPTIONS": ""}
			if tc.key != "" {
				env[tc.key] = tc.value
			}
			equal(t, "allocation", r.allocate(tc.resource, named(prefix, 0)...), framework.Allocation{Env: env})
		})
	}
}

func TestAnswersAreThoseOfMindCluster(t *testing.T) {
	t.Parallel()
	for file, runtime := range map[string]bool{"allocate-ascend-docker.json": true, "allocate-device-nodes.json": false} {
		t.Run(file, func(t *testing.T) {
			observed := sample[struct {
				Allocate []struct {
					Request []string
					Reply   json.RawMessage
				}
			}](t, file)
			first := sample[struct {
				Resource framework.ResourceName
				List     struct{ Devices []struct{ ID, Health string } } `json:"first_list"`
			}](t, "list-and-watch.json")
			r := newRig(t, "910B")
			r.opts.AscendRuntime = runtime
			r.devices("davinci_manager", "hisi_hdc", "devmm_svm")

			var want []framework.Device
			for _, device := range first.List.Devices {
				want = append(want, framework.Device{ID: framework.DeviceID(device.ID), Healthy: device.Health == "Healthy"})
			}
			equal(t, "first list", r.start(first.Resource).Devices, want)
			client, err := r.kubelet.Client(res910)
			must(t, err)
			for _, call := range observed.Allocate {
				reply := &pluginapi.AllocateResponse{}
				must(t, protojson.Unmarshal(call.Reply, reply))
				got, err := client.Allocate(r.ctx(), &pluginapi.AllocateRequest{ContainerRequests: []*pluginapi.ContainerAllocateRequest{{DevicesIds: call.Request}}})
				if err != nil || !proto.Equal(got, reply) {
					t.Errorf("Allocate(%v) = %v, %v; want %v", call.Request, got, err, reply)
				}
			}
			equal(t, "calls in the sample", len(observed.Allocate), 2)
		})
	}
}

func TestBadRequestsAndFaultyChipsAreRefused(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B")
	r.raise(3, codeSeparate)
	r.start(res910)
	for _, ids := range [][]framework.DeviceID{nil, ids910(0, 0), {"no-such-device"}, ids910(make([]int, 10000)...)} {
		if _, err := r.kubelet.Allocate(r.ctx(), res910, ids...); status.Code(err) != codes.InvalidArgument {
			t.Errorf("Allocate of %d IDs: %v", len(ids), err)
		}
	}
	_, err := r.kubelet.Allocate(r.ctx(), res910, ids910(2, 3)...)
	wantError(t, err, "Ascend910-3 takes no new pods")
	wantError(t, err, "A0000004")
}

func TestNumbersAscend(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B-16")
	r.start(res910)
	equal(t, "variable", visible(r.allocate(res910, ids910(10, 4, 3)...)), "3,4,10")

	r = newRig(t, "A5-shuffled") // Physical 0, 1 and 2 are logic 6, 7 and 0.
	r.opts.Inject = InjectNodes
	r.devices("davinci_manager", "ummu/b", "ummu/a", "uburma/z", "uburma/folder/x")
	r.start(resA5)
	allocation := r.allocate(resA5, named("npu-", 1, 0, 2)...)
	equal(t, "nodes", hostPaths(allocation), "davinci_manager davinci0 davinci6 davinci7 uburma/z ummu/a ummu/b")
	equal(t, "variables", sortedKeys(allocation.Env), []string{"HCCL_TOPO_FILE_PATH"})
}

func TestManagementNodes(t *testing.T) {
	t.Parallel()
	const soc = "vpc vdec sys spi_smbus user_config ts_aisle svm0 log_drv memory_bandwidth upgrade"
	for _, tc := range []struct {
		name, profile string
		fd            bool
		id            framework.DeviceID
		present, want string
	}{
		{"server", "910B", false, "Ascend910-1", "davinci_manager dvpp_cmdlist hisi_hdc svm0", "davinci_manager hisi_hdc dvpp_cmdlist davinci1"},
		{"310B", "310B", false, "Ascend310-0", "davinci_manager davinci_manager_docker svm0 pngd", "davinci_manager_docker pngd svm0 davinci0"},
		{"edge 310B has each once", "310B", true, "davinci-mini-0", "davinci_manager svm0 pngd upgrade", "davinci_manager svm0 upgrade pngd davinci0"},
		{"SoC", "200I-SoC", false, "Ascend310P-0", "davinci_manager xsmem_dev " + soc, "davinci_manager " + soc + " xsmem_dev davinci0"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, tc.profile)
			// The SoC gets device nodes even under the Ascend runtime.
			r.opts.AscendRuntime, r.opts.FusionDirector = tc.name == "SoC", tc.fd
			r.refused("/dev/davinci_manager")
			r.devices(strings.Fields(tc.present)...)
			resource := framework.ResourceName("huawei.com/" + tc.id[:len(tc.id)-2])
			r.start(resource)
			allocation := r.allocate(resource, tc.id)
			equal(t, "nodes", hostPaths(allocation), tc.want)
			equal(t, "first in the container", allocation.DeviceNodes[0].ContainerPath, "/dev/davinci_manager")
			equal(t, "variables", allocation.Env, nil)
		})
	}
}

func TestDriverFilesComeByMountsOrCDI(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B")
	r.devices("davinci_manager")
	r.write("host/usr/local/Ascend/driver/lib64/libx.so", "")
	r.write("host/etc/hccn.conf", "")
	r.chips.AddVNPU(5, "vir05_1c_16g")
	r.opts.Inject, r.opts.MountDriver = InjectNodes, true
	r.start(res910)
	equal(t, "mounts", r.allocate(res910, ids910(1)...).Mounts, []framework.Mount{
		{HostPath: "/usr/local/Ascend/driver/lib64", ContainerPath: "/usr/local/Ascend/driver/lib64", ReadOnly: true},
		{HostPath: "/etc/hccn.conf", ContainerPath: "/etc/hccn.conf", ReadOnly: true},
	})

	r.opts.Inject = InjectCDI
	r.chips.Hide(7)
	r.restart(res910)
	equal(t, "allocation", r.allocate(res910, ids910(2, 1)...), framework.Allocation{CDIDevices: []framework.CDIName{"huawei.com/ascend=chip1", "huawei.com/ascend=chip2"}})
	spec := func() string {
		text, _ := os.ReadFile(r.path("cdi/huawei.com-ascend.json"))
		return string(text)
	}
	must(t, os.Remove(r.path("cdi/huawei.com-ascend.json")))
	r.chips.Reveal(7)
	r.eventually("the spec to return, with the late chip", func() bool { return strings.Contains(spec(), "/dev/davinci7") })
	r.stop()
	for _, path := range []string{"/dev/davinci_manager", "/dev/davinci1", "/dev/vdavinci1", "/etc/hccn.conf"} {
		if !strings.Contains(spec(), path) {
			t.Errorf("the spec that outlives the plugin lacks %s:\n%s", path, spec())
		}
	}
}

func TestMixedCardsHaveAResourceEach(t *testing.T) {
	t.Parallel()
	r := newRig(t, "310P-mixed")
	r.opts.MixedInsert = true
	r.devices("davinci_manager")
	r.launch()
	for i, model := range []string{"V", "VPro", "IPro"} {
		resource, id := res310P+framework.ResourceName("-"+model), named("Ascend310P-"+model+"-", i)
		equal(t, "IDs", r.list(resource, nil).Healthy(), id)
		equal(t, "nodes", hostPaths(r.allocate(resource, id...)), fmt.Sprint("davinci_manager davinci", i))
	}
	equal(t, "resources", len(r.kubelet.Lists()), 3)
}

func TestModesThatTheHardwareLacksAreRefused(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		profile, want string
		set           func(*rig)
	}{
		{"300I-Duo", "-use310PMixedInsert needs", func(r *rig) { r.opts.MixedInsert = true }},
		{"910B", "-use310PMixedInsert needs", func(r *rig) { r.opts.MixedInsert = true }},
		{"910", "-presetVirtualDevice=false needs", func(r *rig) { r.opts.DynamicVNPU = true }},
		{"300I-Duo", "-presetVirtualDevice=false needs", func(r *rig) { r.opts.DynamicVNPU = true }},
		{"310P", "does not tell how many", func(r *rig) {
			profile := r.chips.Profile()
			for i := range profile.Chips {
				profile.Chips[i].Cores = 0
			}
			r.chips, _ = sim.FromProfile(profile)
			r.opts.DynamicVNPU = true
		}},
		{"310P", "-softShareDevConfigDir needs", func(r *rig) { r.opts.Shares, r.opts.SoftShareDir = 100, "/share" }},
		{"310P", "Volcano does not book its shares", func(r *rig) { r.opts.Shares, r.opts.Volcano = 2, true }},
		{"310P", "split into vNPUs", func(r *rig) { r.opts.Shares = 2; r.chips.AddVNPU(1, "vir02") }},
		{"910B", "-volcanoType needs the API server", func(r *rig) { r.opts.Volcano = true }},
	} {
		r := newRig(t, tc.profile)
		tc.set(r)
		r.refused(tc.want)
	}
}

func TestAllocateNeedsNoDriver(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B")
	r.start(res910)
	before := r.chips.Calls(sim.CallHealth)
	release := r.chips.Hang(sim.CallHealth, sim.AllChips)
	defer release()
	r.eventually("a call to hang", func() bool { return r.chips.Calls(sim.CallHealth) > before })
	for i := range 8 {
		equal(t, "variable", visible(r.allocate(res910, ids910(i)...)), fmt.Sprint(i))
	}

	r.awaitLog("DriverStuck")
	calls := r.chips.Calls()
	equal(t, "variable", visible(r.allocate(res910, ids910(1, 2)...)), "1,2")
	must(t, r.kubelet.Restart())
	equal(t, "unhealthy while stuck", unhealthy(r.list(res910, nil)), nil)
	r.raise(5, codeSeparate)
	r.awaitUnhealthy(res910, ids910(5)...)
	equal(t, "driver calls", r.chips.Calls(), calls)

	release()
	r.chips.Clear(5, codeSeparate)
	r.awaitUnhealthy(res910)
}

func TestLateChipsAndFailingQueries(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B")
	notReady := r.chips.Fail(sim.CallInit, sim.AllChips, ascend.StatusNotReady)
	r.chips.Hide(7)
	undo := []func(){
		r.chips.Fail(sim.CallPhysicalID, 0, ascend.StatusInternal),
		r.chips.Fail(sim.CallChipInfo, 1, ascend.StatusInternal),
		r.chips.Fail(sim.CallPartition, 2, ascend.StatusInternal),
		r.chips.Fail(sim.CallFaultCodes, 3, ascend.StatusInternal),
		r.chips.Fail(sim.CallHealth, 3, ascend.StatusInternal),
	}
	r.launch()
	r.awaitLog("Waiting for the driver")
	notReady()
	first := r.list(res910, nil)
	equal(t, "healthy", first.Healthy(), ids910(1, 4, 5, 6))
	equal(t, "unhealthy", unhealthy(first), ids910(2, 3))
	equal(t, "variable", visible(r.allocate(res910, ids910(4)...)), "4")

	r.raise(7, codeSeparate)
	r.chips.Reveal(7)
	equal(t, "a late chip's first health", unhealthy(r.list(res910, func(l kubelettest.List) bool { return len(l.Devices) == 7 })), ids910(2, 3, 7))
	for _, undo := range undo {
		undo()
	}
	r.list(res910, func(l kubelettest.List) bool { return len(l.Healthy()) == 7 })

	// What has been read once is not lost to a later failure.
	serial := r.kubelet.Lists()[res910].Serial
	defer r.chips.Fail(sim.CallPartition, sim.AllChips, ascend.StatusInternal)()
	defer r.chips.Fail(sim.CallFaultCodes, sim.AllChips, ascend.StatusInternal)()
	defer r.chips.Fail(sim.CallHealth, sim.AllChips, ascend.StatusTimeout)()
	r.rounds(3)
	equal(t, "lists sent", r.kubelet.Lists()[res910].Serial, serial)
}

func TestAPodKeepsItsIDIfItsChipCannotBeReadAtStart(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B")
	r.start(res910)
	p := r.run("job", nil, as(kubelettest.Init, taking(res910, ids910(3)...)), taking(res910, ids910(3)...))
	r.chips.Fail(sim.CallPhysicalID, 3, ascend.StatusInternal)
	r.restart(res910)
	must(t, r.kubelet.Restart())
	r.list(res910, nil)
	equal(t, "killed", r.kubelet.Readmit(), nil)
	r.rounds(5)
	p.end()
	r.list(res910, func(l kubelettest.List) bool { return len(l.Devices) == 7 })
}

func TestDriverThatNeverComesUpEndsTheStart(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B")
	r.chips.Fail(sim.CallInit, sim.AllChips, ascend.StatusNotReady)
	r.opts.StartTimeout = 10 * time.Millisecond
	r.refused("not ready")
}

func TestAnOlderPluginIsWaitedFor(t *testing.T) {
	t.Parallel()
	r := newRig(t, "A3").withAPI()
	older, err := net.Listen("unix", r.path("plugins/Ascend910.sock"))
	must(t, err)
	defer older.Close()
	r.launch()
	// It is probed again and again.
	for range 2 {
		conn, err := older.Accept()
		must(t, err)
		must(t, conn.Close())
	}
	equal(t, "registrations, driver calls and requests", len(r.kubelet.Registrations())+r.chips.Calls()+len(r.api.Requests()), 0)
	must(t, older.Close())
	r.list(res910, nil)
}

func TestEverythingStopsIfTheOlderPluginComesBack(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B").withAPI()
	driver, done := r.chips.Attach(), make(chan error, 1)
	defer driver.Close()
	go func() { done <- Run(r.ctx(), driver, r.opts) }()
	r.awaitPublished(res910+"-Unhealthy", "")
	older, err := net.Listen("unix", r.path("plugins/npu-core.sock"))
	must(t, err)
	defer older.Close()
	wantError(t, <-done, "has come back")
}

func TestASecondInstanceWaits(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B")
	r.start(res910)
	ctx, cancel := context.WithCancel(t.Context())
	second, done := r.chips.Attach(), make(chan error)
	defer second.Close()
	go func() { done <- Run(ctx, second, r.opts) }()
	r.awaitLog("Waiting for another instance")
	must(t, r.kubelet.Restart())
	r.list(res910, nil)
	equal(t, "registrations", len(r.kubelet.Registrations()), 2)
	r.stop()
	_, err := r.kubelet.AwaitRegistrations(r.ctx(), 3)
	must(t, err)
	cancel()
	must(t, <-done)
}

func TestKubeletRestartsKillNoPod(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B")
	r.opts.Period = never
	r.start(res910)
	r.run("job", nil, as(kubelettest.Init, taking(res910, ids910(0, 1)...)), app(res910, 1))
	for i := range 5 {
		r.kubelet.Stop()
		r.raise(ascend.PhysicalID(3+i), codeSeparate)
		r.awaitLog(fmt.Sprint("chip=Ascend910-", 3+i))
		must(t, r.kubelet.Restart())
		r.awaitUnhealthy(res910, ids910(3, 4, 5, 6, 7)[:i+1]...)
		equal(t, "killed", r.kubelet.Readmit(), nil)
	}
}

func TestPreferredChips(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910")
	r.start(res910)
	r.run("one", nil, taking(res910, ids910(1)...))
	equal(t, "four take the whole ring", r.run("four", nil, app(res910, 4)).visible(), "4,5,6,7")

	r = newRig(t, "A3")
	r.start(res910)
	r.run("one", nil, taking(res910, ids910(0)...))
	equal(t, "two take one card", r.run("two", nil, app(res910, 2)).visible(), "2,3")
	r.eventually("the die policy", func() bool { return r.chips.Calls(sim.CallSetSingleDie) == 1 })
	equal(t, "single dies", r.chips.SingleDie(), false)
	r.opts.SingleDie = true
	undo := r.chips.Fail(sim.CallSetSingleDie, sim.AllChips, ascend.StatusInternal)
	r.restart(res910)
	r.awaitLog("DriverSetupFailed")
	undo()
	r.eventually("single dies", r.chips.SingleDie)
}

func TestNUMAHintsAreGivenOnlyOnRequestAndNeverForPlaceholders(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B").withAPI()
	r.write("host/sys/devices/system/node/node0/cpulist", "0-47\n")
	r.write("host/sys/devices/system/node/node1/cpulist", "48-95\n")
	equal(t, "by default", r.start(res910).Devices[7].NUMANodes, nil)
	r.opts.NUMAHints = true
	equal(t, "on request", r.restart(res910).Devices[7].NUMANodes, []framework.NUMANode{1})
	r.opts.Volcano = true
	equal(t, "under Volcano", r.restart(res910).Devices[7].NUMANodes, nil)
}

func TestCustomNamesAreUsedEverywhere(t *testing.T) {
	t.Parallel()
	const xpu = "example.com/xpu"
	r := newRig(t, "910B").withVolcano()
	r.write("config/deviceNameCustomization.json",
		`[{"ResourceType":"Ascend910","DevicePublicType":"example.com/xpu","DevicePublicNamePre":"xpu-","PodConfigurationName":"example.com/chips"}]`)
	equal(t, "IDs", idsOf(r.start(xpu)), named("xpu-", 0, 1, 2, 3, 4, 5, 6, 7))
	p := r.run("job", annotations{xpu: "xpu-5"}, taking(xpu, "xpu-0"))
	equal(t, "variable", p.visible(), "5")
	equal(t, "real devices", p.annotations()[keyReal], "xpu-5")
	p.await("example.com/chips")
	r.raise(2, codeSeparate)
	r.awaitPublished(xpu+"-Unhealthy", "xpu-2")
	r.awaitPublished(xpu, "xpu-0,xpu-1,xpu-3,xpu-4,xpu-6,xpu-7")

	r.write("config/deviceNameCustomization.json", `[{"ResourceType":"Ascend910","DevicePublicType":"xpu"}]`)
	r.halt(xpu)
	r.start(res910)
	r.awaitLog("entry 1: DevicePublicType")
}
