package ascend

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
	"github.com/berth/berth/test/apitest"
)

const twiceSeparates = `{"FaultFrequency":[{"EventId":["A0000005"],"TimeWindow":86400,"Times":2,"FaultHandling":"ManuallySeparateNPU"}]}`

// flap raises a fault on a 910 and clears it, which must leave the chip healthy.
func (r *rig) flap(chip int) {
	r.t.Helper()
	r.raise(ascend.PhysicalID(chip), codeRequest)
	r.awaitUnhealthy(res910, ids910(chip)...)
	r.chips.Clear(ascend.PhysicalID(chip), codeRequest)
	r.awaitUnhealthy(res910)
}

func TestEventsChangeHealthWithoutAPoll(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B-shuffled")
	r.opts.Period = never
	r.raise(1, codeSeparate)
	equal(t, "unhealthy in the first list", unhealthy(r.start(res910)), ids910(1))
	r.raise(2, codeHarmless)
	r.raise(3, codeRestart)
	r.awaitUnhealthy(res910, ids910(1, 3)...)

	// A recovery counts once the driver's list agrees.
	polls := r.chips.Calls(sim.CallFaultCodes)
	r.chips.Emit(3, sim.Fault{Code: codeRestart}, ascend.Recovered)
	r.eventually("repeated polls", func() bool { return r.chips.Calls(sim.CallFaultCodes) >= polls+3 })
	equal(t, "unhealthy", unhealthy(r.kubelet.Lists()[res910]), ids910(1, 3))
	r.chips.Mute(true)
	r.chips.Clear(3, codeRestart)
	r.awaitUnhealthy(res910, ids910(1)...)

	r.raise(4, codeSeparate)
	r.chips.Mute(false)
	r.chips.Overflow()
	r.awaitUnhealthy(res910, ids910(1, 4)...)
}

func TestPollsFindWhatNoEventTells(t *testing.T) {
	t.Parallel()
	for profile, resource := range map[string]framework.ResourceName{"910B": res910, "310P": res310P} {
		t.Run(profile, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, profile)
			must(t, os.Remove(r.path("config/faultCode.json")))
			r.chips.Mute(true)
			ids := idsOf(r.start(resource))
			r.awaitLog("NoFaultTable")
			r.raise(1, 0xB0000001)
			r.chips.Drop(2)
			r.chips.Raise(3, sim.Fault{Code: 0xB0000002, Severity: ascend.SeverityMinor})
			r.awaitUnhealthy(resource, ids[1], ids[2])
			r.chips.Clear(1, 0xB0000001)
			r.chips.Restore(2)
			r.awaitUnhealthy(resource)
		})
	}
}

func TestAFaultThatCanWaitSparesTheRunningJob(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B")
	r.start(res910)
	// Only the init container has chip 1, so pod-resources never shows it.
	job := r.run("job", nil, as(kubelettest.Init, taking(res910, ids910(0, 1)...)), taking(res910, ids910(0)...))
	for chip := range ascend.PhysicalID(3) {
		r.raise(chip, codePreSeparate)
	}
	r.awaitUnhealthy(res910, ids910(2)...)
	_, err := r.kubelet.Allocate(r.ctx(), res910, ids910(0)...)
	wantError(t, err, "takes no new pods")

	// Neither a lost state file nor a kubelet that has not found its pods frees them.
	r.halt(res910)
	must(t, os.RemoveAll(r.path("state")))
	must(t, r.kubelet.SetFaults(kubelettest.Faults{HidePods: true}))
	must(t, r.kubelet.Restart())
	equal(t, "unhealthy", unhealthy(r.start(res910)), ids910(2))
	r.rounds(5)
	equal(t, "killed", r.kubelet.Readmit(), nil)

	must(t, r.kubelet.SetFaults(kubelettest.Faults{}))
	r.awaitSaved(`"shown":true`)
	job.end()
	r.awaitUnhealthy(res910, ids910(0, 2)...)
	r.run("next", nil, taking(res910, ids910(7)...)) // The kubelet cleans its checkpoint.
	r.awaitUnhealthy(res910, ids910(0, 1, 2)...)
}

