//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestTakeoverOfChipsBookedByVolcano(t *testing.T) {
	const split = "huawei.com/Ascend910-5c.1cpu.16g"
	n := newNode(t, "910B")
	vnpu := n.addVNPU(6, "vir05_1c_16g")
	chips := n.startIncumbent(ascend910, strings.Split(names("Ascend910", n.allBut(2, 6)...), ","), []string{"Ascend910-2"})
	vnpus := n.startIncumbent(split, []string{fmt.Sprintf("Ascend910-5c.1cpu.16g-%d-6", vnpu)}, nil)
	pair := chips.runPod("pair", 2, "Ascend910-5,Ascend910-4", "Ascend910-4,Ascend910-5", "davinci4", "davinci5")
	virtual := vnpus.runPod("virtual", 1, "", "", fmt.Sprint("vdavinci", vnpu))
	n.publishAsIncumbent(ascend910, names("Ascend910", 0, 1, 3, 7), "Ascend910-2")

	var late *corev1.Pod
	n.installBeside(func() {
		late = chips.runPod("late", 1, "Ascend910-7", "Ascend910-7", "davinci7")
		// The stand-in still lists that chip as free, and has not annotated the node.
		report := n.command("compare")
		n.expectMatch(report, `Ascend910 \(DIFFERS\)\n +now: +Ascend910-7\n +Berth: -\n`, "annotation baseDeviceInfos", "parts not compared: 0\nexit 1$")
		devices, _, _ := strings.Cut(report, "ConfigMap:")
		n.expect("the devices differ in "+report, strings.Contains(devices, "DIFFERS"), false)
	}, "volcano=true")
	chips.leave()
	vnpus.leave()
	n.awaitTakeover(ascend910, 6, "Ascend910-2")
	n.awaitAllocatable(split, 1)
	n.awaitList(ascend910, names("Ascend910", 0, 1, 3))

	rest := n.book(newPod("rest", ascend910, 3), ascend910, names("Ascend910", 0, 1, 3))
	n.bind(rest)
	n.awaitRunning(rest)
	n.expectBookedChips(rest)

	// The kubelet's IDs have been traced to the real chips.
	n.sim.Raise(7, critical())
	n.awaitAllocatable(ascend910, 5)
	healthy, err := n.healthyIDs(ascend910)
	n.must(err)
	n.expect("the ID for the faulty chip is healthy", slices.Contains(healthy, n.kubeletIDs(late)), false)

	n.expectUndisturbed(pair, virtual, late)
	n.expectBookedChips(n.current(pair))
	n.expectBookedChips(n.current(late))
	n.expect("vNPUs", len(n.sim.VNPUs(6)), 1)
}

func TestTakeoverOfADynamicVNPU(t *testing.T) {
	n := newNode(t, "310P")
	n.writeFile("/etc/vnpu.cfg", "")
	vnpu := n.addVNPU(1, "vir02")
	var ids []string
	for core := range 32 {
		ids = append(ids, fmt.Sprint("npu-core-", core))
	}
	cores := n.startIncumbent(npuCore, ids[8:], ids[:8])
	device := fmt.Sprintf("Ascend310P-2c-%d-1_0", vnpu)
	pod := cores.runPod("virtual", 2, "1-vir02", device, fmt.Sprint("vdavinci", vnpu))
	n.publishAsIncumbent(ascend310P, names("Ascend310P", 0, 2), "Ascend310P-3")

	n.installBeside(func() {}, "volcano=true", "dynamicVNPU=true", "extraArgs={-listWatchPeriod=3}")
	cores.leave()
	n.awaitTakeover(npuCore, 24, "Ascend310P-3")
	n.awaitPolls(2)
	n.expect("vNPUs while their pod runs", len(n.sim.VNPUs(1)), 1)
	n.expectUndisturbed(pod)
	n.expect("the pod's device", n.current(pod).Annotations[realChips], device)

	n.stop(pod)
	n.awaitVNPUs(1, 0)
}

// installBeside installs the chart while the incumbent serves, and checks that
// our plugin keeps out of its way, also for as long as meanwhile takes.
func (n *node) installBeside(meanwhile func(), settings ...string) {
	n.t.Helper()
	version := func() string {
		return get[corev1.ConfigMap](n.lab, system+"/configmaps/"+deviceInfoName).ResourceVersion
	}
	before := version()
	n.helm(settings...)
	n.awaitLog("waiting for it to leave")
	meanwhile()
	n.expect("version of the incumbent's device info", version(), before)
	n.expect("the node has been annotated", get[corev1.Node](n.lab, nodePath).Annotations["baseDeviceInfos"] != "", false)
}

// awaitTakeover waits until our plugin serves and publishes, with the separation kept.
func (n *node) awaitTakeover(resource corev1.ResourceName, allocatable int, separated string) {
	n.t.Helper()
	// The stand-in leaves this key out.
	n.await("our device info", func() error { return same(n.deviceInfo().data["Description"] != "", true) })
	n.awaitAllocatable(resource, allocatable)
	data := n.deviceInfo().data
	n.expect("separated chips", data["ManuallySeparateNPU"], separated)
	n.expect("the reason", data["UpgradeFaultReason"], separationReason(separated))
}
