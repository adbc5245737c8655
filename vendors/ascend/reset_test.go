package ascend

import (
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/reset"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/framework/kubelettest"
	"github.com/berth/berth/test/apitest"
)

func resetRig(t *testing.T, profile string) *rig {
	t.Helper()
	r := newRig(t, profile).withAPI()
	r.opts.HotReset, r.opts.RescanDelay, r.opts.beat = true, time.Hour, 20*time.Millisecond
	return r
}

func (r *rig) awaitResets(count int) []sim.Reset {
	r.t.Helper()
	r.eventually("a reset", func() bool { return len(r.chips.Resets()) >= count })
	return r.chips.Resets()
}

// noReset waits for the plugin to give a reason, and for a few more chances.
func (r *rig) noReset(reason string) {
	r.t.Helper()
	r.awaitLog(reason)
	r.rounds(3)
	equal(r.t, "reset calls while "+reason, r.chips.Calls(sim.CallReset), 0)
}

func (r *rig) awaitResetInfo(ok func(reset.Info) bool) {
	r.t.Helper()
	r.eventually("ResetInfo", func() bool {
		var info reset.Info
		return json.Unmarshal([]byte(r.api.Node(nodeName).Annotations["ResetInfo"]), &info) == nil && ok(info)
	})
}

func TestResetWaitsForEveryHolderOfTheGroup(t *testing.T) {
	t.Parallel()
	r := resetRig(t, "910")
	r.start(res910)
	r.run("elsewhere", nil, taking(res910, ids910(0)...))
	neighbour := r.run("neighbour", nil, as(kubelettest.Init, taking(res910, ids910(4)...)), app(res910, 0))
	r.raise(6, codeRestart)
	r.noReset("holds Ascend910-4")
	r.awaitUnhealthy(res910, ids910(6)...)
	equal(t, "withdrawals", r.logs.count("withdrawn for a reset"), 0)

	r.chips.SetProcesses(5, ascend.Process{PID: 4242})
	neighbour.end()
	r.noReset("process 4242")
	undo := r.chips.Fail(sim.CallProcesses, 5, ascend.StatusInternal)
	r.chips.SetProcesses(5)
	r.noReset("internal error")
	must(t, r.kubelet.SetFaults(kubelettest.Faults{NoPodResources: true}))
	r.awaitLog("not certain which chips are held")
	undo()
	r.noReset("not certain which chips are held")

	release := r.chips.Hang(sim.CallReset, sim.AllChips)
	defer release()
	must(t, r.kubelet.SetFaults(kubelettest.Faults{}))
	r.eventually("the call", func() bool { return r.chips.Calls(sim.CallReset) == 1 })
	ring := ids910(4, 5, 6, 7)
	r.awaitUnhealthy(res910, ring...)
	data := r.awaitPublished(res910+"-Recovering", joined(ring))
	equal(t, "lists", []string{data[string(res910)+"-Unhealthy"], data[string(res910)+"-NetworkUnhealthy"]}, []string{joined(ring), joined(ring)})
	equal(t, "entries without a code", strings.Count(data[string(res910)+"-Fault"], `"fault_level":"NormalNPU"`), 7)
	_, err := r.kubelet.Allocate(r.ctx(), res910, ids910(7)...)
	wantError(t, err, "withdrawn for a reset")
	equal(t, "another ring meanwhile", r.run("other", nil, taking(res910, ids910(1)...)).visible(), "1")
	r.raise(2, codeSeparate)
	r.awaitUnhealthy(res910, ids910(2, 4, 5, 6, 7)...)

	release()
	r.awaitUnhealthy(res910, ids910(2)...)
	r.awaitEvent("HotResetComplete")
	r.awaitPublished(res910+"-Recovering", "")
	equal(t, "resets", r.chips.Resets(), []sim.Reset{{Chip: 6, Channel: ascend.InBand, Group: []ascend.PhysicalID{4, 5, 6, 7}}})
}

func TestOnlyCurableFaultsAreReset(t *testing.T) {
	t.Parallel()
	r := resetRig(t, "910B-infer")
	r.opts.ResetDelay = never
	r.chips.AddVNPU(4, "vir05_1c_16g")
	r.raise(0, codeSubHealth)
	r.raise(1, codeSeparate)
	r.raise(2, codeSeparate)
	r.raise(2, codeRestart)
	r.raise(3, codeRequest)
	r.raise(4, codeRestart)
	r.start(res910)
	r.noReset("time to heal by itself")
	r.noReset("has vNPUs")
	equal(t, "unhealthy", unhealthy(r.kubelet.Lists()[res910]), ids910(1, 2, 3))
	r.raise(5, codeRestart) // On a 910B that one needs no delay.
	equal(t, "group", r.awaitResets(1)[0].Group, []ascend.PhysicalID{5})
}

func TestResetIsCalledOffWhenAPodIsBookedMeanwhile(t *testing.T) {
	t.Parallel()
	r := resetRig(t, "910B")
	r.opts.Volcano = true
	r.start(res910)
	r.awaitPublished(res910+"-Unhealthy", "")
	writing, proceed := make(chan struct{}, 100), make(chan struct{})
	r.api.Intercept(func(request apitest.Request) error {
		if strings.Contains(request.Body, `Recovering\":\"Ascend910-0`) {
			writing <- struct{}{}
			<-proceed
		}
		return nil
	})
	r.raise(1, codeRestart)
	<-writing
	r.rounds(3)
	equal(t, "reset calls before the scheduler is told", r.chips.Calls(sim.CallReset), 0)
	p := r.bind("job", booking(1, 5), app(res910, 1))
	close(proceed)
	r.noReset("pod default/job")
	r.awaitUnhealthy(res910, ids910(1)...)
	must(t, p.admit())
	p.end()
	r.awaitResets(1)
}

