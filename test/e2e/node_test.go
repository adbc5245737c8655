//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"text/template"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/dcmi/dcmitest"
	"github.com/berth/berth/ascend/sim"
)

const (
	image     = "localhost/berth-ascend:e2e"
	driverDir = "/usr/local/Ascend/driver"
	// driverSocket is in a folder that every deployment mounts, and in a
	// subfolder because a starting kubelet clears the top level.
	driverSocket = pluginDir + "/simulator/dcmi.sock"

	nodePath       = "/api/v1/nodes/" + nodeName
	system         = "/api/v1/namespaces/kube-system"
	daemonSets     = "/apis/apps/v1/namespaces/kube-system/daemonsets"
	deployments    = "/apis/apps/v1/namespaces/default/deployments"
	deviceInfoName = "mindx-dl-deviceinfo-" + nodeName

	ascend910  = "huawei.com/Ascend910"
	ascend310P = "huawei.com/Ascend310P"
	npuCore    = "huawei.com/npu-core"
	realChips  = "huawei.com/AscendReal"

	faultCode ascend.FaultCode = 0x80E01801
)

// critical makes a chip unhealthy even without a fault table.
func critical() sim.Fault { return sim.Fault{Code: faultCode, Severity: ascend.SeverityCritical} }

func managementNodes() []string { return []string{"davinci_manager", "devmm_svm", "hisi_hdc"} }

// node is the lab's node with Ascend hardware in it: a simulator behind the
// driver's C libraries, and device nodes that are /dev/zero under other names.
type node struct {
	*lab
	sim *sim.Driver
	// devices is the script that makes the device nodes.
	devices string
	// hasRelease says that the chart may be installed.
	hasRelease bool
}

// newNode fits the hardware of a profile. When the test ends, it takes out
// everything that the test or a plugin has put on the node or in the cluster.
func newNode(t *testing.T, profile string) *node {
	n := &node{lab: openLab(t)}
	var err error
	n.sim, err = sim.New(profile)
	n.must(err)
	n.must(os.MkdirAll(n.disk(filepath.Dir(driverSocket)), 0o755))
	server, err := dcmitest.Serve(n.disk(driverSocket), n.sim)
	n.must(err)
	t.Cleanup(func() {
		n.expect("concurrent driver calls", server.Overlaps(), 0)
		n.must(server.Close())
	})
	n.restoreAtEnd()

	libraries := n.file(driverDir + "/lib64/driver")
	if _, err := os.Stat(libraries); err != nil {
		n.must(dcmitest.Build(libraries, ""))
	}
	n.must(os.MkdirAll(n.file("/var/log/mindx-dl/devicePlugin"), 0o750))
	names := managementNodes()
	for i := range n.sim.Profile().Chips {
		names = append(names, fmt.Sprint("davinci", i))
	}
	n.addDevices(names...)
	return n
}

// addDevices makes device nodes with the owner and mode that the driver gives them.
func (n *node) addDevices(names ...string) {
	n.t.Helper()
	script := fmt.Sprintf("cd /dev; for name in %s; do mknod -m 660 $name c 1 5; chown 1000:1000 $name; done\n", strings.Join(names, " "))
	n.run("sh", "-ec", script)
	n.devices += script
}

func (n *node) reboot() {
	n.t.Helper()
	n.t.Setenv("LAB_ON_BOOT", n.devices)
	n.script("", "reboot")
	// Connections into the old network never end by themselves.
	n.client.Transport = n.transport("")
}

