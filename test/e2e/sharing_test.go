//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth/berth/ascend"
)

// addVNPU splits a chip as an operator would, and returns the vNPU's number.
func (n *node) addVNPU(chip ascend.PhysicalID, template ascend.Template) int {
	n.t.Helper()
	id := int(n.sim.AddVNPU(chip, template).ID)
	n.addDevices(fmt.Sprint("vdavinci", id))
	return id
}

// nextVNPU makes the device node of the chip's next vNPU, as the driver would
// when that is created, and returns its number.
func (n *node) nextVNPU(chip ascend.PhysicalID) int {
	n.t.Helper()
	id := n.addVNPU(chip, "vir01")
	n.sim.RemoveVNPU(chip, ascend.VNPUID(id))
	return id
}

func (n *node) awaitVNPUs(chip ascend.PhysicalID, count int) {
	n.t.Helper()
	n.await(fmt.Sprint("the vNPUs of chip ", chip), func() error { return same(len(n.sim.VNPUs(chip)), count) })
}

func TestStaticVNPUServesOnePodAfterAnother(t *testing.T) {
	const resource = "huawei.com/Ascend310P-2c"
	n := newNode(t, "310P")
	vnpu := n.addVNPU(1, "vir02")
	n.deploy(daemonSet{})
	n.awaitAllocatable(resource, 1)
	n.awaitAllocatable(ascend310P, 3)

	for _, name := range []string{"first", "second"} {
		pod := newPod(name, resource, 1)
		n.start(pod)
		n.expect("devices of pod "+name, n.chipsOf(pod, 1), []int{vnpu})
		n.stop(pod)
	}
	n.expect("the operator's vNPUs", len(n.sim.VNPUs(1)), 1)

	n.sim.RemoveVNPU(1, ascend.VNPUID(vnpu))
	n.awaitAllocatable(resource, 0)
	n.awaitAllocatable(ascend310P, 4)
	n.awaitList(ascend310P, names("Ascend310P", n.allBut()...))
}

func TestDynamicVNPULivesAsLongAsItsPod(t *testing.T) {
	n := newNode(t, "310P")
	onFirst, onSecond := n.nextVNPU(1), n.nextVNPU(2)
	n.deploy(daemonSet{Flags: "-volcanoType=true -presetVirtualDevice=false", V261: true})
	n.awaitAllocatable(npuCore, 32)

	first := n.book(newPod("first", npuCore, 2), npuCore, "1-vir02")
	second := n.book(newPod("second", npuCore, 2), npuCore, "2-vir02_1c")
	n.bind(second, first)
	n.awaitRunning(first, second)
	n.expect("devices of the first pod", n.chipsOf(first, 1), []int{onFirst})
	n.expect("devices of the second pod", n.chipsOf(second, 1), []int{onSecond})
	n.awaitAnnotation(first, realChips, fmt.Sprintf("Ascend310P-2c-%d-1_0", onFirst))
	n.awaitAnnotation(second, realChips, fmt.Sprintf("Ascend310P-2c.1cpu-%d-2_0", onSecond))

	n.awaitReady()
	n.expectMatch(n.command("doctor"), `those of process \d\d+: -volcanoType=true`, "ok +holders", "exit 0$")

	// The first pod goes while its vNPU is known from the state file only.
	n.crash(n.plugin())
	n.stop(first)
	n.awaitVNPUs(1, 0)
	n.expect("vNPUs of the pod that stays", len(n.sim.VNPUs(2)), 1)

	n.awaitAllocatable(npuCore, 32)
	whole := n.book(newPod("whole", npuCore, 8), npuCore, "1")
	n.bind(whole)
	n.awaitRunning(whole)
	n.expect("devices of a pod with all cores of the chip", n.chipsOf(whole, 1), []int{1})
	n.stop(second, whole)
	n.awaitVNPUs(2, 0)
	n.awaitList(ascend310P, names("Ascend310P", n.allBut()...))
}

func TestReplicasShareAChip(t *testing.T) {
	n := newNode(t, "310P")
	n.deploy(daemonSet{Flags: "-shareDevCount=2 --share-policy=pack"})
	n.awaitAllocatable(ascend310P, 8)
	first, second := newPod("first", ascend310P, 1), newPod("second", ascend310P, 1)
	n.start(first, second)
	shared := n.chipsOf(first, 1)
	n.expect("chip of the second pod", n.chipsOf(second, 1), shared)

	replicas := func(chips []int) string {
		var list []string
		for _, chip := range chips {
			list = append(list, names(fmt.Sprint("Ascend310P-", chip), 0, 1))
		}
		return strings.Join(list, ",")
	}
	n.awaitList(ascend310P, replicas(n.allBut(shared...)))
	n.stop(first, second)
	n.awaitList(ascend310P, replicas(n.allBut()))
}

func TestSoftShareKeepsEachPodsLimitsWhileItLives(t *testing.T) {
	const shareDir = "/var/lib/berth-share"
	n := newNode(t, "910B")
	n.deploy(daemonSet{
		Flags:  "-volcanoType=true -shareDevCount=100 -softShareDevConfigDir=" + shareDir,
		Mounts: []string{"/etc/enpu", shareDir},
	})
	n.awaitAllocatable(ascend910, 800)

	die := n.sim.Profile().Chips[3].Die
	pods := []*corev1.Pod{softPod("first", 40), softPod("second", 60)}
	for _, pod := range pods {
		n.bind(n.book(pod, ascend910, "Ascend910-3"))
	}
	n.awaitRunning(pods...)
	expectLimits := func(pod *corev1.Pod, virtual, cores int) {
		t.Helper()
		n.expect("limits of pod "+pod.Name, n.shell(pod, "cat /etc/enpu/vcann-rt/npu_info.config"), fmt.Sprintf(
			"physical-npu-id=3\nvirtual-npu-id=%d\naicore-quota=%d\nmemory-quota=2048\nshm-id=%s\nscheduling-policy=2", virtual, cores, die))
		n.expect("chip of pod "+pod.Name, n.chipsOf(pod, 1), []int{3})
	}
	expectLimits(pods[0], 0, 40)
	n.shell(pods[0], "echo shared >/dev/shm/"+string(die))
	n.expect("what the other pod finds in the shared file", n.shell(pods[1], "cat /dev/shm/"+string(die)), "shared")
	n.awaitList(ascend910, names("Ascend910", n.allBut(3)...))

	n.stop(pods[0])
	n.awaitFolder("/etc/enpu/default.job", "3_1")
	expectLimits(pods[1], 1, 60)
	n.awaitList(ascend910, names("Ascend910", n.allBut()...))
	n.stop(pods[1])
	n.awaitFolder("/etc/enpu")
}

func softPod(name string, cores int) *corev1.Pod {
	const prefix = "huawei.com/scheduler.softShareDev."
	pod := newPod(name, ascend910, cores)
	pod.Labels = map[string]string{"volcano.sh/job-name": "job"}
	pod.Annotations = map[string]string{prefix + "aicoreQuota": fmt.Sprint(cores), prefix + "hbmQuota": "2048", prefix + "policy": "elastic"}
	return pod
}

// awaitFolder waits until a folder of the node has just these entries.
func (l *lab) awaitFolder(dir string, want ...string) {
	l.t.Helper()
	l.await("the entries of "+dir, func() error {
		entries, err := os.ReadDir(l.file(dir))
		var got []string
		for _, entry := range entries {
			got = append(got, entry.Name())
		}
		return errors.Join(err, same(got, want))
	})
}
