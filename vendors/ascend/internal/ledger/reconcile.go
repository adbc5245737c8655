package ledger

import (
	"maps"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/podresources"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
)

// Settle is how long after an Allocate the checkpoint and the API server may
// still know nothing of it.
const Settle = 10 * time.Second

// Evidence is one look at all sources.
type Evidence struct {
	// Started is before any of them was read.
	Started time.Time

	// Listing is nil if the pod-resources API did not answer.
	Listing *podresources.Snapshot
	// NoSocket says that this kubelet does not offer that API.
	NoSocket bool

	Checkpoint     []podresources.CheckpointEntry
	CheckpointRead bool

	Pods []cluster.Pod
	// PodsCurrent says that a pod's absence from Pods means something.
	PodsCurrent bool
	// PodsFresh says that Pods come from the API server, not from our cache of it.
	PodsFresh bool
}

// Resolver knows what kubelet IDs stand for.
type Resolver interface {
	// Serves reports whether the resource is one of this plugin's.
	Serves(framework.ResourceName) bool
	// Resolve gives the devices behind all the IDs that one pod has of a
	// resource, as far as it can tell. pod is nil if it is not known.
	Resolve(resource framework.ResourceName, ids []framework.DeviceID, pod *cluster.Pod) map[framework.DeviceID]ascend.Device
}

// Reconcile brings the ledger into line with the evidence, and reports whether
// that has changed it.
func (l *Ledger) Reconcile(e Evidence, resolver Resolver) bool {
	before, v := maps.Clone(l.grants), newView(e, resolver)
	l.adopt(v)
	for key, grant := range l.grants {
		if grant.At.After(e.Started) {
			continue // The evidence is older.
		}
		if grant = v.annotate(grant); v.gone(grant) {
			delete(l.grants, key)
		} else {
			l.grants[key] = grant
		}
	}
	l.resolve(e.Pods, resolver)
	return !maps.Equal(before, l.grants)
}

// view is evidence, indexed.
type view struct {
	Evidence
	shown  map[Key]Owner
	listed map[Owner]bool
	stored map[Key]cluster.PodUID
	byUID  map[cluster.PodUID]cluster.Pod
	byName map[Owner]cluster.Pod
}

func newView(e Evidence, resolver Resolver) view {
	v := view{e, map[Key]Owner{}, map[Owner]bool{}, map[Key]cluster.PodUID{}, map[cluster.PodUID]cluster.Pod{}, map[Owner]cluster.Pod{}}
	for _, pod := range e.Pods {
		v.byUID[pod.UID], v.byName[OwnerOf(pod).nameOnly()] = pod, pod
	}
	for _, entry := range e.Checkpoint {
		if resolver.Serves(entry.Resource) {
			for _, id := range entry.IDs {
				v.stored[Key{entry.Resource, id}] = cluster.PodUID(entry.PodUID)
			}
		}
	}
	if e.Listing == nil {
		return v
	}
	for _, pod := range e.Listing.Pods {
		owner := Owner{Namespace: pod.Namespace, Name: pod.Name}
		v.listed[owner] = true
		for _, container := range pod.Containers {
			for resource, ids := range container.Devices {
				if resolver.Serves(resource) {
					for _, id := range ids {
						v.shown[Key{resource, id}] = owner
					}
				}
			}
		}
	}
	return v
}

func (o Owner) nameOnly() Owner { return Owner{Namespace: o.Namespace, Name: o.Name} }

func (v view) settled(g Grant) bool { return v.Started.Sub(g.At) >= Settle }

// adopt enters what another plugin allocated, or what a crash kept out of the
// saved state.
func (l *Ledger) adopt(v view) {
	for key, owner := range v.shown {
		grant, known := l.grants[key]
		if !known || !grant.At.After(v.Started) && grant.Owner.Name != "" && !grant.Owner.Is(owner) {
			l.grants[key] = Grant{Key: key, Owner: owner}
		}
	}
	for key, uid := range v.stored {
		pod, cached := v.byUID[uid]
		live := cached && !pod.Terminal() && (len(v.listed) == 0 || v.listed[OwnerOf(pod).nameOnly()])
		grant, known := l.grants[key]
		// The checkpoint keeps pods that have ended. Without the API server's word
		// it is believed once only, lest a released grant come back for ever.
		if !known && (live || !l.imported) || known && live && v.settled(grant) && grant.Owner.UID != "" && grant.Owner.UID != uid {
			l.grants[key] = Grant{Key: key, Owner: Owner{UID: uid}}
		}
	}
	l.imported = l.imported || v.CheckpointRead
}

// annotate adds to a grant what the evidence says of its pod.
func (v view) annotate(g Grant) Grant {
	if owner, ok := v.shown[g.Key]; ok {
		g.Owner.Namespace, g.Owner.Name, g.Shown = owner.Namespace, owner.Name, true
	}
	if g.Owner.UID == "" && v.settled(g) {
		g.Owner.UID = v.stored[g.Key]
	}
	if pod, ok := v.byUID[g.Owner.UID]; ok {
		g.Cached = g.Cached || !v.PodsFresh
		if g.Owner.Name == "" {
			g.Owner = OwnerOf(pod)
		}
	}
	if v.listed[g.Owner.nameOnly()] {
		g.ListedBy = v.Listing.Kubelet
	}
	return g
}

// gone reports whether a grant's pod is confirmed to have let go.
func (v view) gone(g Grant) bool {
	if _, shown := v.shown[g.Key]; shown || v.Listing == nil && !v.NoSocket {
		return false
	}
	listed := v.listed[g.Owner.nameOnly()]
	// A restarted kubelet lists nothing until it has its pods, so its silence
	// counts only if it has known this one.
	if v.Listing != nil && g.ListedBy == v.Listing.Kubelet && (g.Shown || !listed) {
		return true
	}
	if g.Shown && listed {
		return true // The name is now another pod's.
	}

	namesake, nameTaken := v.byName[g.Owner.nameOnly()]
	pod, cached := v.byUID[g.Owner.UID]
	if g.Owner.UID == "" {
		pod, cached = namesake, nameTaken
	}
	if cached {
		return pod.Terminal()
	}
	if _, stored := v.stored[g.Key]; v.CheckpointRead && v.settled(g) && !stored {
		return true
	}

	// That leaves the pod's absence from the API server. Our view may lag, and an
	// offline edge proxy gives partial lists, so it needs some support.
	caughtUp := g.Cached || v.PodsFresh || v.settled(g)
	switch {
	case !v.PodsCurrent || g.Owner == Owner{}:
		return false
	case v.NoSocket:
		return caughtUp
	case listed:
		return nameTaken && caughtUp
	}
	return len(v.listed) > 0
}

// resolve finds the devices of grants that were adopted.
func (l *Ledger) resolve(pods []cluster.Pod, resolver Resolver) {
	var all []Grant
	for key := range l.grants {
		first := l.grants[key]
		if first.Device != nil {
			continue
		}
		if all == nil {
			all = l.Grants()
		}
		var ids []framework.DeviceID
		for _, g := range all {
			if g.Key == key || g.Resource == key.Resource && g.Owner.Is(first.Owner) {
				ids = append(ids, g.ID)
			}
		}
		var known *cluster.Pod
		if pod, ok := first.Owner.In(pods); ok {
			known = &pod
		}
		for id, device := range resolver.Resolve(key.Resource, ids, known) {
			grant := l.grants[Key{key.Resource, id}]
			if grant.Device == nil || *grant.Device != device {
				grant.Device = &device
				l.grants[grant.Key] = grant
			}
		}
	}
}