func TestPublishedObjectsAreThoseOfMindCluster(t *testing.T) {
	t.Parallel()
	timeless := func(data map[string]string) map[string]string {
		data = flatten(data)
		delete(data, "Description")
		for key, value := range data {
			data[key] = regexp.MustCompile(`(Time|time|CheckCode)(\\?"):"?[0-9a-f]+`).ReplaceAllString(value, "$1$2:0")
		}
		return data
	}
	matches := func(r *rig, file string) {
		want := timeless(sample[corev1.ConfigMap](t, file).Data)
		equal(t, file, timeless(r.awaitPublished(res910, want[string(res910)])), want)
	}
	type observedPod struct {
		UID         string
		Annotations annotations
	}
	podMatches := func(p *pod, want observedPod) {
		text := strings.NewReplacer(want.UID, p.UID, "\uFFFD", "-2").Replace(want.Annotations[keyConfig])
		want.Annotations[keyConfig] = text
		p.await(keyConfig)
		equal(t, "pod annotations", p.annotations(), want.Annotations)
	}

	r := newRig(t, "910B").withAPI()
	r.api.SetRole(apitest.NarrowRole())
	r.start(res910)
	matches(r, "deviceinfo-healthy.json")
	node := sample[struct {
		After struct{ Labels, Annotations map[string]string }
	}](t, "node.json").After
	r.eventually("the node's annotations", func() bool { return len(r.api.Node(nodeName).Annotations) > 0 })
	delete(node.Annotations, "node.alpha.kubernetes.io/ttl")
	delete(node.Labels, "kubernetes.io/hostname")
	node.Labels["huawei.com/driver.version"] = "25.2.0"
	equal(t, "node annotations", r.api.Node(nodeName).Annotations, node.Annotations)
	equal(t, "node labels", r.api.Node(nodeName).Labels, node.Labels)

	r.raise(3, 0x80E18402)
	matches(r, "deviceinfo-one-faulty.json")
	r.chips.Clear(3, 0x80E18402)
	for _, want := range sample[[]corev1.Event](t, "events.json") {
		got := r.awaitEvent(want.Reason)
		describe := func(e *corev1.Event) string {
			message, _, _ := strings.Cut(e.Message, "alarmRaisedTime")
			return fmt.Sprint(e.Type, e.Action, e.Source, e.InvolvedObject.Kind, message)
		}
		equal(t, "Event", describe(got), describe(&want))
	}
	podMatches(r.run("train-0", nil, taking(res910, ids910(0, 1)...)), sample[observedPod](t, "pod-plain.json"))

	r = newRig(t, "910B").withVolcano()
	r.api.SetRole(apitest.NarrowRole())
	r.start(res910)
	r.awaitPublished(res910+"-Unhealthy", "")
	stages := sample[struct{ Scheduled, Settled observedPod }](t, "pod-volcano.json")
	p := r.run("train-0", stages.Scheduled.Annotations, taking(res910, ids910(0, 1)...))
	equal(t, "variables", p.grants[0].Allocation.Env, map[string]string{"ASCEND_VISIBLE_DEVICES": "4,5", "ASCEND_RUNTIME_OPTIONS": ""})
	podMatches(p, stages.Settled)
	matches(r, "deviceinfo-volcano-two-in-use.json")
}

