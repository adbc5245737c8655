package ascend

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/framework/kubelettest"
	"github.com/berth/berth/test/apitest"
)

const served = "18446744073709551615"

func startVolcano(t *testing.T) *rig {
	t.Helper()
	r := newRig(t, "910B").withVolcano()
	r.start(res910)
	r.awaitPublished(res910+"-Unhealthy", "")
	return r
}

func TestEachPodGetsItsOwnBookingInAnyOrder(t *testing.T) {
	t.Parallel()
	r := startVolcano(t)
	for round, order := range [][]int{{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}} {
		// The same names come again with new UIDs and other chips.
		chips := [][]int{{round}, {(round + 1) % 6, 6}, {(round + 2) % 6, 7}}
		var pods []*pod
		for i, booked := range chips {
			pods = append(pods, r.bind(fmt.Sprint("job-", i), booking(100+i, booked...), app(res910, len(booked))))
		}
		patches := r.api.Count("patch", "pods")
		for _, i := range order {
			must(t, pods[i].admit())
			equal(t, "variable", pods[i].visible(), joined(named("", chips[i]...)))
			notes := pods[i].annotations()
			equal(t, "annotations when Allocate returns", []string{notes[keyReal], notes[string(res910)], notes["predicate-time"]},
				[]string{joined(ids910(chips[i]...)), joined(ids910(chips[i]...)), served})
		}
		if saved, _ := os.ReadFile(r.path("state/state.json")); !strings.Contains(string(saved), pods[order[2]].UID) {
			t.Error("Allocate has returned before the mapping was saved")
		}
		equal(t, "writes to pods", r.api.Count("patch", "pods")-patches, 3)
		for _, p := range pods {
			p.end()
		}
	}
}

func TestABookingIsSplitAmongContainers(t *testing.T) {
	t.Parallel()
	r := startVolcano(t)
	p := r.run("job", booking(1, 7, 5, 3, 1, 0),
		as(kubelettest.Sidecar, app(res910, 0)),
		as(kubelettest.Init, taking(res910, ids910(4, 5)...)),
		as(kubelettest.Init, taking(res910, ids910(4)...)),
		as(kubelettest.Sidecar, taking(res910, ids910(5)...)),
		taking(res910, ids910(4, 2, 3)...), taking(res910, ids910(6)...), app(res910, 0))
	equal(t, "variables", p.visible(), "5,7 7 5 1,3,7 0")
	equal(t, "real devices", p.annotations()[keyReal], joined(ids910(0, 1, 3, 5, 7)))
	equal(t, "a repeated call", visible(r.allocate(res910, ids910(2, 3, 4)...)), "1,3,7")

	only := r.run("init-only", booking(2, 6, 2), as(kubelettest.Init, app(res910, 2)), app(res910, 0))
	equal(t, "init container", only.visible(), "2,6")
	equal(t, "the pod after it", r.run("last", booking(3, 4), app(res910, 1)).visible(), "4")
	r.awaitPublished(res910, "")
}

func TestABadBookingFailsOnlyItsPod(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B").withVolcano()
	r.chips.AddVNPU(6, "vir05_1c_16g")
	r.raise(5, codeSeparate)
	r.start(res910)
	holder := r.run("holder", booking(1, 4), app(res910, 1))
	for text, want := range map[string]string{
		"Ascend910-0,Ascend910-9":             "Ascend910-9 is not a chip of this node",
		"Ascend910-0,Ascend910-0":             "names Ascend910-0 twice",
		"Ascend910-0,Ascend910-5":             "Ascend910-5 takes no new pods",
		"Ascend910-0,Ascend910-6":             "Ascend910-6 is split",
		"Ascend910-0,Ascend910-4":             "in use by pod default/holder",
		"Ascend910-0":                         "makes 1, but the pod asks for 2",
		"Ascend910-0,Ascend910-1,Ascend910-2": "makes 3, but the pod asks for 2",
		"0,1":                                 `"0" is not a device name`,
		",":                                   "names no device",
		strings.Repeat("x", 100_000):          "longer than",
	} {
		p := r.bind("bad", annotations{string(res910): text}, app(res910, 2))
		wantError(t, p.admit(), want)
		p.end()
	}
	wantError(t, r.bind("unbooked", nil, app(res910, 2)).admit(), "is its schedulerName right?")
	equal(t, "a good pod", r.run("good", annotations{string(res910): " Ascend910-1, Ascend910-0,"}, app(res910, 2)).visible(), "0,1")

	holder.end()
	equal(t, "a chip that has just been freed", r.run("next", booking(2, 4), app(res910, 1)).visible(), "4")
}

