//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// book creates a pod that the default scheduler leaves alone, and writes on it
// what Volcano writes before it binds a pod.
func (l *lab) book(pod *corev1.Pod, key, chips string) *corev1.Pod {
	l.t.Helper()
	pod.Spec.SchedulerName = "volcano"
	l.create(pod)
	l.annotate(pathOf(pod), map[string]string{key: chips, "predicate-time": fmt.Sprint(time.Now().UnixNano())})
	return pod
}

func (l *lab) bind(pods ...*corev1.Pod) {
	l.t.Helper()
	for _, pod := range pods {
		l.send(http.MethodPost, pathOf(pod)+"/binding", corev1.Binding{
			ObjectMeta: metav1.ObjectMeta{Name: pod.Name}, Target: corev1.ObjectReference{Kind: "Node", Name: nodeName},
		})
	}
}

// freeChips waits until Volcano's two ways of finding free chips agree. One is the
// plugin's free list. The other takes the chips in baseDeviceInfos, less those
// that are out of service or named on a pod.
func (l *lab) freeChips() (free []string) {
	l.t.Helper()
	l.await("the free list", func() error {
		lists := l.deviceInfo().lists
		taken := lists[ascend910+"-Unhealthy"] + "," + lists[ascend910+"-Recovering"]
		for _, pod := range get[corev1.PodList](l, workloads).Items {
			taken += "," + pod.Annotations[ascend910]
		}
		free = slices.DeleteFunc(slices.Sorted(maps.Keys(l.baseDeviceInfos())), func(chip string) bool {
			return slices.Contains(strings.Split(taken, ","), chip)
		})
		return same(lists[ascend910], strings.Join(free, ","))
	})
	return free
}

// The kubelet's IDs say nothing under Volcano, and pods of one size look alike to
// Allocate. The oldest booking is no guide either, since bindings are shuffled.
func TestVolcanoPodsGetTheChipsOfTheirOwnAnnotation(t *testing.T) {
	const total, healthy = 100, 15
	n := newNode(t, "910B-16")
	n.sim.Raise(11, critical())
	n.deploy(daemonSet{Flags: "-volcanoType=true -presetVirtualDevice=true"})
	n.awaitAllocatable(ascend910, healthy)

	random := rand.New(rand.NewPCG(1, 2))
	var older []*corev1.Pod
	for round, booked := 0, 0; booked < total; round++ {
		free := n.freeChips()
		shuffle(random, free)
		var burst []*corev1.Pod
		for ; len(free) > 0 && booked < total; booked++ {
			pod, size := randomPod(random, fmt.Sprint("job", booked), len(free))
			burst = append(burst, n.book(pod, ascend910, strings.Join(free[:size], ",")))
			free = free[size:]
		}
		shuffle(random, burst)

		// The kubelet itself refuses pods that arrive while no plugin is registered,
		// so a burst pauses for a disruption. Its first half is then still starting.
		early, late := burst[:len(burst)/2], burst[len(burst)/2:]
		n.bind(early...)
		switch round % 4 {
		case 1:
			n.awaitAdmitted(early)
			n.crash(n.plugin())
			n.awaitAllocatable(ascend910, healthy)
		case 3:
			n.awaitAdmitted(early)
			n.restartKubelet()
			n.awaitAllocatable(ascend910, healthy)
		}
		n.bind(late...)
		n.awaitRunning(burst...)
		for _, pod := range burst {
			n.expectBookedChips(pod)
		}
		n.expectUndisturbed(older...)
		if t.Failed() {
			return
		}

		// One pod stays, so that the kubelet's free IDs and the free chips drift apart.
		n.stop(slices.Concat(older, burst[1:])...)
		older = burst[:1]
	}
	n.stop(older...)
	n.expect("free chips at the end", len(n.freeChips()), healthy)
}

func shuffle[T any](random *rand.Rand, list []T) {
	random.Shuffle(len(list), func(i, j int) { list[i], list[j] = list[j], list[i] })
}

// randomPod makes a pod of at most so many chips.
func randomPod(random *rand.Rand, name string, most int) (pod *corev1.Pod, size int) {
	size = min([]int{1, 1, 1, 1, 1, 1, 1, 2, 2, 4}[random.IntN(10)], most)
	pod = newPod(name, ascend910, size)
	if size > 1 && random.IntN(2) == 0 {
		pod = newPod(name, ascend910, 1, size-1)
	}
	if random.IntN(6) == 0 {
		withInit(pod, ascend910, 1+random.IntN(size))
	}
	// So its chips are booked again while the kubelet is still clearing it away.
	pod.Spec.TerminationGracePeriodSeconds = new(int64(0))
	return pod, size
}

func (l *lab) awaitAdmitted(pods []*corev1.Pod) {
	l.t.Helper()
	for _, pod := range pods {
		l.await("pod "+pod.Name+" to be admitted", func() error {
			if l.current(pod).Status.StartTime == nil {
				return errors.New("the kubelet has not reported on it")
			}
			return nil
		})
	}
}

// expectBookedChips checks that a running pod's containers have split its chips
// between them, and that an init container has had some of those.
func (l *lab) expectBookedChips(pod *corev1.Pod) {
	l.t.Helper()
	var booked, got []int
	for name := range strings.SplitSeq(pod.Annotations[ascend910], ",") {
		chip, err := strconv.Atoi(strings.TrimPrefix(name, "Ascend910-"))
		l.must(err)
		booked = append(booked, chip)
	}
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		chips, asked := l.chipsIn(pod, container.Name), container.Resources.Limits[ascend910]
		l.expect("number of chips in "+pod.Name+"/"+container.Name, len(chips), asked.Value())
		if container.Name != "init" {
			got = append(got, chips...)
		} else if slices.ContainsFunc(chips, func(chip int) bool { return !slices.Contains(booked, chip) }) {
			l.t.Errorf("the init container of %s had the chips %v, but %v were booked", pod.Name, chips, booked)
		}
	}
	l.expect("chips of pod "+pod.Name, names("Ascend910", got...), names("Ascend910", booked...))
	l.expect(realChips+" of pod "+pod.Name, pod.Annotations[realChips], names("Ascend910", booked...))
}
