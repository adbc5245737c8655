package cluster

import (
	"errors"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sirupsen/logrus"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/yaml"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/test/apitest"
)

func TestPodIsTrimmedAndOnlyThisNodesAreKept(t *testing.T) {
	scenario(t, func(r *rig) {
		var pod corev1.Pod
		r.must(yaml.UnmarshalStrict([]byte(`
metadata:
  {name: a, namespace: ns, uid: u, labels: {l: v}, annotations: {k: v},
   creationTimestamp: "2024-01-01T00:00:00Z", deletionTimestamp: "2024-01-02T00:00:00Z"}
spec:
  nodeName: n1
  initContainers:
  - {name: i, resources: {limits: {huawei.com/npu-core: 1k}}}
  - {name: s, restartPolicy: Always}
  containers:
  - name: c
    resources: {limits: {cpu: 500m, huawei.com/Ascend910: 2, huawei.com/npu: 0}}
    env:
    - {name: CHIPS, valueFrom: {fieldRef: {fieldPath: "metadata.annotations['huawei.com/Ascend910']"}}}
    - {name: NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  volumes:
  - {name: a, downwardAPI: {items: [{path: a, fieldRef: {fieldPath: "metadata.annotations['one']"}}]}}
  - {name: b, projected: {sources: [{downwardAPI: {items: [{path: b, fieldRef: {fieldPath: "metadata.annotations['two']"}}]}}]}}
status: {phase: Failed, reason: Evicted, startTime: "2024-01-01T00:00:01Z"}`), &pod))
		r.Put(&pod)
		r.IgnoreSelectors()
		for _, name := range []string{"listed", "watched"} {
			other := pod.DeepCopy()
			other.Name, other.UID, other.Spec.NodeName = name, "", "n2"
			if r.Put(other); name == "listed" {
				r.start()
			}
		}
		pass(0)

		want := []Pod{{
			PodRef: PodRef{"u", "ns", "a"}, Labels: pod.Labels, Annotations: pod.Annotations, Created: pod.CreationTimestamp.Time,
			Deleting: true, Phase: "Failed", Reason: "Evicted", Started: true, VolumeAnnotations: []string{"one", "two"},
			Containers: []Container{
				{Name: "i", Kind: InitContainer, Limits: map[ascend.Resource]int{"huawei.com/npu-core": 1000}},
				{Name: "s", Kind: SidecarContainer},
				{"c", AppContainer, map[ascend.Resource]int{"huawei.com/Ascend910": 2}, map[string]string{"CHIPS": "huawei.com/Ascend910"}},
			},
		}}
		cached, _ := r.link.Pods()
		r.equal("cached", cached, want)
		listed, err := r.link.ListPods(r.Context())
		r.must(err)
		r.equal("listed", listed, want)
		got := cached[0]
		r.equal("terminal, reads", []bool{got.Terminal(), got.Reads("huawei.com/Ascend910"), got.Reads("two"), got.Reads("k")}, []bool{true, true, true, false})
		for _, request := range r.Requests() {
			if request.Resource == "pods" {
				r.equal("selector", request.FieldSelector, "spec.nodeName=n1")
			}
		}
	})
}

func TestStatusNoiseIsNoNews(t *testing.T) {
	scenario(t, func(r *rig) {
		r.addPod("a")
		r.start()
		before := r.wakes
		apitest.Edit(r.Server, "default", "a", func(p *corev1.Pod) { p.Status.PodIP = "192.0.2.7" })
		apitest.Edit(r.Server, "", "n1", func(n *corev1.Node) { n.Status.NodeInfo.BootID = "b" })
		r.EndWatches(false)
		pass(time.Second)
		r.equal("wakes", r.wakes, before)
		apitest.Edit(r.Server, "default", "a", func(p *corev1.Pod) { p.Status.Phase = corev1.PodSucceeded })
		pass(0)
		r.equal("wakes", r.wakes, before+1)
	})
}

func TestPodsAreStaleDuringAnOutageAndCatchUpAfterIt(t *testing.T) {
	scenario(t, func(r *rig) {
		r.addPod("a")
		r.addPod("b")
		r.start()
		r.expectPods(true, "a", "b")
		r.SetMode(apitest.Refuse)
		r.Delete(r.Pod("default", "a"))
		second := r.addPod("b")
		pass(10 * time.Minute)
		r.expectPods(false, "a", "b")
		r.SetMode(apitest.Up)
		pass(lastRetry)
		r.expectPods(true, "b")
		pods, _ := r.link.Pods()
		r.equal("the pod", pods[0].PodRef, second)

		pass(time.Minute)
		r.EndWatches(true)
		r.addPod("c")
		pass(time.Second)
		r.expectPods(true, "b", "c")
	})
}

