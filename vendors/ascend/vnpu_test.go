package ascend

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
)

func TestPresetVNPUsFollowTheHardware(t *testing.T) {
	t.Parallel()
	const small = res910 + "-1c"
	r := newRig(t, "910").withVolcano()
	one, two := r.chips.AddVNPU(0, "vir01"), r.chips.AddVNPU(0, "vir01")
	r.chips.AddVNPU(0, "vir99_new")
	r.chips.AddVNPU(1, "vir99_new")
	ids := []framework.DeviceID{framework.DeviceID(fmt.Sprint("Ascend910-1c-", one.ID, "-0")), framework.DeviceID(fmt.Sprint("Ascend910-1c-", two.ID, "-0"))}
	equal(t, "vNPUs", idsOf(r.start(small)), ids)
	equal(t, "whole chips", idsOf(r.list(res910, nil)), ids910(2, 3, 4, 5, 6, 7))

	p := r.run("job", nil, taking(small, ids[0]))
	equal(t, "variables", p.grants[0].Allocation.Env, map[string]string{"ASCEND_VISIBLE_DEVICES": fmt.Sprint(one.ID), "ASCEND_RUNTIME_OPTIONS": "VIRTUAL"})
	p.await(keyConfig)
	equal(t, "annotations", sortedKeys(p.annotations()), []string{keyConfig})
	_, err := r.kubelet.Allocate(r.ctx(), small, ids...)
	wantError(t, err, "can use one vNPU")

	// The free vNPU of a chip that is left to its job is withdrawn.
	r.raise(0, codePreSeparate)
	r.awaitUnhealthy(small, ids[1])
	r.chips.Clear(0, codePreSeparate)

	// A chip that cannot be asked at start is not offered whole, and its pod keeps its ID.
	undo := r.chips.Fail(sim.CallPartition, 0, ascend.StatusInternal)
	equal(t, "vNPUs while unknown", r.restart(small).Healthy(), ids[:1])
	equal(t, "whole chips while unknown", idsOf(r.list(res910, nil)), ids910(2, 3, 4, 5, 6, 7))
	undo()

	big := r.chips.AddVNPU(2, "vir16")
	r.list(res910+"-16c", nil)
	r.list(res910, func(l kubelettest.List) bool { return len(l.Devices) == 5 })
	r.chips.RemoveVNPU(2, big.ID)
	must(t, r.kubelet.AwaitGone(r.ctx(), res910+"-16c"))
	r.list(res910, func(l kubelettest.List) bool { return len(l.Devices) == 6 })
	p.end()
	r.rounds(80) // Longer than the grace period of vNPUs that are made on demand.
	equal(t, "destructions", r.chips.Calls(sim.CallDestroyVNPU), 0)
}

func TestVNPUIsSeenAsAChipInItsContainer(t *testing.T) {
	t.Parallel()
	r := newRig(t, "310P")
	r.opts.Inject = InjectNodes
	r.devices("davinci_manager")
	vnpu := r.chips.AddVNPU(0, "vir04_3c_ndvpp")
	const resource = res310P + "-4c.3cpu.ndvpp"
	equal(t, "node", r.allocate(resource, idsOf(r.start(resource))...).DeviceNodes[1],
		framework.DeviceNode{HostPath: fmt.Sprint("/dev/vdavinci", vnpu.ID), ContainerPath: fmt.Sprint("/dev/davinci", vnpu.ID), Permissions: "rw"})
}

func startDynamic(t *testing.T) *rig {
	t.Helper()
	chips, err := sim.Resized("310P", 2)
	must(t, err)
	node, err := sim.FromProfile(chips)
	must(t, err)
	r := newRigOn(t, node).withVolcano()
	r.opts.DynamicVNPU = true
	r.start(resCores)
	return r
}

func cores(text string) annotations { return annotations{string(resCores): text} }

func (r *rig) awaitVNPUs(chip ascend.PhysicalID, count int) {
	r.t.Helper()
	r.eventually(fmt.Sprint(count, " vNPUs"), func() bool { return len(r.chips.VNPUs(chip)) == count })
}

