package cluster

import (
	"context"
	"errors"
	"net/netip"
	"reflect"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/mindcluster"
	"github.com/berth/berth/framework/outbox"
)

// Node is what the plugin needs to know of its Node object.
type Node struct {
	// UID changes if the object is recreated, which loses its labels.
	UID                 string
	Labels, Annotations map[string]string
	// InternalIP is the first valid one, if any.
	InternalIP netip.Addr
	// Rewound is set for one build of [Link.PublishNode] when the object has gone
	// back to an earlier version. What it lacks then, nobody has removed.
	Rewound bool
}

// Node returns the node as last seen. It reports false until it has been read.
func (l *Link) Node() (Node, bool) {
	n := l.node
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.view, n.object != nil
}

// PublishNode keeps the result of build on the node, in the background. It calls
// build before it returns, unless the node has not been read yet. A result is
// written only over the very labels and annotations that build was shown, so
// build always sees a label's deletion before the label can be restored.
func (l *Link) PublishNode(build func(Node) mindcluster.NodeMetadata) {
	n := l.node
	n.mu.Lock()
	seen, shown, known := n.view, n.view, n.object != nil
	shown.Rewound, n.rewound = n.rewound, false
	n.mu.Unlock()
	if !known {
		return
	}
	wanted := wantedNode{seen, build(shown)}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.overtaken || !reflect.DeepEqual(wanted, n.wanted) {
		n.wanted, n.overtaken = wanted, false
		n.version++
		n.out.Put(n.target, n.version, wanted)
	}
}

type nodeObject struct {
	Metadata meta
	Status   struct {
		Addresses             []struct{ Type, Address string }
		Capacity, Allocatable map[ascend.Resource]string
		NodeInfo              struct{ ContainerRuntimeVersion string }
	}
}

func (o nodeObject) identity() (name, version string) {
	return o.Metadata.Name, o.Metadata.ResourceVersion
}

func (o nodeObject) trim() Node {
	n := Node{UID: o.Metadata.UID, Labels: o.Metadata.Labels, Annotations: o.Metadata.Annotations}
	for _, address := range o.Status.Addresses {
		if ip, err := netip.ParseAddr(address.Address); err == nil && address.Type == "InternalIP" {
			n.InternalIP = ip
			break
		}
	}
	return n
}

type wantedNode struct {
	seen Node
	mindcluster.NodeMetadata
}

type node struct {
	api     *api
	target  target
	changed func()
	out     *outbox.Acked[target, wantedNode]

	mu     sync.Mutex
	object *nodeObject
	view   Node
	wanted wantedNode
	// overtaken is set if the view has changed since wanted was put.
	overtaken bool
	version   outbox.Version
	// cleaned is set once leftover resources have been removed. The kubelet may
	// put them back for some minutes, and is not to be fought.
	cleaned bool
	recheck recheck
	// doubted asks for a patch even if it is empty, to test object's version.
	doubted bool
	// rewound waits for the next build.
	rewound bool
}

func newNode(l *Link, cfg Config) *node {
	n := &node{api: l.api, target: target{resource: "nodes", name: cfg.Node}, changed: cfg.Changed}
	n.out = outbox.NewAcked(&l.outbox, outbox.Pace{Interval: time.Second}, outbox.Retry{Refused: time.Minute}, n.send)
	followOne(l, cfg, n.target, every(repairPoll), n.see)
	return n
}

// see keeps the last view of a node that is not found, as an offline edge proxy
// says that too. An older copy is not believed, but may lead to a patch.
func (n *node) see(o *nodeObject, asked time.Time) {
	if o != nil {
		n.take(o, asked, false)
	}
}

// take believes an older copy only after a conflict has refuted ours.
func (n *node) take(o *nodeObject, asked time.Time, refuted bool) {
	n.mu.Lock()
	behind := n.object != nil && n.view.UID == o.Metadata.UID && older(o.Metadata.ResourceVersion, n.object.Metadata.ResourceVersion)
	if behind && !refuted {
		if n.recheck.due(o.Metadata.ResourceVersion, asked) {
			n.doubted = true
			n.out.Resend(n.target)
		}
		n.mu.Unlock()
		return
	}
	view := o.trim()
	news := behind || !reflect.DeepEqual(view, n.view)
	n.object, n.view, n.overtaken = o, view, n.overtaken || news
	n.recheck.held, n.doubted, n.rewound = time.Now(), n.doubted && !refuted, n.rewound || behind
	n.mu.Unlock()
	if news {
		n.changed()
	}
}

func (n *node) send(ctx context.Context, _ target, wanted wantedNode) error {
	const task = "labelling the node"
	err := n.write(ctx, wanted)
	if apierrors.IsConflict(err) {
		var fresh *nodeObject
		if fresh, err = call[nodeObject](ctx, n.api.get(n.target), nil); err == nil {
			n.take(fresh, time.Time{}, true)
			err = n.write(ctx, wanted)
		}
	}
	if errors.Is(err, outbox.ErrSkipped) {
		n.api.trouble.note(ctx, task, nil)
		return err
	}
	if !apierrors.IsConflict(err) {
		n.api.trouble.note(ctx, task, err)
	}
	return forOutbox(err)
}

func (n *node) write(ctx context.Context, wanted wantedNode) error {
	n.mu.Lock()
	object, view, cleaned, doubted := n.object, n.view, n.cleaned, n.doubted
	n.mu.Unlock()
	if !reflect.DeepEqual(view, wanted.seen) {
		return outbox.ErrSkipped // The producer has been told, and will put a newer value.
	}
	labels, annotations := wanted.Patch(view.Labels, view.Annotations)
	leftovers := map[ascend.Resource]*string{}
	for _, name := range wanted.DeleteResources {
		if !cleaned && object.Status.Capacity[name]+object.Status.Allocatable[name] != "" {
			leftovers[name] = nil
		}
	}
	if len(labels)+len(annotations)+len(leftovers) == 0 && !doubted {
		return outbox.ErrSkipped
	}
	body := map[string]any{"metadata": map[string]any{
		"resourceVersion": object.Metadata.ResourceVersion, "labels": labels, "annotations": annotations,
	}}
	if len(leftovers) > 0 {
		body["status"] = map[string]any{"capacity": leftovers, "allocatable": leftovers}
	}
	patched, err := call[nodeObject](ctx, n.api.patch(n.target).SubResource("status"), body)
	if err != nil {
		return err
	}
	n.mu.Lock()
	n.cleaned, n.doubted = n.cleaned || len(leftovers) > 0, n.doubted && !doubted
	n.mu.Unlock()
	n.see(patched, time.Time{})
	return nil
}
