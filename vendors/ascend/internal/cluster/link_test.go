package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sirupsen/logrus"
	logtest "github.com/sirupsen/logrus/hooks/test"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/ascend/mindcluster"
	"github.com/berth/berth/test/apitest"
)

func TestNewNamesWhatIsMissing(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	if _, err := New(Config{Node: "n1"}); !errors.Is(err, ErrNotConfigured) {
		t.Errorf("outside a cluster: %v", err)
	}
	path := filepath.Join(t.TempDir(), "config")
	if _, err := New(Config{Node: "n1", Kubeconfig: path}); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("with a missing file: %v", err)
	}
	for _, text := range []string{"", "{broken"} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := New(Config{Node: "n1", Kubeconfig: path}); err == nil || !strings.Contains(err.Error(), path) {
			t.Errorf("with the kubeconfig %q: %v", text, err)
		}
	}
}

// overTCP runs a Link that was made from a kubeconfig. publish returns once a
// state has been written.
func overTCP(t testing.TB) (server *apitest.Server, link *Link, publish func(ascend.PhysicalID)) {
	server = apitest.Start(t)
	log, _ := logtest.NewNullLogger()
	link, err := New(Config{Kubeconfig: server.Kubeconfig, Node: "n1", Log: log, Changed: func() {}})
	if err != nil || len(server.Requests()) > 0 {
		t.Fatalf("New: %v, with the requests %v", err, server.Requests())
	}
	var running sync.WaitGroup
	running.Go(func() { link.Run(t.Context()) })
	t.Cleanup(running.Wait)
	return server, link, func(unhealthy ascend.PhysicalID) {
		names := ascend.NamesOf(ascend.Family910B)
		link.PublishDeviceInfo(func(Edits) mindcluster.DeviceInfo {
			return mindcluster.DeviceInfo{Family: ascend.Family910B, Names: names, Unhealthy: []ascend.DeviceName{names.Chip(unhealthy)}}
		})
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if err := link.AwaitDeviceInfo(ctx); err != nil {
			t.Fatal(err)
		}
	}
}

func TestPublishesOverTCP(t *testing.T) {
	server, link, publish := overTCP(t)
	publish(3)
	if info := server.ConfigMap(mindcluster.Namespace, infoName).Data["DeviceInfoCfg"]; !strings.Contains(info, `-Unhealthy":"Ascend910-3"`) {
		t.Errorf("DeviceInfoCfg is %s", info)
	}
	if err := link.PatchPod(t.Context(), PodRef{"u", "default", "a"}, map[string]string{"k": "v"}); !errors.Is(err, ErrPodGone) {
		t.Errorf("patching no pod: %v", err)
	}
}

// Each round takes a second, so run it with -benchtime=10x.
func BenchmarkFaultToConfigMap(b *testing.B) {
	_, _, publish := overTCP(b)
	publish(0)
	for id := ascend.PhysicalID(1); b.Loop(); id++ {
		b.StopTimer()
		time.Sleep(time.Second)
		b.StartTimer()
		publish(id)
	}
}

func TestIdleRequestRates(t *testing.T) {
	for name, c := range map[string]struct {
		role    apitest.Role
		limit   float64
		notices int
	}{"watching": {nil, 0.33, 0}, "polling": {apitest.NarrowRole(), 3, 4}} {
		t.Run(name, func(t *testing.T) {
			scenario(t, func(r *rig) {
				r.SetRole(c.role)
				r.start()
				before := len(r.Requests())
				pass(6 * time.Hour)
				rate := float64(len(r.Requests())-before) / 360
				if r.Logf("%.2f requests a minute, watch renewals included", rate); rate > c.limit {
					r.Errorf("that is more than %v", c.limit)
				}
				r.equal("notices of polling", r.logged(logrus.InfoLevel, "polling"), c.notices)
				r.equal("log entries", len(r.logs.AllEntries()), c.notices)
				r.expectPods(true)
			})
		})
	}
}

