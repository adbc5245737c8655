//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	workloads = "/api/v1/namespaces/default/pods"

	// probe prints a line for each device node beyond those that every container
	// has: its name if it opens for reading and writing, or else the shell's error.
	probe = `cd /dev
for node in $(find * -type c | grep -vxE 'null|zero|full|u?random|tty|pts/.*'); do
	{ true <>$node && echo $node; } 2>&1
done
echo end`
	idle = "trap exit TERM; sleep 3600 & wait"
)

// newPod makes a pod with a container for each count. They probe, and then idle.
func newPod(name string, of corev1.ResourceName, counts ...int) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: "default"},
		Spec: corev1.PodSpec{
			HostNetwork:                   true, // It starts sooner.
			AutomountServiceAccountToken:  new(false),
			TerminationGracePeriodSeconds: new(int64(2)),
		},
	}
	for i, count := range counts {
		pod.Spec.Containers = append(pod.Spec.Containers, newContainer(fmt.Sprint("app", i), of, count, probe+"\n"+idle))
	}
	return pod
}

// withInit adds an init container that probes and exits.
func withInit(pod *corev1.Pod, of corev1.ResourceName, count int) *corev1.Pod {
	pod.Spec.InitContainers = append(pod.Spec.InitContainers, newContainer("init", of, count, probe))
	return pod
}

func newContainer(name string, of corev1.ResourceName, count int, script string) corev1.Container {
	return corev1.Container{
		Name: name, Image: "localhost/busybox:lab", Command: []string{"sh", "-c", script},
		Resources: corev1.ResourceRequirements{Limits: corev1.ResourceList{of: *resource.NewQuantity(int64(count), resource.DecimalSI)}},
	}
}

func pathOf(pod *corev1.Pod) string {
	return "/api/v1/namespaces/" + pod.Namespace + "/pods/" + pod.Name
}

// current is the pod as it is now, or zero if it is gone.
func (l *lab) current(pod *corev1.Pod) *corev1.Pod {
	l.t.Helper()
	return new(get[corev1.Pod](l, pathOf(pod)))
}

func (l *lab) create(pods ...*corev1.Pod) {
	l.t.Helper()
	for _, pod := range pods {
		l.send(http.MethodPost, workloads, pod)
	}
}

// start creates the pods and waits until they run.
func (l *lab) start(pods ...*corev1.Pod) {
	l.t.Helper()
	l.create(pods...)
	l.awaitRunning(pods...)
}

// awaitRunning also updates the pods, for expectUndisturbed to compare with.
func (l *lab) awaitRunning(pods ...*corev1.Pod) {
	l.t.Helper()
	for _, pod := range pods {
		l.await("pod "+pod.Name+" to run", func() error {
			l.t.Helper()
			if *pod = *l.current(pod); pod.Status.Phase == corev1.PodFailed {
				l.t.Fatalf("pod %s failed: %s: %s", pod.Name, pod.Status.Reason, pod.Status.Message)
			}
			return running(pod)
		})
	}
}

func running(pod *corev1.Pod) error {
	waiting := func(s corev1.ContainerStatus) bool { return s.State.Running == nil }
	if pod.Status.Phase != corev1.PodRunning || slices.ContainsFunc(pod.Status.ContainerStatuses, waiting) {
		return fmt.Errorf("it is %s", describe(pod))
	}
	return nil
}

func describe(pod *corev1.Pod) string {
	text := fmt.Sprint(pod.Status.Phase, " ", pod.Status.Message)
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled {
			text += condition.Message
		}
	}
	for _, status := range pod.Status.ContainerStatuses {
		if why := status.State.Waiting; why != nil {
			text += fmt.Sprintf("; %s: %s %s", status.Name, why.Reason, why.Message)
		}
	}
	return text
}

// expectUndisturbed checks that the pods still run in the same containers.
func (l *lab) expectUndisturbed(pods ...*corev1.Pod) {
	l.t.Helper()
	for _, pod := range pods {
		now := l.current(pod)
		if err := running(now); err != nil {
			l.t.Fatalf("pod %s was stopped: %v", pod.Name, err)
		}
		for i, status := range now.Status.ContainerStatuses {
			l.expect("container of pod "+pod.Name, status.ContainerID, pod.Status.ContainerStatuses[i].ContainerID)
		}
		// The status may lag, but the process cannot.
		if _, err := os.Stat(l.file("/proc/" + l.pid(pod))); err != nil {
			l.t.Fatalf("the process of pod %s has ended: %v", pod.Name, err)
		}
	}
}

