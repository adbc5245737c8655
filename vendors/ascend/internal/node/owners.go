package node

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/podresources"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/ledger"
)

const (
	// ownersDelay lets the kubelet record an allocation before it is asked, and
	// keeps us well within the rate limit that all its clients share.
	ownersDelay = 100 * time.Millisecond
	// mappingWait is how long the first list waits for the API server to tell
	// which chips are behind held placeholders.
	mappingWait = 3 * time.Second
)

type ownerFacts struct {
	ledger *ledger.Ledger
	// confirmed says that the last look found the kubelet's records readable.
	confirmed bool
	// socketMissing says that the last look found no pod-resources socket.
	socketMissing bool
	// sawPods says that the last look had a current view of the pods.
	sawPods bool
	// entered says that the ledger has grants that the last look did not.
	entered bool
	// admitting is the pod between Enter and Annotate.
	admitting cluster.PodUID
}

func (n *Node) followOwners(ctx context.Context) {
	period := time.NewTicker(n.config.Period)
	defer period.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-n.ownersDue:
			pause(ctx, ownersDelay)
		case <-period.C:
		}
		n.RefreshOwners(ctx, nil)
	}
}

func (n *Node) awaitMapping(ctx context.Context) {
	deadline := time.Now().Add(mappingWait)
	for slices.ContainsFunc(n.Grants(), unmapped) && time.Now().Before(deadline) && wait(ctx, n.ownersDue, deadline) {
		if n.RefreshOwners(ctx, nil).PodsCurrent {
			return
		}
	}
}

// RefreshOwners brings the ledger up to date and returns what it went by. pods,
// unless nil, were just read from the API server and replace the cached ones.
func (n *Node) RefreshOwners(ctx context.Context, pods []cluster.Pod) ledger.Evidence {
	if n.evidence.take(ctx) != nil {
		return ledger.Evidence{}
	}
	defer n.evidence.release()

	e := ledger.Evidence{Started: time.Now(), Pods: pods, PodsCurrent: true, PodsFresh: pods != nil}
	listing, listErr := n.kubelet.List(ctx)
	if listErr == nil {
		e.Listing = &listing
	}
	checkpoint, checkpointErr := podresources.ReadCheckpoint(n.config.PluginDir)
	if errors.Is(checkpointErr, fs.ErrNotExist) {
		checkpointErr = nil // The kubelet has allocated nothing yet.
	}
	e.Checkpoint, e.CheckpointRead = checkpoint, checkpointErr == nil
	if pods == nil {
		e.Pods, e.PodsCurrent = n.pods()
	}
	if ctx.Err() != nil {
		return ledger.Evidence{}
	}

	n.mu.Lock()
	defer n.mu.Unlock()
	before := n.owners
	// The socket is missing for a moment whenever the kubelet starts.
	n.owners.socketMissing = errors.Is(listErr, fs.ErrNotExist)
	e.NoSocket = n.owners.socketMissing && before.socketMissing
	n.owners.confirmed, n.owners.sawPods, n.owners.entered = listErr == nil && checkpointErr == nil, e.PodsCurrent, false
	if n.owners.ledger.Reconcile(e, resolver{n.config.Mode, n.inventory}) || n.owners != before {
		n.changed.raise()
	}
	n.report(topicOwners, texts(listErr, checkpointErr)...)
	return e
}

// resolver is a Mode on one inventory.
type resolver struct {
	Mode
	inventory ascend.Inventory
}

func (r resolver) Resolve(resource framework.ResourceName, ids []framework.DeviceID, pod *cluster.Pod) map[framework.DeviceID]ascend.Device {
	return r.Mode.Resolve(r.inventory, resource, ids, pod)
}

// asks reports whether the pod asks for any of our resources.
func (n *Node) asks(pod cluster.Pod) bool {
	for _, container := range pod.Containers {
		for resource := range container.Limits {
			if n.config.Mode.Serves(framework.ResourceName(resource)) {
				return true
			}
		}
	}
	return false
}

// Grants are the ledger's entries, newer than the State's.
func (n *Node) Grants() []ledger.Grant {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.owners.ledger.Grants()
}

// Vet is a further condition for grants. It is given all others, and must be quick.
type Vet func(others []ledger.Grant) error

// Check tells whether Enter would accept the grants now.
func (n *Node) Check(grants []ledger.Grant, vet Vet) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.check(grants, vet)
}

// Enter records an allocation, unless one of its chips is refused or vet, which
// may be nil, objects. It waits for nothing. The error is for the pod's owner.
// If the grants name their pod, Annotate follows.
func (n *Node) Enter(grants []ledger.Grant, vet Vet) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	// After a refusal, too: the chip may be Healthy for a holder that has just left.
	n.ownersDue.raise()
	if err := n.check(grants, vet); err != nil {
		return err
	}
	n.owners.ledger.Enter(grants)
	n.owners.admitting, n.owners.entered = grants[0].Owner.UID, true
	return nil
}

func (n *Node) check(grants []ledger.Grant, vet Vet) error {
	state := n.state.Load()
	for _, grant := range grants {
		chip, ok := state.Chip(grant.Device.Chip)
		if !ok {
			return fmt.Errorf("this node has no chip %s", state.Names.Chip(grant.Device.Chip))
		}
		if chip.Refusal != "" {
			return fmt.Errorf("chip %s takes no new pods: %s", state.Names.Chip(chip.Physical), chip.Refusal)
		}
	}
	if vet == nil {
		return nil
	}
	return vet(n.owners.ledger.Others(grants))
}