func TestServerAwayAtStartIsLoggedOnceAndToldSoonAfterItReturns(t *testing.T) {
	for name, mode := range map[string]apitest.Mode{"refusing": apitest.Refuse, "hanging": apitest.Hang} {
		t.Run(name, func(t *testing.T) {
			forBothRoles(t, func(r *rig) {
				r.SetMode(mode)
				r.start()
				for id := range ascend.PhysicalID(10) {
					began := time.Now()
					r.fail(id)
					r.link.Emit(mindcluster.NewEvent("Test", "", began))
					r.equal("slow-node variables", r.link.SlowNodeEnv(), map[string]string{})
					r.equal("time taken", time.Since(began), time.Duration(0))
					pass(time.Minute)
				}
				r.equal("stats", r.link.Stats(), Stats{Away: true, PendingWrites: 1, DroppedEvents: 10})
				r.equal("fault tables", r.link.FaultConfig(), FaultConfig{})
				r.SetMode(apitest.Up)
				pass(lastRetry + time.Second)
				r.expect(nil, nil)
				r.expectPods(true)
				r.equal("label", r.Node("n1").Labels["ours"], "yes")
				r.equal("outages", r.logged(logrus.WarnLevel, "is away"), 1)
				r.equal("returns", r.logged(logrus.InfoLevel, "is back"), 1)
			})
		})
	}
}

func TestStuckWriteDelaysNoOtherKind(t *testing.T) {
	scenario(t, func(r *rig) {
		pod := r.addPod("a")
		r.start()
		r.Intercept(func(request apitest.Request) error {
			if request.Resource == "pods" {
				<-r.Context().Done()
			}
			return nil
		})
		r.link.AnnotatePod(pod, map[string]string{"k": "v"})
		pass(0)
		r.fail(1)
		r.link.Emit(mindcluster.NewEvent("Test", "", time.Now()))
		pass(0)
		r.expect(nil, nil)
		r.equal("Events", len(r.Events()), 1)
	})
}

func TestNodeMetadataIsPatchedOnlyWhereItDiffersAndRestored(t *testing.T) {
	forBothRoles(t, func(r *rig) {
		r.metadata = func(Node) mindcluster.NodeMetadata {
			return mindcluster.NodeMetadata{
				Labels: map[string]string{"ours": "yes", "too": ""}, DefaultLabels: map[string]string{"servertype": "default"},
				Annotations: map[string]string{"a": "1"}, DeleteAnnotations: []string{"old"}, DeleteResources: []ascend.Resource{"huawei.com/Ascend910"},
			}
		}
		resources := corev1.ResourceList{"huawei.com/Ascend910": resource.MustParse("0"), "cpu": resource.MustParse("2")}
		apitest.Edit(r.Server, "", "n1", func(n *corev1.Node) {
			n.Labels, n.Annotations = map[string]string{"servertype": "soc"}, map[string]string{"old": "x"}
			n.Status = corev1.NodeStatus{Capacity: resources, Allocatable: resources, Addresses: []corev1.NodeAddress{
				{Type: "ExternalIP", Address: "192.0.2.9"}, {Type: "InternalIP", Address: "bad"}, {Type: "InternalIP", Address: "192.0.2.1"},
			}}
		})
		r.start()
		want, node := map[string]string{"ours": "yes", "too": "", "servertype": "soc"}, r.Node("n1")
		r.equal("labels", node.Labels, want)
		r.equal("annotations", node.Annotations, map[string]string{"a": "1"})
		r.equal("resources", len(node.Status.Capacity)+len(node.Status.Allocatable), 2)
		view, _ := r.link.Node()
		r.equal("address", view.InternalIP.String(), "192.0.2.1")

		apitest.Edit(r.Server, "", "n1", func(n *corev1.Node) { delete(n.Labels, "too") })
		pass(time.Minute)
		r.equal("labels", r.Node("n1").Labels, want)
		r.equal("patches", r.Count("patch", "nodes/status"), 2)
		for _, request := range r.Requests() {
			if strings.Contains(request.Body, `"too"`) && strings.Contains(request.Body, `"ours"`) != strings.Contains(request.Body, `"old"`) {
				r.Errorf("a patch repeats what is there: %s", request.Body)
			}
		}

		r.Put(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "n1", UID: "recreated"}})
		pass(time.Minute)
		want["servertype"] = "default"
		r.equal("labels", r.Node("n1").Labels, want)
		r.equal("annotations", r.Node("n1").Annotations, map[string]string{"a": "1"})
	})
}

