package ascend

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/framework/kubelettest"
	"github.com/berth/berth/test/apitest"
)

// installed passes for a driver that was loaded from a library.
type installed struct{ *sim.Driver }

func (installed) Path() string { return "/lib/libdcmi.so" }

// soundNode has nothing for the doctor to find.
func soundNode(t *testing.T, profile string) *rig {
	r := newRig(t, profile).withAPI()
	r.write("host/usr/local/Ascend/driver/tools/hccn_tool", "#!/bin/sh\necho link status: UP\n")
	names := []string{"davinci_manager"}
	for i := range r.chips.Profile().Chips {
		names = append(names, fmt.Sprint("davinci", i))
	}
	r.devices(names...)
	for _, name := range names {
		must(t, os.Chmod(r.path("host/dev/"+name), 0o660))
	}
	return r
}

// reviewAccess adds access reviews to the API server.
func (r *rig) reviewAccess(role apitest.Role) {
	_, r.opts.Kubeconfig = apitest.Serve(r.t, http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if request.URL.Path != "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews" {
			r.api.ServeHTTP(w, request)
			return
		}
		var review struct {
			Spec struct {
				ResourceAttributes struct{ Verb, Resource, Subresource string }
			}
		}
		_ = json.NewDecoder(request.Body).Decode(&review) // Nothing is allowed then.
		asked := review.Spec.ResourceAttributes
		fmt.Fprintf(w, `{"status":{"allowed":%v}}`, slices.Contains(role[filepath.Join(asked.Resource, asked.Subresource)], asked.Verb))
	}))
}

// diagnose wants a number of failures, each with a remedy, and lines that match
// the patterns.
func (r *rig) diagnose(failures int, patterns ...string) string {
	r.t.Helper()
	var out strings.Builder
	err := Doctor(r.ctx(), &out, func() (ascend.Driver, error) { return installed{r.chips.Attach()}, nil }, r.opts)
	text := out.String()
	if strings.Count(text, "FAIL") != failures || (err != nil) != (failures > 0) || strings.Count(text, " -> ") != failures+strings.Count(text, "WARN") {
		r.t.Errorf("got the error %v, want %d failures with remedies:\n%s", err, failures, text)
	}
	wantLines(r.t, text, patterns...)
	return text
}

func wantLines(t *testing.T, text string, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile(pattern).MatchString(text) {
			t.Errorf("nothing matches %q in:\n%s", pattern, text)
		}
	}
}

// untouched fails if anything on the node or in the cluster changes during act.
func (r *rig) untouched(act func()) {
	r.t.Helper()
	look := func() (seen []string) {
		must(r.t, filepath.Walk(r.root, func(path string, info fs.FileInfo, err error) error {
			if err == nil {
				seen = append(seen, fmt.Sprint(path, info.Size(), info.ModTime()))
			}
			return err
		}))
		return append(seen, fmt.Sprint(
			"driver ", r.chips.Calls(sim.CallSubscribe, sim.CallSubscribeSwitch, sim.CallSwitchFaults, sim.CallSetSingleDie,
				sim.CallCreateVNPU, sim.CallDestroyVNPU, sim.CallPreReset, sim.CallReset, sim.CallRescan),
			" registrations ", len(r.kubelet.Registrations()),
			" writes ", r.api.Count("create", "pods")+r.api.Count("create", "events")+r.api.Count("create", "configmaps"),
			r.api.Count("update", "")+r.api.Count("patch", "")+r.api.Count("delete", "")))
	}
	before := look()
	act()
	equal(r.t, "the node", look(), before)
}

func TestDoctorPassesASoundNodeAndChangesNothing(t *testing.T) {
	r := soundNode(t, "A3")
	r.reviewAccess(apitest.NarrowRole())
	r.untouched(func() {
		text := r.diagnose(0, "ok +library +/lib/libdcmi.so", fmt.Sprintf(`supplementalGroups: \[%d\]`, os.Getegid()), "no Ascend plugin answers", "ok +role")
		equal(t, "warnings", strings.Count(text, "WARN"), 0)
	})
	r.start(res910)
	r.run("job", nil, app(res910, 2)).await(keyReal)
	r.diagnose(0, "Berth answers on", "ok +holders")
}