func TestVNPUsAreCreatedForPodsAndDestroyedAfterThem(t *testing.T) {
	t.Parallel()
	r := startDynamic(t)
	equal(t, "resources", sortedKeys(r.kubelet.Lists()), []framework.ResourceName{resCores})
	equal(t, "cores", len(r.kubelet.Lists()[resCores].Healthy()), 16)
	handMade := r.chips.AddVNPU(0, "vir02")

	p := r.run("job", cores("0-vir04_3c"), as(kubelettest.Init, app(resCores, 4)), app(resCores, 4))
	vnpus := r.chips.VNPUs(0)
	equal(t, "vNPUs", len(vnpus), 2)
	equal(t, "variables", p.visible(), fmt.Sprint(vnpus[1].ID, " ", vnpus[1].ID))
	equal(t, "options", p.grants[1].Allocation.Env["ASCEND_RUNTIME_OPTIONS"], "VIRTUAL")
	equal(t, "real devices", p.annotations()[keyReal], fmt.Sprintf("Ascend310P-4c.3cpu-%d-0_%d", vnpus[1].ID, vnpus[1].Group))
	r.awaitPublished(res310P, "Ascend310P-1")

	wantError(t, r.bind("big", cores("0-vir04"), app(resCores, 4)).admit(), "NPUSegmentFailed")
	wantError(t, r.bind("lost", cores("7"), app(resCores, 8)).admit(), "NoNPUResource")
	wantError(t, r.bind("odd", cores("0-vir03"), app(resCores, 3)).admit(), "not a vNPU template")
	undo := r.chips.Fail(sim.CallCreateVNPU, 1, ascend.StatusInternal)
	wantError(t, r.bind("unlucky", cores("1-vir02"), app(resCores, 2)).admit(), "NPUSegmentFailed")
	undo()

	// The next pod comes at once, and needs the same cores.
	p.end()
	r.run("next", cores("0-vir04"), app(resCores, 4)).end()
	r.awaitVNPUs(0, 1)
	r.awaitEvent("VNPUOfUnknownOrigin")
	equal(t, "what is left", r.chips.VNPUs(0), []ascend.VNPU{handMade})
	wantError(t, r.bind("whole", cores("0"), app(resCores, 8)).admit(), "NoNPUResource")
}

func TestWholeChipsByCores(t *testing.T) {
	t.Parallel()
	r := startDynamic(t)
	r.run("small", cores("1-vir01"), app(resCores, 1)).end()
	p := r.run("job", cores("1,0"), as(kubelettest.Init, app(resCores, 16)), app(resCores, 8), app(resCores, 8))
	equal(t, "vNPUs left on a whole chip", r.chips.VNPUs(1), nil)
	env := map[string]string{"ASCEND_VISIBLE_DEVICES": "0,1", "ASCEND_RUNTIME_OPTIONS": "", "LOCAL_RANK": "0,1"}
	for _, name := range strings.Fields("WORLD_SIZE LOCAL_WORLD_SIZE MS_WORKER_NUM MS_LOCAL_WORKER CM_WORKER_SIZE CM_LOCAL_WORKER") {
		env[name] = "2"
	}
	equal(t, "variables", p.grants[0].Allocation.Env, env)
	if got := p.visible(); got != "0,1 0 1" && got != "0,1 1 0" {
		t.Errorf("the containers see %q", got)
	}
}

func TestAFaultyChipsCoresTurnUnhealthy(t *testing.T) {
	t.Parallel()
	r := startDynamic(t)
	r.run("job", cores("1-vir02"), taking(resCores, named("npu-core-", 3, 4)...))
	r.raise(1, codeSeparate)
	want := named("npu-core-", 3, 4, 0, 1, 10, 11, 12, 13)
	r.awaitUnhealthy(resCores, want...)
	r.awaitPublished(res310P+"-Unhealthy", "Ascend310P-1")

	must(t, r.kubelet.SetFaults(kubelettest.Faults{NoPodResources: true}))
	r.awaitLog("HoldersUnknown")
	r.rounds(3)
	r.awaitUnhealthy(resCores, want...)
}