func TestCountsAndSeparationsSurviveCrashesWithNoAPIServer(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B")
	r.write("config/faultCustomization.json", twiceSeparates)
	r.start(res910)
	r.raise(1, codeRequest)
	r.awaitSaved(`"1":`)
	for range 3 {
		r.crash(res910)
		equal(t, "unhealthy", unhealthy(r.start(res910)), ids910(1))
	}
	r.chips.Clear(1, codeRequest)
	r.awaitUnhealthy(res910) // Restarts are no occurrences.

	r.raise(1, codeRequest)
	r.awaitSaved("ManuallySeparateNPU\",\"time")
	r.crash(res910)
	r.chips.Clear(1, codeRequest)
	must(t, os.RemoveAll(r.path("config")))
	equal(t, "unhealthy", unhealthy(r.start(res910)), ids910(1))
	r.rounds(3)
	equal(t, "unhealthy", unhealthy(r.kubelet.Lists()[res910]), ids910(1))
}

func TestOperatorEndsASeparation(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B").withAPI()
	r.putConfigMap("mindx-dl-fault-config", map[string]string{"faultCustomization.json": twiceSeparates})
	r.start(res910)
	r.awaitLog("The fault tables have changed")
	r.flap(2)
	r.raise(2, codeRequest)
	r.chips.Clear(2, codeRequest)
	data := r.awaitPublished("ManuallySeparateNPU", "Ascend910-2")
	equal(t, "unhealthy list", data[string(res910)+"-Unhealthy"], "Ascend910-2")

	// Another plugin's separation is inherited as well as our own.
	r.halt(res910)
	must(t, os.RemoveAll(r.path("state")))
	r.start(res910)
	r.awaitUnhealthy(res910, ids910(2)...)
	r.awaitSaved(`"separated":[2]`)

	r.api.Delete(r.api.ConfigMap("kube-system", deviceInfoName))
	r.awaitPublished("ManuallySeparateNPU", "Ascend910-2")
	apitest.Edit(r.api, "kube-system", deviceInfoName, func(c *corev1.ConfigMap) { c.Data["ManuallySeparateNPU"] = "" })
	r.awaitUnhealthy(res910)
	r.awaitPublished("UpgradeFaultReason", "{}")
	r.awaitEvent("EventReleaseUpgradeFault")
	r.flap(2)
}

func TestOneFaultCountsOnceHoweverManyDevicesTheChipHas(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B")
	r.write("config/faultCustomization.json", twiceSeparates)
	r.chips.AddVNPU(0, "vir05_1c_16g")
	r.chips.AddVNPU(0, "vir05_1c_16g")
	const resource = res910 + "-5c.1cpu.16g"
	ids := idsOf(r.start(resource))
	r.raise(0, codeRequest)
	r.awaitUnhealthy(resource, ids...)
	r.chips.Clear(0, codeRequest)
	r.awaitUnhealthy(resource)
}

func TestTablesReloadAndTheLastGoodOneStays(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B").withAPI()
	r.raise(0, codeHarmless)
	r.raise(1, codeSubHealth)
	equal(t, "unhealthy", unhealthy(r.start(res910)), nil)
	r.write("config/faultCode.json", "\ufeff{\"SeparateNPUCodes\": [\" 0xa0000001\"],\r\n\"SubHealthFaultCodes\": [\"A0000006\"]}")
	r.awaitUnhealthy(res910, ids910(0)...)
	r.write("config/faultCode.json", `{"SeparateNPUCodes": [`)
	if message := r.awaitEvent("FaultTableProblem").Message; !strings.Contains(message, "faultCode.json") {
		t.Errorf("the Event does not name the file: %s", message)
	}
	equal(t, "unhealthy", unhealthy(r.kubelet.Lists()[res910]), ids910(0))

	r.write("config/faultCode.json", faultTable)
	r.putConfigMap("mindx-dl-fault-config", map[string]string{"faultCode.json": `{"NotHandleFaultCodes":["A0000001"],"SeparateNPUCodes":["A0000006"]}`})
	r.awaitUnhealthy(res910, ids910(1)...)
	r.api.SetMode(apitest.Hang)
	equal(t, "unhealthy with the API server away", unhealthy(r.restart(res910)), ids910(1))
	r.api.SetMode(apitest.Up)
}

