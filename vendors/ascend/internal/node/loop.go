package node

import (
	"context"
	"slices"
	"sync"
	"time"
)

const (
	// headStart is how long the first list has the processors to itself.
	headStart = 100 * time.Millisecond
	// publishDelay lets the kubelet hear of a change before the cluster does.
	publishDelay = 5 * time.Millisecond
	// fullBeat is how many polls may pass before the State is derived again,
	// although no source has announced a change.
	fullBeat = 12
)

// Run keeps the State up to date until ctx ends.
func (n *Node) Run(ctx context.Context) {
	defer n.kubelet.Close()
	var tasks sync.WaitGroup
	defer tasks.Wait()
	start := func(all ...func(context.Context)) {
		for _, task := range all {
			tasks.Go(func() { task(ctx) })
		}
	}

	tasks.Go(func() { n.RefreshOwners(ctx, nil) })
	n.firstProbe(ctx)
	tasks.Wait()
	later := []func(context.Context){n.probe, n.followOwners, n.followLinks, n.copyTopology, n.collectVNPUs, n.resetChips, n.keepPublished}
	switch {
	case n.link == nil:
	case slices.ContainsFunc(n.Grants(), unmapped):
		start(n.link.Run)
		n.awaitMapping(ctx)
	default:
		later = append(later, n.link.Run)
	}
	if ctx.Err() != nil {
		return
	}
	first := n.Step()
	close(n.ready)

	start(n.keepSaved, func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, headStart)
		defer cancel()
		_ = n.delivery.await(ctx, first) // The kubelet may be away.
		start(later...)
	})
	for next := (time.Time{}); wait(ctx, n.changed, next); {
		next = n.step()
	}
}

// step makes the next State and has it published and saved. It returns when the
// facts will next change by themselves, or zero.
func (n *Node) step() time.Time {
	n.mu.Lock()
	defer n.mu.Unlock()
	now := time.Now()
	n.readFaultConfig(now)
	n.faults.tracker.Advance(now)
	n.advance(now)
	n.publishDue.raise()
	return n.faults.tracker.Next()
}

func (n *Node) keepPublished(ctx context.Context) {
	for wait(ctx, n.publishDue, time.Time{}) && pause(ctx, publishDelay) {
		n.mu.Lock()
		n.publish(time.Now())
		n.mu.Unlock()
		n.saveDue.raise()
	}
}

// Step makes a State of the facts as they are, for a caller that cannot wait for
// the loop.
func (n *Node) Step() *State {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.changed.raise()
	return n.advance(time.Now())
}

// advance derives a new State. It needs n.mu.
func (n *Node) advance(now time.Time) *State {
	previous := n.state.Load()
	next := n.derive(previous, now)
	n.replace(next)
	n.forgetCured(next)
	n.timeVNPUs(next, now)
	n.logChanges(previous, next)
	return next
}

// beat ends a poll. An idle node's State differs from the last in its times only,
// and nothing has to be worked out, published or saved. It needs n.mu.
func (n *Node) beat(now time.Time) {
	if n.beats++; n.beats%fullBeat == 0 || n.unsaved {
		n.changed.raise()
		return
	}
	next := *n.state.Load()
	next.At, next.Chips = now, slices.Clone(next.Chips)
	for i := range next.Chips {
		next.Chips[i].PolledAt = n.faults.polled[next.Chips[i].Physical]
	}
	n.replace(&next)
}

// replace sets the watchers going. It needs n.mu.
func (n *Node) replace(next *State) {
	next.superseded = make(chan struct{})
	if previous := n.state.Swap(next); previous != nil {
		close(previous.superseded)
	}
}

// update changes facts and has the State follow.
func (n *Node) update(change func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change()
	n.changed.raise()
}

// State returns the present State. It is nil until Watch has shown one.
func (n *Node) State() *State { return n.state.Load() }

// Watch calls see with the first State and with later ones, until ctx ends. A
// slow watcher skips to the newest. There is a new State at least every period.
func (n *Node) Watch(ctx context.Context, see func(*State)) {
	for next := n.ready; ; {
		select {
		case <-ctx.Done():
			return
		case <-next:
		}
		state := n.state.Load()
		see(state)
		next = state.superseded
	}
}

// WatchChanges is Watch without the States that differ in their times only.
func (n *Node) WatchChanges(ctx context.Context, see func(*State)) {
	var seen uint64
	n.Watch(ctx, func(s *State) {
		if s.serial != seen {
			seen = s.serial
			see(s)
		}
	})
}
