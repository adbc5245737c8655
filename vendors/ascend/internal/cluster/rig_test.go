package cluster

import (
	"context"
	"encoding/json"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/sirupsen/logrus"
	logtest "github.com/sirupsen/logrus/hooks/test"
	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/ascend/mindcluster"
	"github.com/berth/berth/test/apitest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	infoName     = mindcluster.DeviceInfoPrefix + "n1"
	separatedKey = "ManuallySeparateNPU"
)

type chips = []ascend.PhysicalID

// pipes is a network in memory, so that HTTP can run on synctest's clock.
type pipes struct {
	accepted chan net.Conn
	closed   chan struct{}
}

func (p pipes) Addr() net.Addr { return &net.UnixAddr{} }
func (p pipes) Close() error   { close(p.closed); return nil }

func (p pipes) Accept() (net.Conn, error) {
	select {
	case conn := <-p.accepted:
		return conn, nil
	case <-p.closed:
		return nil, net.ErrClosed
	}
}

func serveInMemory(t *testing.T, handler http.Handler) http.RoundTripper {
	network, server := pipes{make(chan net.Conn), make(chan struct{})}, &http.Server{Handler: handler}
	go func() { _ = server.Serve(network) }()
	t.Cleanup(func() {
		pass(time.Second)
		_ = server.Close()
	})
	return &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
		near, far := net.Pipe()
		network.accepted <- far
		return near, nil
	}}
}

// pass lets fake time go by, and everything that is due happen.
func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// rig is a server, and a plugin's loop reduced to its dealings with a Link.
type rig struct {
	*testing.T
	*apitest.Server
	transport http.RoundTripper
	names     ascend.Names
	logs      *logtest.Hook
	link      *Link
	stop      func()

	mu        sync.Mutex
	wakes     int
	rewinds   int
	paused    bool
	unhealthy []ascend.DeviceName
	separated chips
	released  chips
	metadata  func(Node) mindcluster.NodeMetadata
	memo      []byte
}

func scenario(t *testing.T, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{T: t, Server: apitest.New(), names: ascend.NamesOf(ascend.Family910B), memo: []byte("{}")}
		r.transport = serveInMemory(t, r.Server)
		r.metadata = func(Node) mindcluster.NodeMetadata {
			return mindcluster.NodeMetadata{Labels: map[string]string{"ours": "yes"}}
		}
		r.Put(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "n1"}})
		test(r)
	})
}

// forBothRoles runs a scenario with watches, and with polling.
func forBothRoles(t *testing.T, test func(*rig)) {
	for name, role := range map[string]apitest.Role{"watching": nil, "polling": apitest.NarrowRole()} {
		t.Run(name, func(t *testing.T) {
			scenario(t, func(r *rig) {
				r.SetRole(role)
				test(r)
			})
		})
	}
}

func (r *rig) behindEdge() *apitest.Edge {
	edge := apitest.NewEdge("http://cloud.invalid", r.transport)
	r.transport = serveInMemory(r.T, edge)
	return edge
}

// start runs a new Link with the saved memo, and lets it settle.
func (r *rig) start() {
	wake := make(chan struct{}, 1)
	log, hook := logtest.NewNullLogger()
	cfg := Config{Node: "n1", Pod: "plugin", SlowNode: true, Log: log, Changed: func() {
		select {
		case wake <- struct{}{}:
		default:
		}
	}}
	r.must(json.Unmarshal(r.memo, &cfg.Memo))
	link, err := newLink(cfg, &rest.Config{Host: "http://api.invalid", Transport: r.transport})
	r.must(err)
	r.link, r.logs = link, hook
	r.change(func() {})

	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { link.Run(ctx) })
	running.Go(func() {
		for {
			select {
			case <-wake:
				r.change(func() { r.wakes++ })
			case <-ctx.Done():
				return
			}
		}
	})
	r.stop = func() { cancel(); running.Wait() }
	r.Cleanup(r.stop)
	pass(5 * time.Second)
}

