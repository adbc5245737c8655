package ledger_test

import (
	"testing"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/podresources"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/ledger"
)

const resource = "example.com/npu"

type resolver struct{}

func (resolver) Serves(name framework.ResourceName) bool { return name == resource }

func (resolver) Resolve(_ framework.ResourceName, ids []framework.DeviceID, _ *cluster.Pod) map[framework.DeviceID]ascend.Device {
	return map[framework.DeviceID]ascend.Device{ids[0]: {}}
}

// look is one piece of evidence about the ID "a" and the pod "job".
type look func(*ledger.Evidence)

func kubelet(instance podresources.Instance, pods ...string) look {
	return func(e *ledger.Evidence) {
		e.Listing = &podresources.Snapshot{Kubelet: instance}
		for _, name := range pods {
			e.Listing.Pods = append(e.Listing.Pods, podresources.Pod{Name: name})
		}
	}
}

func shown(e *ledger.Evidence) {
	e.Listing.Pods[0].Containers = []podresources.Container{{Devices: map[framework.ResourceName][]framework.DeviceID{resource: {"a"}}}}
}

func stored(e *ledger.Evidence) {
	e.Checkpoint = []podresources.CheckpointEntry{{PodUID: "uid", Resource: resource, IDs: []framework.DeviceID{"a"}}}
}

func api(uid cluster.PodUID, phase string) look {
	return func(e *ledger.Evidence) {
		e.PodsCurrent, e.Pods = true, []cluster.Pod{{PodRef: cluster.PodRef{UID: uid, Name: "job"}, Phase: phase}}
	}
}

func apiEmpty(e *ledger.Evidence)   { e.PodsCurrent = true }
func noSocket(e *ledger.Evidence)   { e.NoSocket = true }
func unreadable(e *ledger.Evidence) { e.CheckpointRead = false }
func atOnce(e *ledger.Evidence)     { e.Started = e.Started.Add(time.Second - time.Minute) }
func earlier(e *ledger.Evidence)    { e.Started = e.Started.Add(-time.Hour) }

func TestAGrantGoesOnlyWhenItsPodIsConfirmedGone(t *testing.T) {
	running := []look{kubelet("1", "job"), shown, stored, api("uid", "Running")}
	initOnly := []look{kubelet("1", "job"), stored, api("uid", "Running")}
	for name, tc := range map[string]struct {
		history [][]look
		kept    bool
	}{
		"in flight":                               {[][]look{{kubelet("1", "job"), atOnce}}, true},
		"evidence from before it":                 {[][]look{{kubelet("1"), earlier}}, true},
		"its admission failed":                    {[][]look{{kubelet("1", "other")}}, false},
		"perhaps failed, checkpoint unreadable":   {[][]look{{kubelet("1", "other"), unreadable}}, true},
		"only an init container had it":           {[][]look{initOnly, initOnly}, true},
		"and then its pod ends":                   {[][]look{initOnly, {kubelet("1"), stored}}, false},
		"and an old kubelet lists the ended pod":  {[][]look{initOnly, {kubelet("1", "job"), stored, api("uid", "Succeeded")}}, false},
		"the same kubelet drops it":               {[][]look{running, {kubelet("1"), stored}, {kubelet("1"), stored}}, false},
		"the kubelet is down":                     {[][]look{running, {apiEmpty}}, true},
		"a new kubelet has no pods yet":           {[][]look{running, {kubelet("2"), stored, apiEmpty}}, true},
		"a new kubelet has static pods only":      {[][]look{running, {kubelet("2", "static"), stored}}, true},
		"a new kubelet has lost its checkpoint":   {[][]look{running, {kubelet("2", "static"), api("uid", "Running")}}, true},
		"it ended while the kubelet was down":     {[][]look{running, {kubelet("2", "other"), stored, apiEmpty}}, false},
		"a namesake has other devices":            {[][]look{running, {kubelet("2", "job"), stored}}, false},
		"an init container's pod has a namesake":  {[][]look{initOnly, {kubelet("1", "job"), stored, api("other", "Pending")}}, false},
		"deleted by force, and still shown":       {[][]look{running, {kubelet("1", "job"), shown, stored, apiEmpty}}, true},
		"no socket, and no API server":            {[][]look{{noSocket, stored}, {noSocket, stored}}, true},
		"no socket, and the API server saw it go": {[][]look{{noSocket, stored, api("uid", "Running")}, {noSocket, stored, apiEmpty}}, false},
	} {
		allocated := time.Unix(1700000000, 0)
		l := ledger.New(nil)
		l.Enter([]ledger.Grant{{Key: ledger.Key{Resource: resource, ID: "a"}, Device: &ascend.Device{}, At: allocated}})
		for _, looks := range tc.history {
			e := ledger.Evidence{Started: allocated.Add(time.Minute), CheckpointRead: true}
			for _, look := range looks {
				look(&e)
			}
			l.Reconcile(e, resolver{})
		}
		if got := l.Grants(); (len(got) == 1) != tc.kept {
			t.Errorf("%s: the ledger has %+v", name, got)
		}
	}
}

func TestANamesakeEndsAYoungGrantUnlessTheCacheMayLag(t *testing.T) {
	fresh := func(e *ledger.Evidence) { e.PodsFresh = true }
	own, namesake := api("uid", "Pending"), api("other", "Pending")
	for name, tc := range map[string]struct {
		history [][]look
		kept    bool
	}{
		"the cache has never had the pod": {[][]look{{own, fresh}, {namesake}}, true},
		"the cache has had it":            {[][]look{{own}, {namesake}}, false},
		"the API server itself says so":   {[][]look{{namesake, fresh}}, false},
	} {
		allocated := time.Unix(1700000000, 0)
		l := ledger.New(nil)
		l.Enter([]ledger.Grant{{Key: ledger.Key{Resource: resource, ID: "a"}, Device: &ascend.Device{}, Owner: ledger.Owner{UID: "uid", Name: "job"}, At: allocated}})
		for _, looks := range tc.history {
			e := ledger.Evidence{Started: allocated.Add(time.Second)}
			for _, look := range append(looks, kubelet("1", "job")) {
				look(&e)
			}
			l.Reconcile(e, resolver{})
		}
		if got := l.Grants(); (len(got) == 1) != tc.kept {
			t.Errorf("%s: the ledger has %+v", name, got)
		}
	}
}