func TestPatchNeverReachesAnotherPodOfTheSameName(t *testing.T) {
	scenario(t, func(r *rig) {
		first := r.addPod("a")
		r.start()
		marks := map[string]string{"k": "v"}
		r.must(r.link.PatchPod(r.Context(), first, marks))
		pods, _ := r.link.Pods()
		r.equal("cached annotations", pods[0].Annotations, marks)

		r.addPod("a")
		r.equal("gone", errors.Is(r.link.PatchPod(r.Context(), first, marks), ErrPodGone), true)
		r.equal("gone", errors.Is(r.link.PatchPod(r.Context(), PodRef{"u", "default", "none"}, marks), ErrPodGone), true)
		for range 3 {
			r.link.AnnotatePod(first, marks)
			pass(time.Minute)
		}
		r.equal("annotations", r.Pod("default", "a").Annotations, map[string]string{})
		r.equal("patches", r.Count("patch", "pods"), 4)

		r.Delete(r.Pod("default", "a"))
		pass(0)
		r.equal("remembered pods", len(r.link.pods.wanted), 0)
	})
}

func TestDirectCallsAreBoundedUnthrottledAndWaitOutThrottling(t *testing.T) {
	scenario(t, func(r *rig) {
		pod, marks := r.addPod("a"), map[string]string{"k": "v"}
		r.start()
		began := time.Now()
		for range 50 {
			r.must(r.link.PatchPod(r.Context(), pod, marks))
		}
		r.equal("time for 50 patches", time.Since(began), time.Duration(0))

		r.Intercept(func(apitest.Request) error {
			r.Intercept(nil)
			return apierrors.NewTooManyRequests("staged", 1)
		})
		r.must(r.link.PatchPod(r.Context(), pod, marks))

		r.SetMode(apitest.Hang)
		began = time.Now()
		_, listErr := r.link.ListPods(r.Context())
		patchErr := r.link.PatchPod(r.Context(), pod, marks)
		r.equal("failed, failed, gone", []bool{listErr != nil, patchErr != nil, errors.Is(patchErr, ErrPodGone)}, []bool{true, true, false})
		r.equal("time", time.Since(began), 2*requestTimeout)
	})
}

func TestAnnotationsAreWrittenOnceAndRestored(t *testing.T) {
	scenario(t, func(r *rig) {
		pod, marks := r.addPod("a"), map[string]string{"k": "v", "other": "v"}
		r.start()
		r.SetMode(apitest.Refuse)
		r.link.AnnotatePod(pod, marks)
		pass(time.Minute)
		r.SetMode(apitest.Up)
		pass(lastRetry)
		r.equal("annotations", r.Pod("default", "a").Annotations, marks)

		before := r.Count("patch", "pods")
		r.stop()
		r.start()
		r.link.AnnotatePod(pod, marks)
		pass(time.Minute)
		r.equal("patches", r.Count("patch", "pods"), before)

		apitest.Edit(r.Server, "default", "a", func(p *corev1.Pod) { p.Annotations["k"] = "changed" })
		pass(0)
		r.equal("annotations", r.Pod("default", "a").Annotations, marks)
		r.equal("patches", r.Count("patch", "pods"), before+1)
	})
}

func TestRefusedAnnotationsDoNotSpin(t *testing.T) {
	scenario(t, func(r *rig) {
		pod := r.addPod("a")
		r.start()
		r.SetRole(apitest.Role{})
		for range 60 {
			r.link.AnnotatePod(pod, map[string]string{"k": "v"})
			pass(time.Second)
		}
		r.equal("patches", r.Count("patch", "pods"), 1)
		r.equal("warnings", r.logged(logrus.WarnLevel, "annotating pods"), 1)
		r.SetRole(nil)
		pass(10 * time.Minute)
		r.equal("annotation", r.Pod("default", "a").Annotations["k"], "v")
	})
}

func TestServerThatForbidsEverythingWhileStartingIsWatchedAgain(t *testing.T) {
	scenario(t, func(r *rig) {
		r.start()
		r.SetRole(apitest.Role{})
		r.EndWatches(true)
		pass(time.Second)
		r.expectPods(false)
		r.SetRole(nil)
		pass(time.Minute)
		r.expectPods(true)
		r.Delete(r.stored())
		pass(0)
		r.expect(nil, nil)
	})
}

func TestPodsFromAnEdgeCacheAreUsedButNotCurrent(t *testing.T) {
	scenario(t, func(r *rig) {
		r.addPod("a")
		edge, lists := r.behindEdge(), atomic.Int32{}
		r.transport = serveInMemory(r.T, http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			if request.URL.Path == "/api/v1/pods" {
				lists.Add(1)
			}
			edge.ServeHTTP(w, request)
		}))
		r.start()
		r.stop()
		r.Intercept(func(request apitest.Request) error {
			if request.Resource == "pods" {
				return apierrors.NewServiceUnavailable("staged")
			}
			return nil
		})
		r.start()
		r.addPod("b")
		pass(time.Minute)
		r.expectPods(false, "a")
		lists.Store(0)
		if pass(time.Hour); lists.Load() > 80 {
			r.Errorf("%d requests for pods in an hour", lists.Load())
		}
		r.Intercept(nil)
		pass(time.Minute)
		r.expectPods(true, "a", "b")

		edge.SetOnline(false)
		_, err := r.link.ListPods(r.Context())
		r.equal("a direct list failed", err != nil, true)
		pass(time.Second)
		r.expectPods(false, "a", "b")
	})
}