func TestHealthIsReportedUnderTheMappedID(t *testing.T) {
	t.Parallel()
	r := startVolcano(t)
	first := r.run("first", booking(1, 4, 5), taking(res910, ids910(0, 1)...))
	r.raise(4, codeSeparate)
	r.awaitUnhealthy(res910, ids910(0)...)
	r.awaitPublished(res910+"-Unhealthy", "Ascend910-4")
	r.chips.Clear(4, codeSeparate)
	r.raise(0, codeSeparate)
	r.awaitUnhealthy(res910, ids910(2)...)
	r.chips.Clear(0, codeSeparate)
	r.awaitUnhealthy(res910)

	first.end()
	r.run("second", booking(2, 4), taking(res910, ids910(7)...))
	r.raise(4, codeSeparate)
	r.awaitUnhealthy(res910, ids910(7)...)

	// The mapping was saved, and an ID that is held outlives its namesake chip.
	r.chips.Clear(4, codeSeparate)
	r.awaitUnhealthy(res910)
	r.api.SetMode(apitest.Refuse)
	r.halt(res910)
	r.chips.Hide(7)
	list := r.start(res910)
	equal(t, "IDs", idsOf(list), ids910(0, 1, 2, 3, 4, 5, 6, 7))
	equal(t, "unhealthy", unhealthy(list), ids910(6))
}

// takeOver leaves running pods to a plugin that has no saved state.
func (r *rig) takeOver(between func()) {
	r.t.Helper()
	r.stop()
	for resource := range r.kubelet.Lists() {
		must(r.t, r.kubelet.AwaitGone(r.ctx(), resource))
	}
	must(r.t, os.RemoveAll(r.path("state")))
	between()
	r.launch()
}

func TestMappingIsRebuiltFromAnnotations(t *testing.T) {
	t.Parallel()
	r := startVolcano(t)
	swapped := r.run("swapped", booking(1, 4), taking(res910, ids910(0)...))
	unrecorded := r.run("unrecorded", booking(2, 5), taking(res910, ids910(1)...))
	overridden := r.run("overridden", booking(3, 6), taking(res910, ids910(2)...))
	r.run("init-only", booking(4, 7), as(kubelettest.Init, taking(res910, ids910(3)...)), app(res910, 0))
	r.takeOver(func() {
		swapped.edit(func(p *corev1.Pod) { p.Annotations[keyReal] = "Ascend910-3" })
		unrecorded.edit(func(p *corev1.Pod) { delete(p.Annotations, keyReal) })
		overridden.edit(func(p *corev1.Pod) {
			p.Annotations[keyReal] = "Ascend910-2"
			p.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "ASCEND_VISIBLE_DEVICES", ValueFrom: &corev1.EnvVarSource{
				FieldRef: &corev1.ObjectFieldSelector{FieldPath: "metadata.annotations['" + string(res910) + "']"},
			}}}
		})
		for _, chip := range []ascend.PhysicalID{3, 5, 6, 7} {
			r.raise(chip, codeSeparate)
		}
	})
	equal(t, "unhealthy in the first list", unhealthy(r.list(res910, nil)), ids910(0, 1, 2, 3))
	equal(t, "real devices", unrecorded.await(keyReal), "Ascend910-5")
	equal(t, "a record that is right", swapped.annotations()[keyReal], "Ascend910-3")
}

