//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth/berth/ascend"
)

// The profile's physical and logic IDs differ, so mixing them up shows.
func TestPodGetsExactlyItsDeviceNodes(t *testing.T) {
	n := newNode(t, "910B-shuffled")
	n.deploy(daemonSet{})
	n.awaitAllocatable(ascend910, 8)

	first, second := newPod("first", ascend910, 2), newPod("second", ascend910, 3)
	n.start(first, second)
	taken := slices.Concat(n.chipsOf(first, 2), n.chipsOf(second, 3))
	for _, pod := range []*corev1.Pod{first, second} {
		chips := names("Ascend910", n.chipsIn(pod, "app0")...)
		n.expect("the kubelet's IDs for pod "+pod.Name, n.kubeletIDs(pod), chips)
		n.awaitAnnotation(pod, realChips, chips)
	}
	free := n.allBut(taken...)
	n.expect("free chips", len(free), 3)

	// Any container may open /dev/zero, so the device cgroup shows only with other
	// numbers. Major 60 has no driver: an open that is let through ends in ENXIO.
	const allowed, denied = "No such device or address", "Operation not permitted"
	for _, chip := range free {
		n.run("sh", "-ec", fmt.Sprintf("rm /dev/davinci%d; mknod -m 660 /dev/davinci%[1]d c 60 %[1]d", chip))
	}
	confined := newPod("confined", ascend910, 1)
	n.start(confined)
	own := n.kubeletIDs(confined)
	tryAll := func(when string) {
		for _, chip := range free {
			want := denied
			if own == names("Ascend910", chip) {
				want = allowed
				n.expect("numbers of its node", n.shell(confined, fmt.Sprintf("stat -c %%t:%%T /dev/davinci%d", chip)), fmt.Sprint("3c:", chip))
			}
			got := n.shell(confined, fmt.Sprintf("rm -f /dev/try; mknod /dev/try c 60 %d && { true <>/dev/try; } 2>&1; true", chip))
			if !strings.HasSuffix(got, "/dev/try: "+want) {
				t.Errorf("%s, the holder of %s opens chip %d: got %q, want %q", when, own, chip, got, want)
			}
		}
	}
	tryAll("at first")

	// The CPU manager does this, and it drops devices that the runtime was not told of.
	const cpus = "awk '/Cpus_allowed_list/ {print $2}' /proc/self/status"
	cpu := strings.FieldsFunc(n.shell(confined, cpus), func(r rune) bool { return r == '-' || r == ',' })[0]
	n.run("runc", "--root=/run/containerd/runc/k8s.io", "update", "--cpuset-cpus="+cpu, containerID(confined))
	n.expect("CPUs after the update", n.shell(confined, cpus), cpu)
	tryAll("after its cpuset was updated")
}

func TestFaultLowersAllocatableUntilRecovery(t *testing.T) {
	n := newNode(t, "910B-shuffled")
	n.deploy(daemonSet{})
	n.awaitAllocatable(ascend910, 8)

	n.sim.Raise(5, critical())
	n.awaitAllocatable(ascend910, 7)
	pod := newPod("rest", ascend910, 7)
	n.start(pod)
	n.expect("chips beside the faulty one", n.chipsOf(pod, 7), n.allBut(5))
	n.awaitList(ascend910+"-Unhealthy", "Ascend910-5")
	n.awaitEvent("Occur", "faultCodes:"+faultCode.String())

	n.sim.Clear(5, faultCode)
	n.awaitAllocatable(ascend910, 8)
	n.awaitList(ascend910+"-Unhealthy", "")
	n.awaitList(ascend910, "Ascend910-5")
	n.awaitEvent("Recovery", "faultCodes:"+faultCode.String())
	n.expectUndisturbed(pod)
}

func TestNarrowRoleIsEnoughToPublish(t *testing.T) {
	n := newNode(t, "910B")
	n.deploy(daemonSet{})
	n.awaitList(ascend910, names("Ascend910", n.allBut()...))
	n.expect("label of the device info", get[corev1.ConfigMap](n.lab, system+"/configmaps/"+deviceInfoName).Labels["mx-consumer-cim"], "true")
	chips := n.sim.Profile().Chips
	infos := n.baseDeviceInfos()
	n.expect("chips in baseDeviceInfos", len(infos), 8)
	n.expect("address in baseDeviceInfos", infos["Ascend910-3"].IP, chips[3].IP)
	labels := get[corev1.Node](n.lab, nodePath).Labels
	for key, want := range map[string]string{
		"node.kubernetes.io/npu.chip.name": "910B3", "servertype": "Ascend910B-20", "mind-cluster/npu-chip-memory": "64G",
	} {
		n.expect("label "+key, labels[key], want)
	}

	pod := newPod("job", ascend910, 2)
	n.start(pod)
	held := n.chipsOf(pod, 2)
	n.awaitAnnotation(pod, realChips, names("Ascend910", held...))
	n.awaitAnnotation(pod, "huawei.com/kltDev", names("Ascend910", held...))
	config := n.configuration(pod, "ascend.kubectl.kubernetes.io/ascend-910-configuration", 2)
	n.expect("server_id", config.ServerID, pod.UID)
	for i, device := range config.Devices {
		n.expect("device_id", device.ID, held[i])
		n.expect("device_ip", device.IP, chips[held[i]].IP)
	}
	n.awaitList(ascend910, names("Ascend910", n.allBut(held...)...))

	n.stop(pod)
	n.awaitList(ascend910, names("Ascend910", n.allBut()...))
}

