package mirror

import (
	"context"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	logtest "github.com/sirupsen/logrus/hooks/test"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/framework/kubelettest"
	"github.com/berth/berth/framework/podresources"
	"github.com/berth/berth/test/apitest"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
)

const (
	resetDir = "user/restore/reset/ns.reset-config-train"
	traceDir = "user/cluster-info/datatrace-config/ns.data-trace-train"
)

// rig is a mirror whose views of the pods the test supplies.
type rig struct {
	*testing.T
	*mirror
	host       string
	api        *apitest.Server
	kubeconfig string
	node       *kubelettest.Kubelet
	logs       *logtest.Hook
}

func newRig(t *testing.T) *rig {
	host, err := os.MkdirTemp("", "mirror")
	r := &rig{T: t, host: host, api: apitest.Start(t)}
	r.must(err)
	r.kubeconfig = r.api.Kubeconfig
	t.Cleanup(func() { r.must(os.RemoveAll(host)) })
	for _, k := range kinds() {
		r.must(os.MkdirAll(r.path(k.dir), 0o755))
	}
	r.node, err = kubelettest.Start(kubelettest.Config{PluginDir: r.path("plugins"), PodResourcesSocket: r.path("pods.sock")})
	r.must(err)
	t.Cleanup(r.node.Stop)
	r.admit("plugin")
	return r
}

func (r *rig) start() bool {
	log, hook := logtest.NewNullLogger()
	link, err := cluster.New(cluster.Config{Kubeconfig: r.kubeconfig, Node: "n1", Log: log, Changed: func() {}})
	r.must(err)
	r.logs, r.mirror = hook, &mirror{link: link, kubelet: podresources.New(r.path("pods.sock")), log: log}
	r.Cleanup(r.close)
	return r.open(r.host)
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) path(name string) string { return filepath.Join(r.host, name) }

func (r *rig) admit(name string) kubelettest.Pod {
	pod := kubelettest.Pod{Namespace: "ns", Name: name, Containers: []kubelettest.Container{{Name: "main"}}}
	_, err := r.node.Admit(r.Context(), pod)
	r.must(err)
	return pod
}

func podOf(job, name string) cluster.Pod {
	return cluster.Pod{PodRef: cluster.PodRef{UID: cluster.PodUID(name), Namespace: "ns", Name: name}, Labels: map[string]string{"volcano.sh/job-name": job}}
}

// view shows pods twice. The rig has no grace, so that is enough for any removal.
func (r *rig) view(current bool, pods ...cluster.Pod) {
	for range 2 {
		r.step(context.Background(), append(pods, podOf("", "plugin")), current)
	}
}

func (r *rig) put(name string, data map[string]string) *corev1.ConfigMap {
	o := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, Labels: map[string]string{"reset": "true"}}, Data: data}
	r.api.Put(o)
	return o
}

func (r *rig) leftover() {
	r.must(os.Mkdir(r.path(resetDir), 0o744))
	r.must(os.WriteFile(r.path(resetDir+"/reset.json"), []byte("old"), 0o644))
}

func (r *rig) eventually(what string, ok func() bool) {
	r.Helper()
	for deadline := time.Now().Add(time.Minute); !ok(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			r.Fatal("gave up waiting for", what)
		}
	}
}

func (r *rig) read(name string) string {
	text, err := os.ReadFile(r.path(name))
	if err != nil {
		return "absent"
	}
	return string(text)
}

func (r *rig) await(name, want string) {
	r.Helper()
	r.eventually(name+" to be "+want, func() bool { return r.read(name) == want })
}

func (r *rig) stat(name string) os.FileInfo {
	r.Helper()
	info, err := os.Stat(r.path(name))
	r.must(err)
	return info
}

func (r *rig) expectFolder(when string, want bool) {
	r.Helper()
	if _, err := os.Stat(r.path(resetDir)); (err == nil) != want {
		r.Fatalf("%s: the folder exists: %v, want %v", when, err == nil, want)
	}
}

