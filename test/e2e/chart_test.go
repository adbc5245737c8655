//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

const release = "berth-ascend"

// helm installs the chart with our image, or upgrades it. Each setting is NAME=VALUE.
func (n *node) helm(settings ...string) {
	n.t.Helper()
	repository, tag, _ := strings.Cut(image, ":")
	args := []string{
		"helm", "upgrade", "--install", release, "../../deployments/helm/berth-ascend", "--namespace=kube-system",
		"--set=image.repository=" + repository, "--set=image.tag=" + tag,
		"--set=extraEnv[0].name=DCMITEST_SOCKET", "--set=extraEnv[0].value=" + driverSocket,
	}
	for _, setting := range settings {
		if strings.HasPrefix(setting, "files.") {
			args = append(args, "--set-file="+setting)
		} else {
			args = append(args, "--set="+setting)
		}
	}
	n.hasRelease = true
	n.run(args...)
}

func TestNonRootPodGetsChipsThroughCDI(t *testing.T) {
	n := newNode(t, "910B")
	n.writeFile(driverDir+"/version.info", "Version=25.2.0\n")
	n.writeFile("/usr/local/bin/npu-smi", "the tool\n")
	n.helm("inject=cdi")
	n.awaitAllocatable(ascend910, 8)

	pod := newPod("job", ascend910, 2)
	pod.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{
		RunAsUser: new(int64(4242)), RunAsGroup: new(int64(4242)), AllowPrivilegeEscalation: new(false),
		Capabilities: &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
	}
	n.start(pod)
	expectEquipped := func(when string) {
		t.Helper()
		n.expect("chips "+when, names("Ascend910", n.chipsOf(pod, 2)...), n.kubeletIDs(pod))
		n.expect("user and driver files "+when,
			strings.Split(n.shell(pod, "id -u; cat "+driverDir+"/version.info /usr/local/bin/npu-smi; ls "+driverDir+"/lib64/driver"), "\n"),
			[]string{"4242", "Version=25.2.0", "the tool", "libdcmi.so", "liblingqu-dcmi.so"})
	}
	expectEquipped("at first")
	n.expectMatch(n.command("doctor"), "those of process 1: .*--inject=cdi", "ok +role", "ok +runtime .* has CDI", "ok +holders", "exit 0$")
	specs, err := filepath.Glob(n.file("/run/cdi/*ascend*"))
	n.must(err)
	n.expect("CDI specs", len(specs), 1)

	plugin := n.plugin()
	n.run("helm", "uninstall", release, "--namespace=kube-system")
	n.stop(plugin)
	n.awaitAllocatable(ascend910, 0)
	n.crash(pod)
	expectEquipped("after a restart with no plugin")
}

func TestChartSurvivesUpgradeAndReboot(t *testing.T) {
	const separated = 2
	n := newNode(t, "910B")
	rules := filepath.Join(t.TempDir(), "faultCustomization.json")
	n.must(os.WriteFile(rules, fmt.Appendf(nil,
		`{"FaultFrequency": [{"EventId": ["%s"], "TimeWindow": 3600, "Times": 1, "FaultHandling": "ManuallySeparateNPU"}]}`, faultCode), 0o600))
	n.helm("files.faultCustomization=" + rules)
	n.awaitAllocatable(ascend910, 8)
	n.awaitList(ascend910, names("Ascend910", n.allBut()...))

	// Once the fault is over, only the plugin's memory keeps the chip out.
	n.sim.Raise(separated, critical())
	n.awaitSeparated("Ascend910-2")
	n.sim.Clear(separated, faultCode)
	n.createDeployment(newPod("job", ascend910, 6))
	job := n.replica("")

	// expectWhole checks that one more pod gets the last chip in service.
	expectWhole := func(when string) {
		t.Helper()
		n.awaitAllocatable(ascend910, 7)
		last := newPod("last", ascend910, 1)
		n.start(last)
		chips := slices.Concat(n.chipsOf(job, 6), n.chipsOf(last, 1))
		n.expect("chips in use "+when, names("Ascend910", chips...), names("Ascend910", n.allBut(separated)...))
		n.awaitList(ascend910, "")
		n.awaitSeparated("Ascend910-2")
		n.stop(last)
	}

	held := names("Ascend910", n.chipsOf(job, 6)[0])
	n.expectMatch(n.command("cordon "+held+" --reason noisy"), "exit 0$")
	n.awaitList(ascend910+"-Recovering", held)

	old := n.plugin()
	n.helm("files.faultCustomization="+rules, "extraArgs={-logLevel=-1}")
	n.await("the old plugin to go", func() error { return same(n.current(old).Name, "") })
	n.awaitReady()
	n.expectMatch(n.command("status"), "live, ready", held+" .* Healthy +draining", "noisy", "Ascend910-2 .* Unhealthy +separated", "exit 0$")
	n.expectMatch(n.command("uncordon "+held), "exit 0$")
	expectWhole("after the upgrade")
	n.expectUndisturbed(job)

	// The kubelet fails every pod with chips, since it admits pods before any plugin runs.
	n.reboot()
	job = n.replica(job.Name)
	expectWhole("after the reboot")
}

func TestChartSimulatesChipsOnANodeWithNone(t *testing.T) {
	n := &node{lab: openLab(t)}
	n.restoreAtEnd()
	n.helm("simulate=910B")
	n.awaitAllocatable(ascend910, 8)
	n.expectMatch(n.command("probe ready"), "exit 0$")
}

// awaitReady waits until the plugin passes its readiness probe.
func (l *lab) awaitReady() {
	l.t.Helper()
	l.await("the plugin to be ready", func() error { return same(l.plugin().Status.ContainerStatuses[0].Ready, true) })
}

func (l *lab) awaitSeparated(chip string) {
	l.t.Helper()
	l.await("the separation", func() error { return same(l.deviceInfo().data["ManuallySeparateNPU"], chip) })
}

func (l *lab) createDeployment(pod *corev1.Pod) {
	l.t.Helper()
	type object = map[string]any
	labels := object{"app": pod.Name}
	l.send(http.MethodPost, deployments, object{
		"metadata": object{"name": pod.Name},
		"spec": object{
			"selector": object{"matchLabels": labels},
			"template": object{"metadata": object{"labels": labels}, "spec": pod.Spec},
		},
	})
}

// replica waits for a Deployment to have a running pod other than the named one.
func (l *lab) replica(except string) (replica *corev1.Pod) {
	l.t.Helper()
	l.await("the Deployment's pod", func() error {
		for _, pod := range get[corev1.PodList](l, workloads+"?labelSelector=app").Items {
			if pod.Name != except && running(&pod) == nil {
				replica = &pod
				return nil
			}
		}
		return errors.New("none runs")
	})
	return replica
}