func TestDoctorNamesEachProblem(t *testing.T) {
	runtime := func(r *rig, version string) {
		r.opts.Inject = InjectCDI
		apitest.Edit(r.api, "", nodeName, func(n *corev1.Node) { n.Status.NodeInfo.ContainerRuntimeVersion = version })
	}
	for pattern, test := range map[string]struct {
		failures int
		spoil    func(*rig)
	}{
		"FAIL +image .*awk":                        {1, func(r *rig) { r.t.Setenv("PATH", r.root) }},
		"FAIL +driver +no usable.*-8005":           {1, func(r *rig) { r.chips.Fail(sim.CallInit, sim.AllChips, ascend.StatusInternal) }},
		"FAIL +driver +Ascend910-2 does not":       {2, func(r *rig) { r.chips.Drop(2) }},
		"WARN +driver +Ascend910-1 .*A0000004":     {0, func(r *rig) { r.raise(1, codeSeparate) }},
		"FAIL +flags +-use310PMixedInsert":         {1, func(r *rig) { r.opts.MixedInsert = true }},
		"WARN +flags +Using the standard names":    {0, func(r *rig) { r.write("config/deviceNameCustomization.json", "[") }},
		"FAIL +device nodes .*davinci3":            {1, func(r *rig) { must(r.t, os.Remove(r.path("host/dev/davinci3"))) }},
		"WARN +device nodes +only their.*davinci4": {0, func(r *rig) { must(r.t, os.Chmod(r.path("host/dev/davinci4"), 0o600)) }},
		"FAIL +runtime .*Ascend Docker Runtime":    {1, func(r *rig) { r.opts.Inject, r.opts.AscendRuntime = InjectEnv, false }},
		"FAIL +runtime +containerd://1.6.9":        {1, func(r *rig) { runtime(r, "containerd://1.6.9") }},
		"ok +runtime +containerd://2.1.0":          {0, func(r *rig) { runtime(r, "containerd://2.1.0") }},
		"FAIL +runtime .*leaves CDI off": {1, func(r *rig) {
			runtime(r, "containerd://1.7.2")
			r.write("host/etc/containerd/config.toml", "# enable_cdi = true\n")
		}},
		"FAIL +kubelet .*elsewhere":        {1, func(r *rig) { r.opts.PluginDir = r.path("elsewhere") }},
		"FAIL +pod-resources .*elsewhere":  {1, func(r *rig) { r.opts.PodResourcesSocket = r.path("elsewhere") }},
		"FAIL +state .*cannot be used":     {1, func(r *rig) { r.write("state/state.json", "{") }},
		"FAIL +state .*newer release":      {1, func(r *rig) { r.write("state/state.json", `{"version":99,"state":7}`) }},
		"FAIL +state .*not a directory":    {1, func(r *rig) { r.write("state", "") }},
		"FAIL +API server .*misspelt":      {1, func(r *rig) { r.opts.NodeName = "misspelt" }},
		"FAIL +fault tables +ConfigMap":    {1, func(r *rig) { r.putConfigMap("mindx-dl-fault-config", annotations{"faultCode.json": "{"}) }},
		"WARN +fault tables +no faultCode": {0, func(r *rig) { r.opts.ConfigDir = r.path("elsewhere") }},
		"FAIL +role +it may not patch nodes/status\n": {1, func(r *rig) {
			role := apitest.NarrowRole()
			delete(role, "nodes/status")
			r.reviewAccess(role)
		}},
		"WARN +role .*list configmaps": {0, func(r *rig) {
			r.write("host/user/restore/reset/any", "")
			r.reviewAccess(apitest.NarrowRole())
		}},
	} {
		t.Run(pattern, func(t *testing.T) {
			r := soundNode(t, "910B")
			test.spoil(r)
			r.untouched(func() { r.diagnose(test.failures, pattern) })
		})
	}
}

func TestDoctorGoesOnWithoutALibrary(t *testing.T) {
	r := soundNode(t, "910B")
	var out strings.Builder
	wantError(t, Doctor(r.ctx(), &out, func() (ascend.Driver, error) { return nil, errors.New("no libdcmi.so") }, r.opts), "problems found: 1")
	wantLines(t, out.String(), "FAIL +library +no libdcmi.so", "ok +kubelet", "ok +API server", "skip +holders")
}

func TestDoctorGivesUpOnAStuckDriver(t *testing.T) {
	t.Parallel()
	r := soundNode(t, "910B")
	defer r.chips.Hang(sim.CallInit, sim.AllChips)()
	r.diagnose(1, "FAIL +driver .*stuck", "ok +kubelet")
}

func TestDoctorTellsOfARivalPlugin(t *testing.T) {
	r := soundNode(t, "910B")
	serve := func(name string) {
		listener, err := net.Listen("unix", r.path("plugins/"+name))
		must(t, err)
		t.Cleanup(func() { listener.Close() })
	}
	serve("nvidia.sock")
	serve("Ascend910-5c.sock")
	r.diagnose(0, "WARN +plugins .* on Ascend910-5c.sock, and")
	serve("Ascend910.873fd9.00000001.sock")
	r.diagnose(1, "FAIL +plugins .*Ascend910-5c.sock while Berth serves")
}

