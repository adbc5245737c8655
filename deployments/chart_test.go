package deployments

import (
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"

	"github.com/berth/berth/ascend/health"
)

// everyMode has a pool for each setting that changes the pod's shape.
const everyMode = `
volcano: true
pools:
  cdi: {inject: cdi, cdiDir: /etc/cdi}
  vnpu: {dynamicVNPU: true}
  soft: {softShareDir: /share_device/}
  mirror: {mirrorJobFiles: true}
  dpu: {hostNetwork: true, maxUnavailable: 10%}
  metrics: {metricsPort: 9400}
  fake: {simulate: 910, volcano: false}
  fake-nodes: {simulate: 910B, inject: nodes}
  rooted: {kubelet: {podResourcesDir: /data/kubelet/pod-resources}}
  moved: {kubelet: {pluginDir: "/srv/a: b"}}
`

func TestChartPassesLint(t *testing.T) {
	for _, values := range []string{"", everyMode} {
		if out, problems, err := helm(t, "lint", "--strict", chart, "-f", tempFile(t, values)); err != nil {
			t.Errorf("%v\n%s%s", err, out, problems)
		}
	}
}

func TestManifestsAreCurrent(t *testing.T) {
	needHelm(t)
	fresh := t.TempDir()
	if out, err := exec.CommandContext(t.Context(), "./render.sh", fresh).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	files := func(dir string) map[string]string {
		entries, err := os.ReadDir(dir)
		if err != nil {
			t.Fatal(err)
		}
		contents := map[string]string{}
		for _, entry := range entries {
			contents[entry.Name()] = read(t, filepath.Join(dir, entry.Name()))
		}
		return contents
	}
	if diff := cmp.Diff(files("manifests"), files(fresh)); diff != "" {
		t.Errorf("run deployments/render.sh (-kept +rendered):\n%s", diff)
	}
}

func TestEveryPoolIsSafeToRoll(t *testing.T) {
	for name, set := range render(t, everyMode).daemonSets {
		if update := set.Spec.UpdateStrategy.RollingUpdate; update.MaxSurge.String() != "0" || update.MaxUnavailable.String() == "0" {
			t.Errorf("%s: %v", name, update)
		}
		plugin := set.Spec.Template.Spec.Containers[0]
		if !slices.Contains(plugin.Args, "--wait-for-npus") {
			t.Errorf("%s would crash-loop on a node without NPUs: %q", name, plugin.Args)
		}
		for want, probe := range map[string]*corev1.Probe{"live": plugin.LivenessProbe, "ready": plugin.ReadinessProbe} {
			if probe == nil || probe.Exec == nil || !slices.Equal(probe.Exec.Command, []string{"device-plugin", "probe", want}) {
				t.Errorf("%s: the %s probe is %v", name, want, probe)
			}
		}
	}
}

// A mounted socket or file goes stale when it is recreated.
func TestOnlyFoldersAreMountedButTheDriversVNPURecord(t *testing.T) {
	var others []string
	for name, set := range render(t, everyMode).daemonSets {
		pod := set.Spec.Template.Spec
		for _, volume := range pod.Volumes {
			if host := volume.HostPath; host != nil && (host.Type == nil || !strings.HasPrefix(string(*host.Type), "Directory")) {
				others = append(others, name+" "+host.Path)
			}
		}
		for _, mount := range pod.Containers[0].VolumeMounts {
			if mount.SubPath != "" {
				others = append(others, name+" "+mount.MountPath)
			}
			if mount.MountPath == "/host" && (mount.MountPropagation == nil || *mount.MountPropagation != corev1.MountPropagationHostToContainer) {
				t.Errorf("%s would pin the host's mounts", name)
			}
		}
	}
	if want := []string{"berth-ascend-vnpu /etc/vnpu.cfg"}; !slices.Equal(others, want) {
		t.Errorf("got %q, want %q", others, want)
	}
}