func TestDeletedLabelIsSeenBeforeItCanBeOverwritten(t *testing.T) {
	forBothRoles(t, func(r *rig) {
		value, deletions := "1", -1 // The label is missing at first, too.
		var last Node
		r.metadata = func(node Node) mindcluster.NodeMetadata {
			if _, ok := node.Labels["held"]; !ok && (deletions < 0 || !maps.Equal(node.Labels, last.Labels)) {
				deletions++
			}
			last = node
			return mindcluster.NodeMetadata{Labels: map[string]string{"held": value}}
		}
		r.start()
		r.change(func() {
			apitest.Edit(r.Server, "", "n1", func(n *corev1.Node) { delete(n.Labels, "held") })
			value = "1.2"
		})
		pass(3 * time.Second)
		r.equal("deletions seen", deletions, 1)
		r.equal("label", r.Node("n1").Labels["held"], "1.2")
	})
}

func TestFaultTablesAndSlowNodeVariablesOutlastAnOutage(t *testing.T) {
	forBothRoles(t, func(r *rig) {
		r.IgnoreSelectors()
		r.start()
		r.equal("tables", r.link.FaultConfig(), FaultConfig{Revision: 1})
		tables := systemConfigMap(mindcluster.FaultConfigName, map[string]string{"PollInterval": " 30\n"})
		slow := systemConfigMap(mindcluster.SlowNodeName, map[string]string{"a": `{"data":{"PerfDumpPath":"/p"}}`})
		r.Put(tables)
		r.Put(slow)
		pass(6 * time.Minute)
		tables.Data["faultCode.json"] = "{}"
		r.Put(tables)
		pass(34 * time.Second)
		r.SetMode(apitest.Hang)
		pass(10 * time.Minute)
		r.equal("tables", r.link.FaultConfig(), FaultConfig{3, true, tables.Data})
		r.equal("variables", r.link.SlowNodeEnv(), map[string]string{"PERF_DUMP_PATH": "/p", "PERF_DUMP_CONFIG": ""})

		r.SetMode(apitest.Up)
		r.Delete(tables)
		slow.Data["b"] = "{"
		r.Put(slow)
		pass(20 * time.Minute)
		r.equal("tables", r.link.FaultConfig(), FaultConfig{Revision: 4})
		r.equal("variables", r.link.SlowNodeEnv(), map[string]string{})
		r.equal("warnings", r.logged(logrus.WarnLevel, "slow-node"), 1)
	})
}

func TestEventsArePacedBoundedAndDistinct(t *testing.T) {
	scenario(t, func(r *rig) {
		r.start()
		for range 200 {
			r.link.Emit(mindcluster.NewEvent("Test", strings.Repeat("故障", 500), time.Now()))
		}
		pass(0)
		r.equal("Events at once", len(r.Events()), 10)
		pass(time.Minute + time.Second)
		r.equal("Events after a minute", len(r.Events()), 20)
		pass(time.Hour)
		dropped := int(r.link.Stats().DroppedEvents)
		r.equal("created and dropped", len(r.Events())+dropped, 200)
		r.equal("the queue is bounded", dropped >= 89, true)
	})
}

func TestEventsMatchTheObservedOnes(t *testing.T) {
	text, err := os.ReadFile("../../../../../shared/samples/observed/events.json")
	if errors.Is(err, fs.ErrNotExist) {
		t.Skip("the observed samples are absent")
	}
	scenario(t, func(r *rig) {
		var observed []*corev1.Event
		r.must(err)
		text := strings.NewReplacer("ascend-device-plugin-daemonset-abcde", "plugin", "node-1", "n1").Replace(string(text))
		r.must(json.Unmarshal([]byte(text), &observed))
		r.start()
		inv := ascend.Inventory{Family: ascend.Family910B, Chips: []ascend.Chip{{Address: ascend.Address{Card: 3, Logic: 3}, Physical: 3}}}
		for i, assertion := range []ascend.Assertion{ascend.Raised, ascend.Recovered} {
			r.link.Emit(mindcluster.FaultEvent("n1", inv, r.names, health.Notice{
				Chip: 3, Time: observed[i].EventTime.UTC(), Assertion: assertion, Code: 0x80E18402, Level: ascend.SeparateNPU,
			}))
		}
		pass(0)
		got := r.Events()
		for i, e := range got {
			e.TypeMeta, e.ResourceVersion, e.UID, e.CreationTimestamp = metav1.TypeMeta{}, "", observed[i].UID, observed[i].CreationTimestamp
		}
		r.equal("Events", got, observed)
	})
}