// change is one turn of the loop.
func (r *rig) change(edit func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if edit(); r.paused {
		return
	}
	r.memo, _ = json.Marshal(r.link.PublishDeviceInfo(func(edits Edits) mindcluster.DeviceInfo {
		r.released = append(r.released, edits.Released...)
		r.separated = union(without(r.separated, edits.Released), edits.Inherited.Separated)
		return r.info()
	}))
	r.link.PublishNode(func(node Node) mindcluster.NodeMetadata {
		if node.Rewound {
			r.rewinds++
		}
		return r.metadata(node)
	})
}

func (r *rig) info() mindcluster.DeviceInfo {
	escalations := mindcluster.Escalations{Separated: r.separated, Reasons: map[ascend.PhysicalID][]health.Escalation{}}
	for _, id := range r.separated {
		escalations.Reasons[id] = []health.Escalation{{Code: 0x80C98008, Level: ascend.ManuallySeparateNPU, Type: health.ByFrequency}}
	}
	return mindcluster.DeviceInfo{Family: ascend.Family910B, Names: r.names, Unhealthy: r.unhealthy, Escalations: escalations}
}

func (r *rig) separate(ids ...ascend.PhysicalID) {
	r.change(func() { r.separated = union(r.separated, ids) })
}

func (r *rig) fail(id ascend.PhysicalID) {
	r.change(func() { r.unhealthy = []ascend.DeviceName{r.names.Chip(id)} })
}

func (r *rig) stored() *corev1.ConfigMap { return r.ConfigMap(mindcluster.Namespace, infoName) }

func (r *rig) editInfo(edit func(*corev1.ConfigMap)) {
	r.Helper()
	r.equal("the ConfigMap exists", apitest.Edit(r.Server, mindcluster.Namespace, infoName, edit), true)
}

func (r *rig) editList(text string) {
	r.Helper()
	r.editInfo(func(c *corev1.ConfigMap) { c.Data[separatedKey] = text })
}

// expect checks the loop's state, and that the ConfigMap shows that state.
func (r *rig) expect(separated, released chips) {
	r.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.equal("separated", r.separated, separated)
	r.equal("released", r.released, released)
	stored := r.stored()
	if stored == nil {
		r.Fatal("there is no ConfigMap")
	}
	stamp, _ := mindcluster.UpdateTime(stored.Data)
	r.equal("data", stored.Data, r.info().Data(stamp, stored.Data))
	r.equal("label", stored.Labels[mindcluster.ConsumerLabel], "true")
}

func (r *rig) expectRisingTimes() {
	r.Helper()
	var last int64
	var lastInfo string
	for _, version := range apitest.Versions[*corev1.ConfigMap](r.Server, infoName) {
		stamp, intact := mindcluster.UpdateTime(version.Data)
		if info := version.Data["DeviceInfoCfg"]; intact && info != lastInfo {
			if stamp <= last {
				r.Fatalf("UpdateTime %d follows %d", stamp, last)
			}
			last, lastInfo = stamp, info
		}
	}
}

func (r *rig) logged(level logrus.Level, text string) (count int) {
	for _, entry := range r.logs.AllEntries() {
		if entry.Level == level && strings.Contains(entry.Message, text) {
			count++
		}
	}
	return count
}

func (r *rig) podNames() (names []string, current bool) {
	pods, current := r.link.Pods()
	for _, pod := range pods {
		names = append(names, pod.Name)
	}
	slices.Sort(names)
	return names, current
}

func (r *rig) expectPods(current bool, names ...string) {
	r.Helper()
	have, isCurrent := r.podNames()
	r.equal("pods", have, names)
	r.equal("current", isCurrent, current)
}

func (r *rig) addPod(name string) PodRef {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name}, Spec: corev1.PodSpec{NodeName: "n1"}}
	r.Delete(pod)
	r.Put(pod)
	return PodRef{PodUID(pod.UID), "default", name}
}

func systemConfigMap(name string, data map[string]string) *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: mindcluster.Namespace, Name: name}, Data: maps.Clone(data)}
}

func (r *rig) equal(what string, got, want any) {
	r.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		r.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}