func TestATakeoverSparesRunningJobsUntilTheClustersTableIsRead(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B").withAPI()
	r.start(res910)
	r.run("job", nil, taking(res910, ids910(0, 1, 2)...))
	r.takeOver(func() {
		must(t, os.RemoveAll(r.path("config")))
		r.putConfigMap("mindx-dl-fault-config", map[string]string{"faultCode.json": faultTable})
		r.api.SetMode(apitest.Refuse)
		r.raise(0, codeHarmless)
		r.raise(1, codeSeparate)
		r.raise(3, codeHarmless)
	})
	equal(t, "unhealthy in the first list", unhealthy(r.list(res910, nil)), ids910(3))
	r.raise(2, codeSeparate)
	r.awaitUnhealthy(res910, ids910(2, 3)...)
	r.api.SetMode(apitest.Up)
	r.awaitUnhealthy(res910, ids910(1, 2)...)
}

func TestMissingTableIsAnnounced(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B").withAPI()
	must(t, os.Remove(r.path("config/faultCode.json")))
	r.start(res910)
	r.awaitEvent("NoFaultTable")
	job := r.run("job", nil, taking(res910, ids910(0)...))
	for chip := range ascend.PhysicalID(2) {
		r.chips.Raise(chip, sim.Fault{Code: 0xB0000001, Severity: ascend.SeverityMajor})
	}
	r.awaitUnhealthy(res910, ids910(1)...)
	r.awaitPublished(res910+"-Recovering", "Ascend910-0")
	job.end()
	r.awaitUnhealthy(res910, ids910(0, 1)...)
	r.awaitPublished(res910+"-Unhealthy", "Ascend910-0,Ascend910-1")
}

func TestUnusableStateNeverStopsServing(t *testing.T) {
	t.Parallel()
	for name, text := range map[string]string{"damaged": `{"version":1,"sta`, "newer": `{"version":99}`} {
		r := newRig(t, "910B").withAPI()
		r.write("state/state.json", text)
		r.start(res910)
		r.awaitEvent("StateNotLoaded")
		r.flap(1)
		r.stop()
		paths, _ := filepath.Glob(r.path("state/state.json*"))
		if kept, _ := os.ReadFile(paths[len(paths)-1]); string(kept) != text {
			t.Errorf("%s: %v do not keep the file", name, paths)
		}
	}
	r := newRig(t, "910B").withAPI()
	r.write("state", "a file where the folder should be")
	r.start(res910)
	r.awaitEvent("StateNotSaved")
	r.flap(1)
}

func TestRecoveredChipsCanWaitForTheOperator(t *testing.T) {
	t.Parallel()
	const label, others = string(res910) + "-Recover", "Ascend910-0,Ascend910-1,Ascend910-2,Ascend910-3,Ascend910-4,Ascend910-5,Ascend910-6"
	r := newRig(t, "910B").withAPI()
	r.opts.HoldRecovered = true
	r.start(res910)
	r.flap(7)
	r.eventually("the label", func() bool { return r.api.Node(nodeName).Labels[label] == "7" })
	r.awaitSaved(`"seen":[7]`)
	r.restart(res910)
	r.raise(0, codeHarmless)
	r.eventually("a new write", func() bool { return strings.Contains(r.published()[string(res910)+"-Fault"], "A0000001") })
	equal(t, "free", r.published()[string(res910)], others)
	apitest.Edit(r.api, "", nodeName, func(n *corev1.Node) { delete(n.Labels, label) })
	r.awaitPublished(res910, others+",Ascend910-7")
}