// A kubelet that starts kills such a pod unless the plugin's list has come by the
// time it admits the node's pods again, a few tenths of a second later.
func TestPodWithFinishedInitContainerSurvivesKubeletRestarts(t *testing.T) {
	n := newNode(t, "910B")
	n.deploy(daemonSet{})
	n.awaitAllocatable(ascend910, 8)
	pod := withInit(newPod("job", ascend910, 2), ascend910, 1)
	n.start(pod)
	n.expect("chips of the init container", len(n.chipsIn(pod, "init")), 1)
	plugin := n.plugin()

	for range 10 {
		n.restartKubelet()
		n.expectUndisturbed(pod)
	}
	n.awaitAllocatable(ascend910, 8)
	n.start(newPod("later", ascend910, 6))
	n.expectUndisturbed(pod, plugin)
}

func TestFourChipPodsEachGetOneRing(t *testing.T) {
	n := newNode(t, "910")
	n.deploy(daemonSet{})
	n.awaitAllocatable(ascend910, 8)
	first, second := newPod("first", ascend910, 4), newPod("second", ascend910, 4)
	n.start(first, second)
	rings := [][]int{n.chipsOf(first, 4), n.chipsOf(second, 4)}
	slices.SortFunc(rings, slices.Compare)
	n.expect("the pods' chips", rings, [][]int{{0, 1, 2, 3}, {4, 5, 6, 7}})
}

func TestTwoChipPodsEachGetOneA3Card(t *testing.T) {
	n := newNode(t, "A3")
	// With the first card broken, the lowest free IDs are no card.
	n.sim.Raise(0, critical())
	n.deploy(daemonSet{})
	n.awaitAllocatable(ascend910, 15)
	pods := []*corev1.Pod{newPod("first", ascend910, 2), newPod("second", ascend910, 2), newPod("third", ascend910, 2)}
	n.start(pods...)
	for _, pod := range pods {
		if dies := n.chipsOf(pod, 2); dies[0]/2 != dies[1]/2 {
			t.Errorf("pod %s has the dies %v, which are on two cards", pod.Name, dies)
		}
	}
}

func (l *lab) awaitEvent(reason, text string) {
	l.t.Helper()
	l.await("an Event "+reason, func() error {
		var seen []string
		for _, event := range get[corev1.EventList](l, system+"/events?fieldSelector=source=device-plugin").Items {
			if event.Reason == reason && strings.Contains(event.Message, text) {
				return nil
			}
			seen = append(seen, event.Reason+": "+event.Message)
		}
		return fmt.Errorf("there are %q", seen)
	})
}

// baseDeviceInfo is a chip's entry in the node's annotation.
type baseDeviceInfo struct {
	DeviceID  ascend.LogicID
	IP        string
	LevelList json.RawMessage
}

func (l *lab) baseDeviceInfos() (infos map[string]baseDeviceInfo) {
	l.t.Helper()
	l.await("baseDeviceInfos", func() error {
		return json.Unmarshal([]byte(get[corev1.Node](l, nodePath).Annotations["baseDeviceInfos"]), &infos)
	})
	return infos
}

// podConfiguration is the annotation from which rank tables are made.
type podConfiguration struct {
	ServerID string `json:"server_id"`
	Devices  []struct {
		ID        string `json:"device_id"`
		IP        string `json:"device_ip"`
		LevelList json.RawMessage
	}
}

func (l *lab) configuration(pod *corev1.Pod, key string, devices int) (config podConfiguration) {
	l.t.Helper()
	l.await(key, func() error { return json.Unmarshal([]byte(l.current(pod).Annotations[key]), &config) })
	if len(config.Devices) != devices {
		l.t.Fatalf("%s is %+v, want %d devices", key, config, devices)
	}
	return config
}
