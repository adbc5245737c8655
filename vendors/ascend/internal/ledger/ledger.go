// Package ledger records which pod holds which device.
//
// No source knows that alone. Allocate names no pod and nothing announces a
// release; the pod-resources API omits init containers and allocations in flight;
// the kubelet's checkpoint keeps pods that have ended; the API server lags or is
// away. So a grant is entered on the word of any of them, and is removed only
// when its pod is confirmed gone.
package ledger

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/podresources"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
)

// Key is a kubelet ID. The kubelet gives it to one pod at a time.
type Key struct {
	Resource framework.ResourceName `json:"resource"`
	ID       framework.DeviceID     `json:"id"`
}

// Compare orders keys by resource, and then by ID.
func (k Key) Compare(other Key) int {
	return cmp.Or(cmp.Compare(k.Resource, other.Resource), cmp.Compare(k.ID, other.ID))
}

// Owner is as much as is known of a grant's pod, which at first may be nothing.
type Owner struct {
	UID       cluster.PodUID `json:"uid,omitempty"`
	Namespace string         `json:"namespace,omitempty"`
	Name      string         `json:"name,omitempty"`
}

// OwnerOf is the pod as an Owner.
func OwnerOf(pod cluster.Pod) Owner { return Owner{pod.UID, pod.Namespace, pod.Name} }

// Is reports whether o and other are known to be the same pod, by UID if both
// have one and else by name.
func (o Owner) Is(other Owner) bool {
	if o.UID != "" && other.UID != "" {
		return o.UID == other.UID
	}
	return o.Name != "" && o.Namespace == other.Namespace && o.Name == other.Name
}

// In finds the pod among pods.
func (o Owner) In(pods []cluster.Pod) (cluster.Pod, bool) {
	if i := slices.IndexFunc(pods, func(pod cluster.Pod) bool { return o.Is(OwnerOf(pod)) }); i >= 0 {
		return pods[i], true
	}
	return cluster.Pod{}, false
}

func (o Owner) String() string {
	switch {
	case o.Name != "":
		return "pod " + o.Namespace + "/" + o.Name
	case o.UID != "":
		return "the pod with UID " + string(o.UID)
	}
	return "a pod that was just admitted"
}

// Grant says that a pod holds a kubelet ID.
type Grant struct {
	Key
	// Device is what the ID stands for, or nil while that is unknown.
	Device *ascend.Device `json:"device,omitempty"`
	Owner  Owner          `json:"owner,omitzero"`
	// At is when it was allocated, or zero if another plugin did that.
	At time.Time `json:"at,omitzero"`
	// QuotaDir is the folder of the pod's soft-share limits.
	QuotaDir string `json:"quotaDir,omitempty"`

	// Shown says that the pod-resources API has shown the ID, which it never
	// does for one that only an init container has.
	Shown bool `json:"shown,omitempty"`
	// ListedBy is the kubelet that last listed the pod.
	ListedBy podresources.Instance `json:"listedBy,omitempty"`
	// Cached says that our cache of the API server has had the pod.
	Cached bool `json:"-"`
}

// Ledger holds the grants of a node. It is not safe for concurrent use.
type Ledger struct {
	grants map[Key]Grant
	// imported is set once a checkpoint has been taken in.
	imported bool
}

// New goes on from saved grants.
func New(saved []Grant) *Ledger {
	l := &Ledger{grants: map[Key]Grant{}}
	for _, grant := range saved {
		l.grants[grant.Key] = grant
	}
	return l
}

// Grants returns a copy of all grants, sorted by key.
func (l *Ledger) Grants() []Grant {
	return slices.SortedFunc(maps.Values(l.grants), func(a, b Grant) int { return a.Compare(b.Key) })
}

// Enter records an allocation. That the kubelet hands out an ID proves that any
// other pod that had it is gone, so all of that pod's grants go.
func (l *Ledger) Enter(grants []Grant) {
	if ousted := l.ousted(grants); len(ousted) > 0 {
		maps.DeleteFunc(l.grants, func(_ Key, g Grant) bool { return ousted[g.Owner.UID] })
	}
	for _, grant := range grants {
		l.grants[grant.Key] = grant
	}
}

// Others returns the grants that would stand beside these, if they were entered.
func (l *Ledger) Others(grants []Grant) []Grant {
	ousted := l.ousted(grants)
	replaced := map[Key]bool{}
	for _, grant := range grants {
		replaced[grant.Key] = true
	}
	return slices.DeleteFunc(l.Grants(), func(g Grant) bool { return replaced[g.Key] || ousted[g.Owner.UID] })
}

func (l *Ledger) ousted(grants []Grant) map[cluster.PodUID]bool {
	var ousted map[cluster.PodUID]bool
	for _, grant := range grants {
		if old := l.grants[grant.Key].Owner.UID; old != "" && grant.Owner.UID != "" && old != grant.Owner.UID {
			if ousted == nil {
				ousted = map[cluster.PodUID]bool{}
			}
			ousted[old] = true
		}
	}
	return ousted
}