func TestDoctorAllowsIntendedSharingButWantsTheShareMode(t *testing.T) {
	r := soundNode(t, "310P")
	r.opts.Shares = 4
	r.start(res310P)
	r.run("a", nil, taking(res310P, "Ascend310P-0-0"))
	r.run("b", nil, taking(res310P, "Ascend310P-0-1"))
	for chip := range ascend.PhysicalID(3) {
		r.chips.SetShareMode(chip, true)
	}
	r.diagnose(1, "FAIL +share mode .*open Ascend310P-3 ", "ok +holders")
	r.chips.SetShareMode(3, true)
	r.diagnose(0, "ok +share mode")
	r.opts.Shares = 1
	r.diagnose(1, "Ascend310P-0 is held twice: pod default/a, by .*; pod default/b")
}

func TestDoctorFindsAChipThatTwoPodsHold(t *testing.T) {
	r := soundNode(t, "910B")
	r.opts.Volcano = true
	r.start(res910)
	// The kubelet's IDs are crossed, and mean nothing.
	a := r.run("a", booking(1, 4), taking(res910, ids910(5)...))
	b := r.run("b", booking(2, 5), taking(res910, ids910(4)...))
	a.await(keyReal)
	b.await(keyReal)
	r.halt(res910)
	r.diagnose(0, "ok +holders")
	b.edit(func(p *corev1.Pod) { p.Annotations[keyReal] = "Ascend910-4" })
	r.diagnose(1, "Ascend910-4 is held twice: pod default/a, by the plugin's state and pod-resources .*; pod default/b, by .*its annotation")
	a.end()
	r.diagnose(0, "ok +holders")
}

func TestDoctorFindsProcessesThatNoHolderOwns(t *testing.T) {
	const holder, other = "11111111-1111-1111-1111-111111111111", "22222222-2222-2222-2222-222222222222"
	r := soundNode(t, "910B")
	r.start(res910)
	for uid, container := range map[string]kubelettest.Container{holder: taking(res910, ids910(0)...), other: {}} {
		p := r.bind("p"+uid[:1], nil, container)
		object := r.api.Pod(p.Namespace, p.Name)
		p.UID, object.UID = uid, types.UID(uid)
		r.api.Put(object)
		must(t, p.admit())
	}
	r.awaitSaved("p1") // At first that is without its UID.
	r.chips.SetProcesses(0, ascend.Process{PID: 10})
	r.diagnose(0, "cannot tell whose .*10 on Ascend910-0")
	r.chips.SetProcesses(1, ascend.Process{PID: 11})
	r.diagnose(1, "Ascend910-1 is open in host process 11, though no pod holds")

	r.chips.SetProcesses(0, ascend.Process{PID: 10}, ascend.Process{PID: 12})
	r.write("host/proc/10/cgroup", "0::/kubepods.slice/kubepods-pod"+strings.ReplaceAll(holder, "-", "_")+".slice/cri-1.scope\n")
	r.write("host/proc/11/cgroup", "0::/user.slice\n")
	r.write("host/proc/11/comm", "python3\n")
	r.write("host/proc/12/cgroup", "4:devices:/kubepods/besteffort/pod"+other+"/1\n")
	r.diagnose(2, `Ascend910-1 is open in host process 11 \("python3"\), which is in no pod`, "Ascend910-0 is open in host process 12 .* of pod default/p2")
	r.chips.SetProcesses(0, ascend.Process{PID: 10})
	r.chips.SetProcesses(1)
	r.diagnose(0, "ok +holders")
}

// compared runs Compare with the given options.
func (r *rig) compared(opts Options) (string, error) {
	var out strings.Builder
	err := Compare(r.ctx(), &out, r.chips.Attach(), opts)
	return out.String(), err
}

// besideRecorded has the kubelet hold the plugin's list, while the API server
// that Compare reads has what MindCluster's plugin was seen to publish.
func besideRecorded(t *testing.T, name string, prepare func(*rig)) *rig {
	info := sample[*corev1.ConfigMap](t, name)
	self := sample[struct {
		After struct{ Labels, Annotations annotations }
	}](t, "node.json").After
	r := soundNode(t, "910B")
	prepare(r)
	r.api = nil
	r.withAPI().api.Put(info)
	apitest.Edit(r.api, "", nodeName, func(n *corev1.Node) { n.Labels, n.Annotations = self.Labels, self.Annotations })
	return r
}