func TestDownLinksLeaveChipsAllocatable(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B").withAPI()
	r.opts.LinkDownTimeout = time.Second
	r.write("host/usr/local/Ascend/driver/tools/hccn_tool", "#!/bin/sh\ncase $2 in 0) echo link status: UP;; 1) exit 1;; *) echo link status: DOWN;; esac\n")
	r.start(res910)
	data := r.awaitPublished(res910+"-NetworkUnhealthy", joined(ids910(2, 3, 4, 5, 6, 7)))
	equal(t, "free", data[string(res910)], joined(ids910(0, 1, 2, 3, 4, 5, 6, 7)))
	equal(t, "unhealthy", unhealthy(r.kubelet.Lists()[res910]), nil)
}

func TestSwitchFaultsOutlastFailedPolls(t *testing.T) {
	t.Parallel()
	r := newRig(t, "A3").withAPI()
	r.write("config/SwitchFaultCode.json", `{"SeparateFaultCodes":["[0x00f103b0,155907,na,na]"]}`)
	status := func() string {
		var info struct{ NodeStatus string }
		_ = json.Unmarshal([]byte(r.published()["SwitchInfoCfg"]), &info)
		return info.NodeStatus
	}
	r.start(res910)
	r.eventually("healthy switches", func() bool { return status() == "Healthy" })
	r.chips.Mute(true)
	fault := ascend.SwitchEvent{Type: 0xf103b0, Subtype: 155907, Port: 0xFFFF, Assertion: ascend.Raised}
	r.chips.Switch(fault)
	r.eventually("a poll to find the fault", func() bool { return status() == "UnHealthy" })

	defer r.chips.Fail(sim.CallSwitchFaults, sim.AllChips, ascend.StatusInternal)()
	r.awaitEvent("SwitchesNotRead")
	r.raise(0, codeSeparate)
	r.awaitPublished(res910+"-Unhealthy", "Ascend910-0")
	equal(t, "status", status(), "UnHealthy")
	r.chips.Mute(false)
	fault.Assertion = ascend.Recovered
	r.chips.Switch(fault)
	r.eventually("the event to clear it", func() bool { return status() == "Healthy" })
}

func TestOutagesHoldUpNothingAndAreCaughtUpOn(t *testing.T) {
	t.Parallel()
	for name, mode := range map[string]apitest.Mode{"refusing": apitest.Refuse, "hanging": apitest.Hang} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, "910B").withAPI()
			r.opts.SlowNode = true
			r.putConfigMap("steptime-dtpgroup", map[string]string{"a": `{"data":{"PerfDumpPath":"/p","PerfDumpConfig":"c"}}`})
			r.api.SetMode(mode)
			r.start(res910)
			r.flap(1)
			r.raise(2, codeSeparate)
			job := r.run("job", nil, taking(res910, ids910(4)...))
			r.awaitUnhealthy(res910, ids910(2)...)

			r.api.SetMode(apitest.Up)
			r.awaitPublished(res910, joined(ids910(0, 1, 3, 5, 6, 7)))
			equal(t, "real devices", job.await(keyReal), "Ascend910-4")
			r.eventually("the slow-node variables", func() bool { return r.allocate(res910, ids910(5)...).Env["PERF_DUMP_PATH"] == "/p" })
			for _, request := range r.api.Requests() {
				if request.Resource == "pods" && request.Name == "" && !strings.Contains(request.FieldSelector, "spec.nodeName="+nodeName) {
					t.Errorf("a request for other nodes' pods: %+v", request)
				}
			}
		})
	}
}

func TestNewChipAddressIsPublished(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B").withAPI()
	r.chips.Hide(7) // Keeps the plugin listing, which it otherwise does once a minute.
	r.start(res910)
	r.chips.SetIP(1, netip.MustParseAddr("203.0.113.9"))
	r.eventually("the new address", func() bool {
		return strings.Contains(r.api.Node(nodeName).Annotations["baseDeviceInfos"], `"Ascend910-1":{"IP":"203.0.113.9"`)
	})
	if slices.Contains(idsOf(r.kubelet.Lists()[res910]), "Ascend910-7") {
		t.Error("a chip that has not come up is listed")
	}
}