func TestAFaultThatSurvivesIsNotResetAgainAndAgain(t *testing.T) {
	t.Parallel()
	r := resetRig(t, "910B-shuffled")
	r.start(res910)
	r.chips.Raise(3, sim.Fault{Code: codeRestart, SurvivesReset: true})
	r.awaitEvent("HotResetFailed")
	r.awaitResetInfo(func(i reset.Info) bool { return !i.Empty() })
	equal(t, "annotation", r.api.Node(nodeName).Annotations["ResetInfo"],
		`{"ThirdPartyResetDevs":[],"ManualResetDevs":[{"CardId":33,"DeviceId":0,"AssociatedCardId":-1,"PhyID":3,"LogicID":1}]}`)
	r.awaitUnhealthy(res910, ids910(3)...)

	r.awaitSaved("ManualResetDevs")
	r.crash(res910)
	r.start(res910)
	r.rounds(10)
	equal(t, "resets", len(r.chips.Resets()), 1)
	r.takeOver(func() { r.opts.HotReset = false })
	r.awaitSaved("ManualResetDevs")
	r.chips.Clear(3, codeRestart)
	r.awaitResetInfo(reset.Info.Empty)
}

func TestAResetInProgressSurvivesARestart(t *testing.T) {
	t.Parallel()
	r := resetRig(t, "910")
	r.opts.beat = time.Second
	r.start(res910)
	undo := r.chips.Fail(sim.CallBooted, sim.AllChips, ascend.StatusNotReady)
	r.raise(1, codeRestart)
	r.awaitResets(1)
	r.crash(res910)
	r.opts.beat = 200 * time.Millisecond
	equal(t, "unhealthy in the first list", unhealthy(r.start(res910)), ids910(0, 1, 2, 3))
	r.eventually("boot polls", func() bool { return r.chips.Calls(sim.CallBooted) >= 3 })
	undo()
	r.awaitUnhealthy(res910)
	equal(t, "resets", len(r.chips.Resets()), 1)
	for _, event := range r.api.Events() {
		if strings.Contains(event.Message, "40F84E00") {
			t.Errorf("our own reset was taken for a lost card: %s", event.Message)
		}
	}
}

func TestABootThatNeverEndsIsRecorded(t *testing.T) {
	t.Parallel()
	r := resetRig(t, "910B-infer")
	r.opts.beat = time.Millisecond
	r.write("config/faultCustomization.json", `{"GraceTolerance":{"WaitDeviceResetTime":180}}`)
	r.chips.Fail(sim.CallBooted, sim.AllChips, ascend.StatusNotReady)
	r.raise(1, codeRestart)
	r.start(res910)
	r.awaitLog("has not booted after 3m0s")
	r.awaitResetInfo(func(i reset.Info) bool { return len(i.ManualResetDevs) == 1 })
	r.awaitUnhealthy(res910, ids910(1)...)
}

func TestAnA3IsLeftToAThirdPartyAndThenToTheOperator(t *testing.T) {
	t.Parallel()
	r := resetRig(t, "A3")
	r.opts.RescanDelay = 2 * time.Second
	r.chips.Fail(sim.CallReset, sim.AllChips, ascend.StatusResetFailed)
	r.chips.Fail(sim.CallRescan, sim.AllChips, ascend.StatusInternal)
	r.raise(3, codeRestart)
	r.start(res910)
	entry := []reset.Entry{{Card: 1, Slot: 1, Partner: 5, Chip: 3, Logic: 3}}
	r.awaitResetInfo(func(i reset.Info) bool { return slices.Equal(i.ManualResetDevs, entry) })
	equal(t, "four calls in band, one out of band, one rescan", []int{r.chips.Calls(sim.CallReset), r.chips.Calls(sim.CallRescan)}, []int{5, 1})
	if !slices.ContainsFunc(apitest.Versions[*corev1.Node](r.api, nodeName), func(n *corev1.Node) bool {
		return n.Annotations["ResetInfo"] == reset.Info{ThirdPartyResetDevs: entry}.String()
	}) {
		t.Error("the chip was never listed for a third party")
	}
	r.awaitUnhealthy(res910, ids910(3)...)
}

func TestNoResetWithoutAStateFile(t *testing.T) {
	t.Parallel()
	for _, text := range []string{`{"version":2}`, `{"version":1,"sta`} {
		r := resetRig(t, "910B")
		r.write("state/state.json", text)
		r.raise(1, codeRestart)
		r.start(res910)
		r.noReset("The reset has to wait")
		r.awaitUnhealthy(res910, ids910(1)...)
		r.halt(res910)
		must(t, os.RemoveAll(r.path("state")))
		r.start(res910)
		r.awaitResets(1)
	}
}

func TestARebootEndsAResetInProgress(t *testing.T) {
	t.Parallel()
	r := resetRig(t, "910")
	r.write("state/state.json", `{"version":1,"state":{"bootID":"earlier","resets":{"running":{"faulty":[1],"members":[0,1,2,3]}}}}`)
	equal(t, "unhealthy in the first list", unhealthy(r.start(res910)), nil)
}

func TestNoResetUntilTheKubeletHasBeenTold(t *testing.T) {
	t.Parallel()
	r := resetRig(t, "910")
	r.start(res910)
	must(t, r.kubelet.SetFaults(kubelettest.Faults{RefuseRegister: true}))
	must(t, r.kubelet.CloseStream(res910))
	r.raise(1, codeRestart)
	r.noReset("withdrawn for a reset")
	must(t, r.kubelet.SetFaults(kubelettest.Faults{}))
	r.awaitResets(1)
}