func TestAVNPUStaysUntilItsPodIsConfirmedGone(t *testing.T) {
	t.Parallel()
	for name, doubt := range map[string]func(*rig, *pod) (undo func()){
		"the pod sleeps": func(*rig, *pod) func() { return func() {} },
		"no pod-resources": func(r *rig, p *pod) func() {
			must(r.t, r.kubelet.SetFaults(kubelettest.Faults{NoPodResources: true}))
			r.api.Delete(r.api.Pod(p.Namespace, p.Name))
			return func() { must(r.t, r.kubelet.SetFaults(kubelettest.Faults{})) }
		},
		"an offline edge node restarts": func(r *rig, p *pod) func() {
			r.kubelet.Stop()
			must(r.t, r.kubelet.SetFaults(kubelettest.Faults{HidePods: true}))
			r.api.Delete(r.api.Pod(p.Namespace, p.Name))
			must(r.t, r.kubelet.Restart())
			return func() { must(r.t, r.kubelet.SetFaults(kubelettest.Faults{})) }
		},
		"another plugin made it": func(r *rig, _ *pod) func() {
			r.takeOver(func() {})
			r.list(resCores, nil)
			return func() {}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := startDynamic(t)
			p := r.run("job", cores("0-vir02"), app(resCores, 2))
			undo := doubt(r, p)
			r.rounds(80) // Longer than the grace period.
			equal(t, "vNPUs", len(r.chips.VNPUs(0)), 1)
			undo()
			p.end()
			r.awaitVNPUs(0, 0)
		})
	}
}

func TestNothingIsDestroyedWhileTheStateCannotBeSaved(t *testing.T) {
	t.Parallel()
	r := startDynamic(t)
	must(t, os.Mkdir(r.path("state/state.json.new"), 0o700))
	r.run("job", cores("0-vir02"), app(resCores, 2)).end()
	r.rounds(80)
	equal(t, "vNPUs", len(r.chips.VNPUs(0)), 1)
	must(t, os.Remove(r.path("state/state.json.new")))
	r.awaitVNPUs(0, 0)
}

func TestAVNPUThatNoScanHasSeenIsStillOurs(t *testing.T) {
	t.Parallel()
	r := startDynamic(t)
	undo := r.chips.Fail(sim.CallPartition, 0, ascend.StatusInternal)
	p := r.run("job", cores("0-vir04"), app(resCores, 4))
	equal(t, "real devices", p.annotations()[keyReal], "Ascend310P-4c-100-0_0")
	r.rounds(2)
	p.end()
	r.rounds(5)
	undo()
	r.awaitVNPUs(0, 0)
}

func TestCreationIsTriedAgainOnceLeftoversAreGone(t *testing.T) {
	t.Parallel()
	r := startDynamic(t)
	r.run("old", cores("0-vir01"), app(resCores, 1)).end()
	undo := r.chips.Fail(sim.CallCreateVNPU, 0, ascend.StatusInUse)
	admitted, p := make(chan error), r.bind("new", cores("0-vir02"), app(resCores, 2))
	go func() { admitted <- p.admit() }()
	r.eventually("a refusal", func() bool { return r.chips.Calls(sim.CallCreateVNPU) == 2 })
	r.rounds(1)
	undo()
	must(t, <-admitted)
	equal(t, "vNPUs", len(r.chips.VNPUs(0)), 1)
}

func TestAChipThatIsLeftToItsJobOffersNoMoreCores(t *testing.T) {
	t.Parallel()
	r := startDynamic(t)
	r.run("job", cores("1-vir02"), taking(resCores, named("npu-core-", 0, 1)...))
	r.raise(1, codePreSeparate)
	r.awaitUnhealthy(resCores, named("npu-core-", 10, 11, 12, 13, 14, 15)...)
	wantError(t, r.bind("next", cores("1-vir02"), app(resCores, 2)).admit(), "NoNPUResource")
}

func TestACrashWhileCreatingLeaksNothing(t *testing.T) {
	t.Parallel()
	r := startDynamic(t)
	release := r.chips.Hang(sim.CallCreateVNPU, 0)
	p := r.bind("job", cores("0-vir02"), app(resCores, 2))
	admitted := make(chan error)
	go func() { admitted <- p.admit() }()
	r.eventually("the creation", func() bool { return r.chips.Calls(sim.CallCreateVNPU) == 1 })
	saved, err := os.ReadFile(r.path("state/state.json"))
	must(t, err)
	release()
	must(t, <-admitted)

	// Had the plugin died then, the pod would have failed.
	r.halt(resCores)
	p.end()
	r.write("state/state.json", string(saved))
	r.start(resCores)
	r.awaitVNPUs(0, 0)
}