func TestUnknownMappingPutsFaultsOnFreeIDs(t *testing.T) {
	t.Parallel()
	r := startVolcano(t)
	r.run("job", booking(1, 6, 7), as(kubelettest.Init, taking(res910, ids910(0, 1)...)), taking(res910, ids910(0)...))
	r.takeOver(func() {
		r.api.SetMode(apitest.Refuse)
		r.raise(0, codeSeparate)
		r.raise(7, codeSeparate)
		r.raise(3, codePreSeparate) // It may be in use.
	})
	equal(t, "unhealthy in the first list", unhealthy(r.list(res910, nil)), ids910(2, 3))
	equal(t, "killed", r.kubelet.Readmit(), nil)
	r.api.SetMode(apitest.Up)
	r.awaitUnhealthy(res910, ids910(1, 2, 5)...)
}

func TestAPodOfAnotherSchedulerMayTakeTheWholeNode(t *testing.T) {
	t.Parallel()
	r := startVolcano(t)
	p := r.run("job", nil, app(res910, 8))
	equal(t, "variable", p.visible(), "0,1,2,3,4,5,6,7")
	equal(t, "real devices", p.await(keyReal), joined(ids910(0, 1, 2, 3, 4, 5, 6, 7)))
	r.awaitPublished(res910, "")
	p.end()

	r.api.SetMode(apitest.Refuse)
	equal(t, "with the API server away", r.run("unseen", nil, app(res910, 8)).visible(), "0,1,2,3,4,5,6,7")
}

func TestAFailedPatchFailsOnlyAPodThatReadsIt(t *testing.T) {
	t.Parallel()
	r := startVolcano(t)
	r.api.Intercept(func(request apitest.Request) error {
		if request.Verb == "patch" && request.Resource == "pods" {
			return apierrors.NewInternalError(errors.New("etcd is busy"))
		}
		return nil
	})
	reader := r.bind("reader", booking(1, 2), app(res910, 1))
	reader.edit(func(p *corev1.Pod) {
		p.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "CHIPS", ValueFrom: &corev1.EnvVarSource{
			FieldRef: &corev1.ObjectFieldSelector{FieldPath: "metadata.annotations['" + keyReal + "']"},
		}}}
	})
	other := r.run("other", booking(2, 3), app(res910, 1))
	wantError(t, reader.admit(), "reads its annotation "+keyReal)
	equal(t, "variable", other.visible(), "3")

	r.api.Intercept(nil)
	equal(t, "real devices", other.await(keyReal), "Ascend910-3")
	equal(t, "mark", other.annotations()["predicate-time"], served)
	equal(t, "the failed pod's chip", r.run("again", booking(3, 2), app(res910, 1)).visible(), "2")
}

func TestPodsThatTheCacheMissesAreFetched(t *testing.T) {
	t.Parallel()
	r := startVolcano(t)
	old := r.run("job", booking(1, 1), taking(res910, ids910(0)...))
	r.awaitPublished(res910, joined(ids910(0, 2, 3, 4, 5, 6, 7)))
	r.api.Intercept(func(request apitest.Request) error {
		if request.Verb == "watch" {
			return apierrors.NewInternalError(errors.New("no watches"))
		}
		return nil
	})
	r.api.EndWatches(false)
	old.end()
	equal(t, "a namesake", r.run("job", booking(2, 2), taking(res910, ids910(0)...)).visible(), "2")
	equal(t, "a new pod", r.run("new", booking(3, 1), app(res910, 1)).visible(), "1")
}

func TestWithoutPodResourcesTheOldestBookingIsGuessed(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B").withVolcano()
	must(t, r.kubelet.SetFaults(kubelettest.Faults{NoPodResources: true}))
	r.start(res910)
	late := r.bind("late", booking(200, 4, 5), app(res910, 2))
	single := r.bind("single", booking(50, 7), app(res910, 1))
	early := r.bind("early", booking(100, 0, 1, 2, 3), app(res910, 2), app(res910, 2))
	r.awaitPublished(res910, "Ascend910-6")
	for _, p := range []*pod{early, late, single} {
		must(t, p.admit())
	}
	equal(t, "variables", []string{early.visible(), late.visible(), single.visible()}, []string{"0,1 2,3", "4,5", "7"})

	// Holders are unknown, so a fault that can wait does.
	r.raise(6, codePreSeparate)
	r.awaitPublished(res910+"-Recovering", "Ascend910-6")
	late.end()
	equal(t, "chips of an ended pod", r.run("next", booking(300, 5), app(res910, 1)).visible(), "5")
	must(t, r.kubelet.SetFaults(kubelettest.Faults{}))
	r.awaitPublished(res910+"-Unhealthy", "Ascend910-6")
}