func TestFilesFollowTheirConfigMapsInTheSameFolder(t *testing.T) {
	r := newRig(t)
	r.leftover()
	mounted := r.stat(resetDir)
	r.put("reset-config-train", map[string]string{"reset.json": "1", "restartType": "podReschedule", "checkCode": "x"})
	r.put("reset-config-elsewhere", map[string]string{"reset.json": "1"})
	r.start()
	pod := podOf("", "a")
	pod.Labels["training.kubeflow.org/job-name"] = "train"
	r.view(true, pod)
	r.await(resetDir+"/reset.json", "1")
	r.await(resetDir+"/restartType", "podReschedule")
	r.await(resetDir+"/checkCode", "absent")
	r.put("data-trace-train", map[string]string{"profilingSwitch": "on"})
	r.await(traceDir+"/profilingSwitch", "on")
	for name, want := range map[string]os.FileMode{resetDir: 0o755, traceDir: 0o755, resetDir + "/reset.json": 0o644} {
		if got := r.stat(name).Mode().Perm(); got != want {
			t.Errorf("%s has mode %v, want %v", name, got, want)
		}
	}
	r.api.Delete(r.put("reset-config-train", map[string]string{"reset.json": "2"}))
	r.await(resetDir+"/reset.json", "absent")
	r.await(resetDir+"/restartType", "absent")
	if !os.SameFile(mounted, r.stat(resetDir)) {
		t.Error("the mounted folder was replaced")
	}
	for _, request := range r.api.Requests() {
		if request.Namespace != "ns" || !strings.HasSuffix(request.FieldSelector, "-train") {
			t.Errorf("%+v reaches beyond this node's jobs", request)
		}
	}
}

func TestReaderNeverSeesPartOfAFile(t *testing.T) {
	const size = 200_000
	r := newRig(t)
	r.start()
	r.view(true, podOf("train", "a"))
	write := func(letter rune) {
		text := strings.Repeat(string(letter), size)
		r.put("reset-config-train", map[string]string{"reset.json": text})
		r.eventually("the update", func() bool { return r.read(resetDir+"/reset.json") == text })
	}
	write('a')
	ctx, cancel := context.WithCancel(t.Context())
	var reader sync.WaitGroup
	defer reader.Wait()
	defer cancel()
	reader.Go(func() {
		for ctx.Err() == nil {
			if text := r.read(resetDir + "/reset.json"); len(text) != size {
				t.Errorf("read %d bytes", len(text))
				return
			}
		}
	})
	for _, letter := range "bcdefgh" {
		write(letter)
	}
}

func TestFolderStaysUntilTheLastPodHasSurelyGone(t *testing.T) {
	r := newRig(t)
	r.start()
	a, b := r.admit("a"), r.admit("b")
	r.view(true, podOf("train", "a"), podOf("train", "b"))
	r.must(r.node.Remove(a))
	r.view(true, podOf("train", "b"))
	r.expectFolder("with one pod left", true)
	r.view(true)
	r.expectFolder("with a partial list", true)
	r.put("reset-config-train", map[string]string{"reset.json": "1"})
	r.await(resetDir+"/reset.json", "1")

	r.must(r.node.Remove(b))
	r.view(false)
	r.expectFolder("with a stale view", true)
	r.must(r.node.SetFaults(kubelettest.Faults{HidePods: true}))
	r.view(true)
	r.expectFolder("with a kubelet that has just started", true)
	r.must(r.node.SetFaults(kubelettest.Faults{}))
	r.grace = time.Hour
	r.view(true)
	r.expectFolder("within the grace", true)
	r.grace = 0
	r.view(true)
	r.expectFolder("at the end", false)
	if len(r.jobs) > 0 {
		t.Errorf("still remembered: %v", r.jobs)
	}
}

func TestLeftoversGoOnceEveryPodIsAccountedFor(t *testing.T) {
	r := newRig(t)
	r.leftover()
	r.must(os.Mkdir(r.path("user/restore/reset/notes"), 0o755))
	r.admit("hidden")
	r.start()
	r.view(true)
	r.expectFolder("with a pod of unknown job", true)
	r.view(true, podOf("", "hidden"))
	r.expectFolder("with all pods known", false)
	r.stat("user/restore/reset/notes")
}