func (n *node) restoreAtEnd() {
	before := get[corev1.Node](n.lab, nodePath)
	n.t.Cleanup(func() {
		if n.t.Failed() {
			n.printState()
		}
		if n.hasRelease {
			n.run("helm", "uninstall", release, "--namespace=kube-system", "--ignore-not-found")
		}
		n.remove(deployments)
		n.remove(daemonSets)
		n.await("all pods to go", func() error {
			n.remove(workloads)
			return same(len(get[corev1.PodList](n.lab, "/api/v1/pods").Items), 0)
		})
		n.remove(system + "/configmaps/" + deviceInfoName)
		n.remove(system + "/configmaps/mindx-dl-fault-config")
		n.remove(system + "/events")
		n.run("sh", "-c", "rm -rf /dev/*davinci* /dev/devmm_svm /dev/hisi_hdc /dev/accel /run/cdi/* /etc/enpu /var/lib/berth* "+pluginDir+"/berth-* "+pluginDir+"/Ascend*.sock "+pluginDir+"/npu*.sock")

		var after corev1.Node
		n.await("the node to offer no devices", func() error {
			after = get[corev1.Node](n.lab, nodePath)
			for name, count := range after.Status.Allocatable {
				if strings.Contains(string(name), "/") && !count.IsZero() {
					return fmt.Errorf("it has %s of %s", &count, name)
				}
			}
			return nil
		})
		n.send(http.MethodPatch, nodePath, map[string]any{"metadata": map[string]any{
			"labels": added(before.Labels, after.Labels), "annotations": added(before.Annotations, after.Annotations),
		}})
	})
}

// added is a patch that removes the keys that before lacks.
func added(before, after map[string]string) map[string]*string {
	patch := map[string]*string{}
	for key := range after {
		if _, had := before[key]; !had {
			patch[key] = nil
		}
	}
	return patch
}

func (l *lab) printState() {
	for _, pod := range get[corev1.PodList](l, "/api/v1/pods").Items {
		l.t.Logf("pod %s: %s %v", pod.Name, describe(&pod), pod.Annotations)
	}
	l.t.Logf("device info: %v", l.deviceInfo().data)
	logs, _ := filepath.Glob(l.disk("/var/log/pods/kube-system_*/*/*.log"))
	for _, path := range logs {
		text, _ := os.ReadFile(path)
		l.t.Logf("%s:\n%s", strings.TrimPrefix(path, l.disk("/")), text)
	}
}

// daemonSet fills in testdata/daemonset.yaml.
type daemonSet struct {
	Flags string
	// Mounts are more folders of the host.
	Mounts []string
	// Edge takes away the service account and the pod-resources socket, and gives
	// the host's network.
	Edge bool
	// V261 gives the shape of v26.1.0: the host's processes, and a liveness probe over HTTP.
	V261 bool
	// SoC starts the plugin through the 200I SoC's script, with /var/lib/berth-daemon
	// as both of the driver's daemons.
	SoC bool
}

// deploy runs our image in a DaemonSet that is shaped like MindCluster's.
func (n *node) deploy(d daemonSet) {
	n.t.Helper()
	manifest, err := template.ParseFiles("testdata/daemonset.yaml")
	n.must(err)
	var text strings.Builder
	n.must(manifest.Execute(&text, struct {
		daemonSet
		Image, DriverSocket string
	}{d, image, driverSocket}))
	n.apply(text.String())
}

// plugin waits until the node has one plugin pod, which runs.
func (l *lab) plugin() (pod *corev1.Pod) {
	l.t.Helper()
	l.await("the plugin's pod", func() error {
		pods := get[corev1.PodList](l, system+"/pods").Items
		if len(pods) != 1 {
			return fmt.Errorf("there are %d", len(pods))
		}
		pod = &pods[0]
		return running(pod)
	})
	return pod
}

// command runs a command in the plugin's pod. It returns all that was printed, and
// then a line such as "exit 0".
func (l *lab) command(line string) string {
	l.t.Helper()
	return l.shell(l.plugin(), "device-plugin "+line+" 2>&1; echo exit $?")
}

// awaitLog waits until the plugin's container has printed a text.
func (l *lab) awaitLog(text string) {
	l.t.Helper()
	plugin := l.plugin()
	l.await("the plugin to log "+text, func() error {
		log, err := l.request(http.MethodGet, pathOf(plugin)+"/log", nil)
		if !strings.Contains(string(log), text) {
			return errors.Join(fmt.Errorf("it has logged %q", log), err)
		}
		return nil
	})
}

// awaitAllocatable waits until the kubelet has count healthy devices, and the
// node's status says so. The status alone may be from before a restart.
func (l *lab) awaitAllocatable(resource corev1.ResourceName, count int) {
	l.t.Helper()
	l.await(fmt.Sprint(count, " allocatable of ", resource), func() error {
		ids, err := l.healthyIDs(resource)
		if err != nil || len(ids) != count {
			return fmt.Errorf("the kubelet has %d, with error %w", len(ids), err)
		}
		status := get[corev1.Node](l, nodePath).Status.Allocatable[resource]
		return same(status.Value(), count)
	})
}