func TestEachModeGetsWhatItNeedsAndNoMore(t *testing.T) {
	type mounts = map[string]string
	const plugins, podResources = "/var/lib/kubelet/device-plugins", "/var/lib/kubelet/pod-resources"
	usual := mounts{
		plugins: plugins, podResources: podResources + ":ro",
		"/host": "/:ro", "/dev": "/dev", "/usr/local/Ascend": "/usr/local/Ascend:ro",
	}
	r := render(t, everyMode)
	for pool, want := range map[string]struct {
		args []string
		// changes to the usual mounts; "" removes one.
		changes mounts
	}{
		"":    {args: []string{"-volcanoType=true", "--host-root=/host", "--inject=auto"}},
		"cdi": {[]string{"--inject=cdi"}, mounts{"/var/run/cdi": "/etc/cdi"}},
		"vnpu": {
			[]string{"-presetVirtualDevice=false"},
			mounts{"/host/dev": "/dev", "/run/vnpu_cfg_lock": "/run/vnpu_cfg_lock", "/etc/vnpu.cfg": "/etc/vnpu.cfg"},
		},
		"soft": {
			[]string{"-shareDevCount=100", "-softShareDevConfigDir=/share_device/"},
			mounts{"/host/etc/enpu": "/etc/enpu", "/host/share_device": "/share_device"},
		},
		"mirror": {nil, mounts{
			"/host/user/restore/reset":                 "/user/restore/reset",
			"/host/user/cluster-info/datatrace-config": "/user/cluster-info/datatrace-config",
		}},
		"dpu":        {},
		"metrics":    {args: []string{"--metrics-address=:9400"}},
		"fake":       {[]string{"--simulate=910"}, mounts{"/host": "", "/dev": "", "/usr/local/Ascend": ""}},
		"fake-nodes": {[]string{"--host-root=/host"}, mounts{"/dev": "", "/usr/local/Ascend": ""}},
		"rooted":     {nil, mounts{podResources: "/data/kubelet/pod-resources:ro"}},
		"moved":      {nil, mounts{plugins: "/srv/a: b"}},
	} {
		t.Run(pool, func(t *testing.T) {
			pod := r.pod(t, pool)
			plugin := pod.Spec.Containers[0]
			wantMounts := maps.Clone(usual)
			maps.Copy(wantMounts, want.changes)
			maps.DeleteFunc(wantMounts, func(_, host string) bool { return host == "" })
			if diff := cmp.Diff(wantMounts, hostMounts(pod)); diff != "" {
				t.Errorf("mounts (-want +got):\n%s", diff)
			}
			for _, arg := range want.args {
				if !slices.Contains(plugin.Args, arg) {
					t.Errorf("%q lacks %s", plugin.Args, arg)
				}
			}
			if privileged := plugin.SecurityContext.Privileged != nil; privileged != (pool != "fake") {
				t.Errorf("privileged: %v", privileged)
			}
			if pod.Spec.HostNetwork != (pool == "dpu") || pod.Spec.HostPID {
				t.Errorf("hostNetwork: %v, hostPID: %v", pod.Spec.HostNetwork, pod.Spec.HostPID)
			}
			listens := slices.ContainsFunc(plugin.Args, func(arg string) bool {
				return strings.Contains(arg, "metrics") || strings.Contains(arg, "healthz")
			})
			if asked := pool == "metrics"; listens != asked || (len(plugin.Ports) > 0) != asked {
				t.Errorf("ports %v, arguments %q", plugin.Ports, plugin.Args)
			}
		})
	}
}

func TestTheDriversLibrariesHaveScratchFolders(t *testing.T) {
	pod := render(t, "").pod(t, "").Spec
	var scratch []string
	for _, mount := range pod.Containers[0].VolumeMounts {
		if !mount.ReadOnly && slices.ContainsFunc(pod.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name && v.EmptyDir != nil }) {
			scratch = append(scratch, mount.MountPath)
		}
	}
	if want := []string{"/run", "/tmp", "/var/log/lingqu"}; !slices.Equal(scratch, want) {
		t.Errorf("got %q, want %q", scratch, want)
	}
}

func TestPermissionsAreTheLeast(t *testing.T) {
	least := map[string]string{
		"/pods": "list watch patch", "/nodes": "get list watch", "/nodes/status": "patch",
		"kube-system/configmaps": "get list watch create update", "kube-system/events": "create",
	}
	mirroring := maps.Clone(least)
	mirroring["/configmaps"] = "list watch"
	for values, want := range map[string]map[string]string{"": least, everyMode: mirroring} {
		r := render(t, values)
		got := map[string]string{}
		for namespace, rules := range r.roles {
			for _, rule := range rules {
				for _, resource := range rule.Resources {
					got[namespace+"/"+resource] += strings.Join(rule.Verbs, " ")
				}
			}
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("(-want +got):\n%s", diff)
		}
		pod := r.daemonSets["berth-ascend"]
		for _, subject := range r.subjects {
			if subject.Namespace != pod.Namespace || subject.Name != pod.Spec.Template.Spec.ServiceAccountName {
				t.Errorf("%v is not the pod's account", subject)
			}
		}
	}
}

// runsOn tells whether the pod's affinity admits a node.
func runsOn(t *testing.T, pod corev1.PodSpec, node labels.Set) bool {
	t.Helper()
	terms := pod.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms
	return slices.ContainsFunc(terms, func(term corev1.NodeSelectorTerm) bool {
		selector := labels.SelectorFromSet(pod.NodeSelector)
		for _, e := range term.MatchExpressions {
			requirement, err := labels.NewRequirement(e.Key, selection.Operator(strings.ToLower(string(e.Operator))), e.Values)
			if err != nil {
				t.Fatal(err)
			}
			selector = selector.Add(*requirement)
		}
		return selector.Matches(node)
	})
}