func TestWithoutPodResourcesOnlyPodsSeenToEndCount(t *testing.T) {
	r := newRig(t)
	r.must(r.node.SetFaults(kubelettest.Faults{NoPodResources: true}))
	r.leftover()
	r.start()
	r.view(true)
	r.expectFolder("as a leftover", true)
	pod := podOf("train", "a")
	r.view(true, pod)
	r.view(true)
	r.expectFolder("after the pod vanished", true)
	pod.Deleting = true
	r.view(true, pod)
	r.expectFolder("while the pod ends", true)
	r.view(true)
	r.expectFolder("after its deletion", false)
}

func TestOfflineEdgeProxyRemovesNoFile(t *testing.T) {
	r := newRig(t)
	edge := apitest.NewEdge(r.api.URL, http.DefaultTransport)
	_, r.kubeconfig = apitest.Serve(t, edge)
	edge.SetOnline(false)
	r.leftover()
	r.put("reset-config-train", map[string]string{"reset.json": "new"})
	r.start()
	r.view(false, podOf("train", "a"))
	replica := r.jobs[job{"ns", "train"}].copies[0]
	r.eventually("the empty list", func() bool {
		replica.mu.Lock()
		defer replica.mu.Unlock()
		return !replica.unlisted.IsZero()
	})
	r.view(false, podOf("train", "a"))
	if got := r.read(resetDir + "/reset.json"); got != "old" {
		t.Fatalf("the file is %s", got)
	}
	edge.SetOnline(true)
	r.await(resetDir+"/reset.json", "new")
}

func TestConfigMapDeletedWhileDownLosesItsFiles(t *testing.T) {
	r := newRig(t)
	r.leftover()
	r.start()
	r.eventually("the removal", func() bool {
		r.view(true, podOf("train", "a"))
		return r.read(resetDir+"/reset.json") == "absent"
	})
}

func TestNamesAndLinksLeadNowhereElse(t *testing.T) {
	r := newRig(t)
	r.must(os.WriteFile(r.path("other"), []byte("kept"), 0o644))
	r.must(os.Mkdir(r.path(resetDir), 0o755))
	for _, name := range []string{"reset.json", ".reset.json.new"} {
		r.must(os.Symlink(r.path("other"), r.path(resetDir+"/"+name)))
	}
	r.put("reset-config-train", map[string]string{"reset.json": "1"})
	r.start()
	r.view(true, podOf("train", "a"), podOf("x/../y", "b"), podOf("..", "c"))
	r.await(resetDir+"/reset.json", "1")
	entries, err := os.ReadDir(r.path("user/restore/reset"))
	if err != nil || len(entries) != 1 || r.read("other") != "kept" {
		t.Errorf("folders %v, error %v, the other file %q", entries, err, r.read("other"))
	}
}

func TestFailedWriteIsToldOnceAndRetried(t *testing.T) {
	r := newRig(t)
	r.must(os.WriteFile(r.path(resetDir), nil, 0o644))
	r.put("reset-config-train", map[string]string{"reset.json": "1"})
	r.start()
	r.view(true, podOf("train", "a"))
	r.eventually("both watches", func() bool { return r.api.Count("watch", "") == 2 })
	r.must(os.Remove(r.path(resetDir)))
	r.view(true, podOf("train", "a"))
	r.await(resetDir+"/reset.json", "1")
	if lines := len(r.logs.AllEntries()); lines != 1 {
		t.Errorf("%d log lines, want 1", lines)
	}
}

func TestNarrowRoleIsToldOnce(t *testing.T) {
	r := newRig(t)
	r.api.SetRole(apitest.NarrowRole())
	r.leftover()
	r.start()
	pods := []cluster.Pod{podOf("train", "a"), podOf("other", "b")}
	r.view(true, pods...)
	r.eventually("the refusals", func() bool { return r.api.Count("", "") == 4 && r.logs.LastEntry() != nil })
	r.view(true, pods...)
	r.close()
	if lines := len(r.logs.AllEntries()); lines != 1 || r.api.Count("", "") != 4 || r.read(resetDir+"/reset.json") != "old" {
		t.Errorf("%d log lines, requests %v, file %q", lines, r.api.Requests(), r.read(resetDir+"/reset.json"))
	}
}

func TestAbsentFoldersAreNotMade(t *testing.T) {
	r := newRig(t)
	r.must(os.RemoveAll(r.path("user")))
	if r.start() || len(r.logs.AllEntries()) != len(kinds()) {
		t.Errorf("shelves %v, log %v", r.shelves, r.logs.AllEntries())
	}
}