func TestA5BookingsAreByLogicID(t *testing.T) {
	t.Parallel()
	r := newRig(t, "A5-shuffled").withVolcano() // Logic 1 and 2 are physical 3 and 4.
	r.start(resA5)
	r.awaitPublished(resA5+"-Unhealthy", "")
	p := r.run("job", annotations{string(resA5): "npu-1,npu-2"}, taking(resA5, "npu-0", "npu-1"))
	equal(t, "variable", p.visible(), "1,2")
	equal(t, "real devices", p.annotations()[keyReal], "npu-3,npu-4")
	config := p.await("ascend.kubectl.kubernetes.io/ascend-npu-configuration")
	if !strings.Contains(config, `"device_id":"3"`) || !strings.Contains(config, `"device_id":"4"`) {
		t.Errorf("the configuration names other chips: %s", config)
	}
	r.awaitPublished(resA5, joined(named("npu-", 0, 1, 2, 5, 6, 7)))

	r.takeOver(func() {
		p.edit(func(p *corev1.Pod) { p.Annotations[keyReal] = "npu-1,npu-2" }) // As Volcano writes it.
		r.chips.Raise(4, sim.Fault{Code: codeSeparate})
	})
	equal(t, "unhealthy", unhealthy(r.list(resA5, nil)), named("npu-", 1))
	r.eventually("physical IDs", func() bool { return p.annotations()[keyReal] == "npu-3,npu-4" })
	equal(t, "configuration", p.annotations()["ascend.kubectl.kubernetes.io/ascend-npu-configuration"], config)
}

func TestPodsFromBeforeAChangeOfModeKeepTheirChips(t *testing.T) {
	t.Parallel()
	r := startVolcano(t)
	booked := r.run("booked", booking(1, 4), taking(res910, ids910(0)...))
	r.opts.Volcano = false
	equal(t, "unhealthy", unhealthy(r.restart(res910)), ids910(4))
	_, err := r.kubelet.Allocate(r.ctx(), res910, ids910(4)...)
	wantError(t, err, "before a change of mode")
	booked.end()
	r.awaitUnhealthy(res910)

	r.run("plain", nil, as(kubelettest.Init, taking(res910, ids910(1, 2)...)), taking(res910, ids910(1)...)).await(keyReal)
	r.takeOver(func() { r.opts.Volcano = true })
	r.awaitPublished(res910, joined(ids910(0, 3, 4, 5, 6, 7)))
	r.list(res910, nil)
	wantError(t, r.bind("clash", booking(2, 2), app(res910, 1)).admit(), "in use by pod default/plain")
	r.run("next", booking(3, 3), app(res910, 1))
}

func TestNoChipIsGivenOutWhileAPodsChipsCannotBeTold(t *testing.T) {
	t.Parallel()
	r := startVolcano(t)
	p := r.run("job", booking(1, 4), app(res910, 1))
	r.takeOver(func() {
		p.edit(func(p *corev1.Pod) { p.Annotations[keyReal], p.Annotations[string(res910)] = "?", "?" })
	})
	r.list(res910, nil)
	r.awaitEvent("ChipsOfPodUnknown")
	wantError(t, r.bind("next", booking(2, 4), app(res910, 1)).admit(), "cannot tell which chips pod default/job holds")
	p.edit(func(p *corev1.Pod) { p.Annotations[keyReal] = "Ascend910-4" })
	r.run("other", booking(3, 5), app(res910, 1))
}

func TestAPodThatIsReplacedDuringItsAdmissionFails(t *testing.T) {
	t.Parallel()
	r := startVolcano(t)
	p := r.bind("job", booking(1, 4), app(res910, 1))
	r.api.Intercept(func(request apitest.Request) error {
		if request.Verb == "patch" && request.Resource == "pods" {
			r.api.Intercept(nil)
			r.api.Put(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: p.Namespace, Name: p.Name, UID: "other"}})
		}
		return nil
	})
	wantError(t, p.admit(), "the pod is gone")
	equal(t, "the namesake's annotations", p.annotations(), nil)
}