func TestANodeGetsOnePluginAtMost(t *testing.T) {
	r := render(t, `pools: {a: {}, "910": {}, picky: {nodeSelector: {rack: "1"}}}`)
	for node, want := range map[string]string{
		"":                                               "berth-ascend",
		"berth-ascend/pool=unknown":                      "berth-ascend",
		"berth-ascend/pool=default":                      "berth-ascend",
		"berth-ascend/pool=a":                            "berth-ascend-a",
		"berth-ascend/pool=910":                          "berth-ascend-910",
		"berth-ascend/pool=a,rack=1":                     "berth-ascend-a",
		"berth-ascend/pool=picky,rack=1":                 "berth-ascend-picky",
		"berth-ascend/pool=picky":                        "",
		"berth-ascend/disabled=false":                    "berth-ascend",
		"berth-ascend/disabled=true":                     "",
		"berth-ascend/disabled=true,berth-ascend/pool=a": "",
	} {
		set, err := labels.ConvertSelectorToLabelsMap(node)
		if err != nil {
			t.Fatal(err)
		}
		set["kubernetes.io/os"] = "linux"
		var got []string
		for name, daemonSet := range r.daemonSets {
			if runsOn(t, daemonSet.Spec.Template.Spec, set) {
				got = append(got, name)
			}
		}
		if strings.Join(got, " ") != want {
			t.Errorf("a node labelled %q gets %q, want %q", node, got, want)
		}
	}
	for name, owner := range r.daemonSets {
		for other, set := range r.daemonSets {
			if selects := labels.SelectorFromSet(owner.Spec.Selector.MatchLabels).Matches(labels.Set(set.Spec.Template.Labels)); selects != (name == other) {
				t.Errorf("%s selects the pods of %s: %v", name, other, selects)
			}
		}
	}
}

func TestAPoolOverridesOnlyItself(t *testing.T) {
	r := render(t, `
volcano: true
image: {repository: example/berth, tag: v1}
extraArgs: [-hotReset=2]
pools:
  a: {volcano: false, extraArgs: [], image: {tag: v2}}
  b: {}
`)
	for pool, want := range map[string]string{"": "v1", "a": "v2", "b": "v1"} {
		plugin := r.pod(t, pool).Spec.Containers[0]
		inherits := pool != "a"
		if plugin.Image != "example/berth:"+want ||
			slices.Contains(plugin.Args, "-volcanoType=true") != inherits || slices.Contains(plugin.Args, "-hotReset=2") != inherits {
			t.Errorf("pool %q runs %s %q", pool, plugin.Image, plugin.Args)
		}
	}
}

func TestExtrasArriveAsGiven(t *testing.T) {
	pod := render(t, `
extraArgs: ["--x=a: b # {{ .Values }}\n- c"]
extraEnv: [{name: RAS_NET_ROOT_PATH, value: /ras}]
extraVolumes: [{name: ras, hostPath: {path: /data/ras}}]
extraVolumeMounts: [{name: ras, mountPath: /ras}]
`).pod(t, "")
	plugin := pod.Spec.Containers[0]
	if last := plugin.Args[len(plugin.Args)-1]; last != "--x=a: b # {{ .Values }}\n- c" {
		t.Errorf("the last argument is %q", last)
	}
	if !slices.Contains(plugin.Env, corev1.EnvVar{Name: "RAS_NET_ROOT_PATH", Value: "/ras"}) || hostMounts(pod)["/ras"] != "/data/ras" {
		t.Errorf("environment %v, mounts %v", plugin.Env, hostMounts(pod))
	}
}

func TestFilesArriveByteForByte(t *testing.T) {
	var args []string
	want := map[string][]byte{}
	for _, file := range []struct{ value, name, content string }{
		{"faultCode", string(health.FaultCodes), "\ufeff{\r\n\t\"a\": \"故障 {{ . }}\"\r\n}\r\n"},
		{"faultCustomization", string(health.Customization), "\xff\xfe{\x00}\x00"},
		{"switchFaultCode", string(health.SwitchCodes), "{}"},
		{"deviceNameCustomization", "deviceNameCustomization.json", "[]"},
	} {
		args = append(args, "--set-file", "files."+file.value+"="+tempFile(t, file.content))
		want[file.name] = []byte(file.content)
	}
	r := render(t, "", args...)
	if diff := cmp.Diff(want, r.configMaps["berth-ascend"].BinaryData); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestOnlyNewNamesRestartThePlugin(t *testing.T) {
	pod := func(values string) corev1.PodTemplateSpec { return render(t, values).pod(t, "") }
	if diff := cmp.Diff(pod(""), pod(`files: {faultCode: "{}"}`)); diff != "" {
		t.Errorf("a fault table changes the pod:\n%s", diff)
	}
	if cmp.Equal(pod(`files: {deviceNameCustomization: "[]"}`), pod(`files: {deviceNameCustomization: "[{}]"}`)) {
		t.Error("new names leave the pod as it was")
	}
}