func (l *lab) askKubelet(ask func(context.Context, podresources.PodResourcesListerClient) error) error {
	conn, err := grpc.NewClient("unix://"+l.disk("/var/lib/kubelet/pod-resources/kubelet.sock"), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return ask(ctx, podresources.NewPodResourcesListerClient(conn))
}

func (l *lab) healthyIDs(resource corev1.ResourceName) (ids []string, err error) {
	err = l.askKubelet(func(ctx context.Context, kubelet podresources.PodResourcesListerClient) error {
		answer, err := kubelet.GetAllocatableResources(ctx, &podresources.AllocatableResourcesRequest{})
		for _, devices := range answer.GetDevices() {
			if devices.ResourceName == string(resource) {
				ids = append(ids, devices.DeviceIds...)
			}
		}
		return err
	})
	return ids, err
}

// kubeletIDs lists the devices that the kubelet has on record for a pod.
func (l *lab) kubeletIDs(pod *corev1.Pod) string {
	l.t.Helper()
	var ids []string
	l.await("the kubelet's record of pod "+pod.Name, func() error {
		return l.askKubelet(func(ctx context.Context, kubelet podresources.PodResourcesListerClient) error {
			answer, err := kubelet.Get(ctx, &podresources.GetPodResourcesRequest{PodNamespace: pod.Namespace, PodName: pod.Name})
			for _, container := range answer.GetPodResources().GetContainers() {
				for _, devices := range container.Devices {
					ids = append(ids, devices.DeviceIds...)
				}
			}
			return err
		})
	})
	slices.Sort(ids)
	return strings.Join(ids, ",")
}

// deviceInfo is the ConfigMap that Volcano reads. It is empty while there is none.
type deviceInfo struct {
	data, lists map[string]string
}

func (l *lab) deviceInfo() deviceInfo {
	l.t.Helper()
	data := get[corev1.ConfigMap](l, system+"/configmaps/"+deviceInfoName).Data
	var config struct {
		DeviceInfo struct{ DeviceList map[string]string }
	}
	if data != nil {
		l.must(json.Unmarshal([]byte(data["DeviceInfoCfg"]), &config))
	}
	return deviceInfo{data, config.DeviceInfo.DeviceList}
}

// awaitList waits until a list in the device info has the given text.
func (l *lab) awaitList(key, want string) {
	l.t.Helper()
	l.await(key+" in the device info", func() error {
		lists := l.deviceInfo().lists
		got, ok := lists[key]
		if !ok {
			return fmt.Errorf("it has the keys %q", slices.Sorted(maps.Keys(lists)))
		}
		return same(got, want)
	})
}

// setFaultTables must come before the plugin starts.
func (l *lab) setFaultTables(documents map[string]string) {
	l.t.Helper()
	tables := corev1.ConfigMap{Data: documents}
	tables.Name = "mindx-dl-fault-config"
	l.send(http.MethodPost, system+"/configmaps", tables)
}

// names lists chips as MindCluster does: sorted as strings.
func names(base string, chips ...int) string {
	var list []string
	for _, chip := range chips {
		list = append(list, fmt.Sprint(base, "-", chip))
	}
	slices.Sort(list)
	return strings.Join(list, ",")
}

// allBut gives the node's other chips.
func (n *node) allBut(chips ...int) (others []int) {
	for chip := range n.sim.Profile().Chips {
		if !slices.Contains(chips, chip) {
			others = append(others, chip)
		}
	}
	return others
}

// awaitPolls waits until the plugin has polled every chip so many more times. It
// is how a test gives the plugin the chance to do what it must not.
func (n *node) awaitPolls(count int) {
	n.t.Helper()
	want := n.sim.Calls(sim.CallHealth) + count*len(n.sim.Profile().Chips)
	n.await("the plugin to poll", func() error { return same(min(n.sim.Calls(sim.CallHealth), want), want) })
}