// stop deletes the pods and waits until the kubelet has let go of them.
func (l *lab) stop(pods ...*corev1.Pod) {
	l.t.Helper()
	for _, pod := range pods {
		l.remove(pathOf(pod))
	}
	for _, pod := range pods {
		l.await("pod "+pod.Name+" to go", func() error { return same(l.current(pod).Name, "") })
	}
}

func (l *lab) awaitAnnotation(pod *corev1.Pod, key, want string) {
	l.t.Helper()
	l.await(key+" on pod "+pod.Name, func() error { return same(l.current(pod).Annotations[key], want) })
}

// shell runs a script in the pod's first container.
func (l *lab) shell(pod *corev1.Pod, script string) string {
	l.t.Helper()
	return l.run("kubectl", "exec", "-n", pod.Namespace, pod.Name, "-c", pod.Spec.Containers[0].Name, "--", "sh", "-c", script)
}

func containerID(pod *corev1.Pod) string {
	return strings.TrimPrefix(pod.Status.ContainerStatuses[0].ContainerID, "containerd://")
}

// pid is the ID, on the node, of the process of the pod's first container.
func (l *lab) pid(pod *corev1.Pod) string {
	l.t.Helper()
	pid, err := os.ReadFile(l.file("/run/containerd/io.containerd.runtime.v2.task/k8s.io/" + containerID(pod) + "/init.pid"))
	l.must(err)
	return string(pid)
}

// crash kills the pod's first container, and waits until another runs in its place.
func (l *lab) crash(pod *corev1.Pod) {
	l.t.Helper()
	killed := containerID(pod)
	l.run("kill", "-9", l.pid(pod))
	l.await("pod "+pod.Name+" to restart", func() error {
		if *pod = *l.current(pod); containerID(pod) == killed {
			return errors.New("it has its old container")
		}
		return running(pod)
	})
}

// probed is the sorted output of a container's probe.
func (l *lab) probed(pod *corev1.Pod, container string) (lines []string) {
	l.t.Helper()
	l.await("the probe of pod "+pod.Name, func() error {
		log, err := l.request(http.MethodGet, pathOf(pod)+"/log?container="+container, nil)
		text, ended := strings.CutSuffix("\n"+string(log), "\nend\n")
		if !ended {
			return errors.Join(fmt.Errorf("it has printed %q", log), err)
		}
		lines = strings.Split(text, "\n")[1:]
		return nil
	})
	slices.Sort(lines)
	return lines
}

// chipsIn gives the numbers of the davinci nodes that a container has opened, in
// order. Beside them it must have opened the management nodes, and have no others.
func (l *lab) chipsIn(pod *corev1.Pod, container string) (numbers []int) {
	l.t.Helper()
	var others []string
	for _, line := range l.probed(pod, container) {
		if number, err := strconv.Atoi(strings.TrimPrefix(line, "davinci")); err == nil {
			numbers = append(numbers, number)
		} else {
			others = append(others, line)
		}
	}
	l.expect("other device nodes of "+pod.Name+"/"+container, others, managementNodes())
	slices.Sort(numbers)
	return numbers
}

// chipsOf is chipsIn for a pod with one container, which must have count chips.
func (l *lab) chipsOf(pod *corev1.Pod, count int) []int {
	l.t.Helper()
	chips := l.chipsIn(pod, "app0")
	if len(chips) != count {
		l.t.Fatalf("pod %s has the chips %v, want %d", pod.Name, chips, count)
	}
	return chips
}

// restartKubelet fails unless the new kubelet admits all the node's pods again. It
// takes them in order, so it is through when it has refused a newer one. Events
// tell of refusals at once, and a pod's status only after up to 10 s.
func (l *lab) restartKubelet() {
	l.t.Helper()
	const events = "/api/v1/namespaces/default/events"
	l.remove(events)
	l.script("", "restart-kubelet")
	marker := newPod("marker", corev1.ResourceCPU, 100000)
	marker.Spec.NodeName, marker.Spec.TerminationGracePeriodSeconds = nodeName, new(int64(0))
	l.create(marker)
	l.await("the kubelet to admit pods", func() error {
		return same(len(get[corev1.EventList](l, events+"?fieldSelector=reason=OutOfcpu").Items), 1)
	})
	l.stop(marker)
	for _, event := range get[corev1.EventList](l, events+"?fieldSelector=reason=UnexpectedAdmissionError").Items {
		l.t.Fatalf("the new kubelet has refused pod %s: %s", event.InvolvedObject.Name, event.Message)
	}
}
