package cluster

import (
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/ascend/mindcluster"
	"github.com/berth/berth/test/apitest"
)

func TestEdgeCacheIsNeverTakenForAnEdit(t *testing.T) {
	scenario(t, func(r *rig) {
		edge := r.behindEdge()
		r.start()
		// With its feed broken, the proxy keeps the version from before the separation.
		r.Intercept(failing("list", "watch"))
		r.EndWatches(false)
		r.separate(2)
		pass(2 * time.Second)
		edge.SetOnline(false)
		r.fail(1)
		pass(time.Minute)
		r.stop()
		r.start()
		r.Intercept(nil)
		edge.SetOnline(true)
		pass(10 * time.Second)
		r.expect(chips{2}, nil)
	})
}

func TestEdgeCopyOfADeletedConfigMapDoesNotStopItsRecreation(t *testing.T) {
	scenario(t, func(r *rig) {
		r.behindEdge()
		r.start()
		r.Intercept(failing("list", "watch"))
		r.EndWatches(false)
		pass(0)
		r.Delete(r.stored())
		r.fail(1)
		pass(time.Second)
		r.expect(nil, nil)
	})
}

func TestStartBehindAnOfflineEdgeProxy(t *testing.T) {
	scenario(t, func(r *rig) {
		r.separated = chips{2}
		r.Put(systemConfigMap(infoName, r.info().Data(time.Now().Unix(), nil)))
		r.Put(systemConfigMap(mindcluster.FaultConfigName, map[string]string{"faultCode.json": "{}"}))
		r.addPod("a")
		r.separated = nil
		edge := r.behindEdge()
		edge.SetOnline(false)
		r.start()
		r.fail(1)
		pass(time.Minute)
		r.expectPods(false)
		r.equal("away", r.link.Stats().Away, true)

		edge.SetOnline(true)
		pass(10 * time.Second)
		r.expect(chips{2}, nil)
		r.expectPods(true, "a")
		r.equal("label", r.Node("n1").Labels["ours"], "yes")
		r.equal("fault tables", r.link.FaultConfig().Found, true)
		r.equal("stats", r.link.Stats(), Stats{})
	})
}

func TestEdgeProxyThatHidesARefusedListIsPolled(t *testing.T) {
	scenario(t, func(r *rig) {
		r.SetRole(apitest.NarrowRole())
		edge := r.behindEdge()
		edge.SetOnline(false)
		r.start()
		r.separate(2)
		edge.SetOnline(true)
		pass(10 * time.Second)
		r.equal("label", r.Node("n1").Labels["ours"], "yes")

		r.editList("")
		r.Put(systemConfigMap(mindcluster.FaultConfigName, map[string]string{"faultCode.json": "{}"}))
		pass(6 * time.Minute)
		r.expect(nil, chips{2})
		r.equal("fault tables", r.link.FaultConfig().Found, true)
	})
}

func TestRestoredBackupIsBroughtUpToDateAndReleasesNothing(t *testing.T) {
	for name, role := range map[string]apitest.Role{"watching": nil, "polling": apitest.NarrowRole()} {
		t.Run(name, func(t *testing.T) {
			scenario(t, func(r *rig) {
				var serving atomic.Pointer[apitest.Server]
				serving.Store(r.Server)
				r.transport = serveInMemory(r.T, http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
					serving.Load().ServeHTTP(w, request)
				}))
				r.SetRole(role)
				r.start()
				info, node := r.stored(), r.Node("n1")
				r.separate(2)
				r.fail(1)
				r.change(func() {
					r.metadata = func(Node) mindcluster.NodeMetadata {
						return mindcluster.NodeMetadata{Labels: map[string]string{"held": "1"}}
					}
				})
				pass(10 * time.Minute)

				lost := r.Server
				r.Server = apitest.New()
				r.SetRole(role)
				r.Put(node)
				r.Put(info)
				serving.Store(r.Server)
				lost.EndWatches(true)
				pass(time.Minute)
				r.expect(chips{2}, nil)
				r.equal("labels", r.Node("n1").Labels, map[string]string{"ours": "yes", "held": "1"})
				r.change(func() { r.equal("rewinds", r.rewinds, 1) })
			})
		})
	}
}

func TestStaleCopiesCauseFewWritesAndReleaseNothing(t *testing.T) {
	scenario(t, func(r *rig) {
		r.SetRole(apitest.NarrowRole())
		r.behindEdge()
		r.start()
		pass(time.Minute)
		r.SetRole(apitest.Role{"configmaps": {"update"}, "nodes/status": {"patch"}, "pods": {"list", "watch"}})
		r.separate(2)
		var shown []string // The label's values; it is absent until our patch is answered.
		r.change(func() {
			r.metadata = func(node Node) mindcluster.NodeMetadata {
				shown = slices.Compact(append(shown, node.Labels["held"]))
				return mindcluster.NodeMetadata{Labels: map[string]string{"held": "1"}}
			}
		})
		pass(time.Hour)
		r.change(func() { r.equal("values shown", shown, []string{"", "1"}) })
		r.expect(chips{2}, nil)
		r.equal("labels", r.Node("n1").Labels, map[string]string{"ours": "yes", "held": "1"})
		if updates, patches := r.Count("update", "configmaps"), r.Count("patch", "nodes/status"); max(updates, patches) > 15 {
			r.Errorf("%d updates and %d patches in an hour", updates, patches)
		}
	})
}