func TestCompareFindsNothingUnexpectedInWhatMindClusterPublished(t *testing.T) {
	for name, prepare := range map[string]func(*rig){
		"deviceinfo-healthy.json":    func(r *rig) { r.start(res910) },
		"deviceinfo-one-faulty.json": func(r *rig) { r.raise(3, 0x80E18402); r.start(res910) },
		"deviceinfo-volcano-two-in-use.json": func(r *rig) {
			r.opts.Volcano = true
			r.start(res910)
			r.run("train-0", booking(1, 4, 5), taking(res910, ids910(0, 1)...))
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := besideRecorded(t, name, prepare)
			if r.opts.Volcano {
				r.uids = 0
				r.bind("train-0", sample[struct {
					Settled struct{ Annotations annotations }
				}](t, "pod-volcano.json").Settled.Annotations, app(res910, 2))
			}
			text, err := r.compared(r.opts)
			if err != nil {
				t.Errorf("%v:\n%s", err, text)
			}
			wantLines(t, text, "Devices: the same", "ConfigMap: the same", `driver.version \(intended`)
		})
	}
}

func TestCompareShowsWhatWouldChange(t *testing.T) {
	for profile, resource := range map[string]string{"910B": "huawei.com/Ascend910", "A3": "huawei.com/Ascend910", "A5-server": "huawei.com/npu", "310P": "huawei.com/Ascend310P"} {
		t.Run(profile, func(t *testing.T) {
			r := soundNode(t, profile)
			r.opts.Period = never
			r.chips.Mute(true)
			r.launch()
			r.eventually("a running plugin to agree with its preview", func() bool { _, err := r.compared(r.opts); return err == nil })

			r.raise(3, codeSeparate)
			text, err := r.compared(r.opts)
			wantError(t, err, "parts not compared: 0")
			wantLines(t, text, resource+`: healthy IDs \(DIFFERS\)\n +now: +\w+-3\n +Berth: -\n`, resource+`-Unhealthy \(DIFFERS\)\n +now: +-\n +Berth: \w+-3\n`,
				`-3 CardUnhealthy > fault_code .*\n.*absent.*\n.*A0000004`, "Node: the same")
		})
	}
}

func TestCompareInheritsSeparationsAndWritesNothing(t *testing.T) {
	r := soundNode(t, "A3")
	r.opts.Inject, r.opts.DynamicVNPU, r.opts.Volcano, r.opts.HotReset = InjectCDI, true, true, true
	r.chips.AddVNPU(1, "vir05_1c_16g")
	r.raise(2, codeRestart)
	r.write("state/state.json", "damaged")
	r.putConfigMap("mindx-dl-fault-config", annotations{"faultCustomization.json": "{"})
	r.putConfigMap(deviceInfoName, annotations{"ManuallySeparateNPU": "Ascend910-5"})
	r.api.SetRole(apitest.NarrowRole())
	incumbent, err := net.ListenUnix("unix", &net.UnixAddr{Name: r.path("plugins/Ascend910.sock")})
	must(t, err)
	defer incumbent.Close()

	r.untouched(func() {
		text, err := r.compared(r.opts)
		wantError(t, err, "unexpected differences")
		wantLines(t, text, `Ascend910-Unhealthy .*\n.*\n +Berth: Ascend910-2,Ascend910-5\n`)
	})
	equal(t, "requests other than reads", r.api.Count("", ""), r.api.Count("get", "")+r.api.Count("list", ""))
	// Connections are accepted in order, so an earlier one would come first.
	own, err := net.DialUnix("unix", &net.UnixAddr{Name: r.path("own")}, incumbent.Addr().(*net.UnixAddr))
	must(t, err)
	defer own.Close()
	first, err := incumbent.Accept()
	must(t, err)
	defer first.Close()
	equal(t, "the incumbent's first caller", first.RemoteAddr().String(), r.path("own"))
}

func TestCompareSaysWhatItCouldNotRead(t *testing.T) {
	r := soundNode(t, "910B")
	r.opts.PodResourcesSocket = r.path("elsewhere")
	text, err := r.compared(r.opts)
	wantError(t, err, "parts not compared: 2")
	wantLines(t, text, "Devices: not compared", "ConfigMap: not compared")
	r.opts.Kubeconfig, r.opts.NodeName = "", ""
	_, err = r.compared(r.opts)
	wantError(t, err, "NODE_NAME")
}

func TestRunningPluginMirrorsAJobsConfigMap(t *testing.T) {
	r := newRig(t, "910B").withAPI()
	must(t, os.MkdirAll(r.path("host/user/restore/reset"), 0o755))
	config := &corev1.ConfigMap{Data: annotations{"reset.json": "{}"}}
	config.Namespace, config.Name, config.Labels = "default", "reset-config-train", annotations{"reset": "true"}
	r.api.Put(config)
	r.start(res910)
	r.run("train-0", nil, app(res910, 1))
	r.eventually("the copy", func() bool {
		text, _ := os.ReadFile(r.path("host/user/restore/reset/default.reset-config-train/reset.json"))
		return string(text) == "{}"
	})
	equal(t, "notes of the absent trace folder", r.logs.count("are not copied"), 1)
}
