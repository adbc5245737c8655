package node

import (
	"context"
	"slices"
	"sync"

	"github.com/berth/berth/framework"
)

// delivery follows which State the kubelet has been told of.
type delivery struct {
	mu sync.Mutex
	// offered are the lists of the State with the given serial.
	serial  uint64
	offered []framework.Resource
	sent    map[framework.ResourceName]framework.Resource
	// changed has one listener, the resetter.
	changed signal
}

// Offered notes the lists that were published for a State.
func (n *Node) Offered(s *State, resources []framework.Resource) {
	d := &n.delivery
	d.mu.Lock()
	defer d.mu.Unlock()
	d.serial, d.offered = s.serial, resources
	d.changed.raise()
}

// Sent notes a list that has been written to the kubelet.
func (n *Node) Sent(r framework.Resource) {
	d := &n.delivery
	d.mu.Lock()
	defer d.mu.Unlock()
	d.sent[r.Name] = r
	d.changed.raise()
}

// await returns once the kubelet has been sent the lists of s or a later State.
func (d *delivery) await(ctx context.Context, s *State) error {
	for !d.has(s) {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-d.changed:
		}
	}
	return nil
}

func (d *delivery) has(s *State) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.serial >= s.serial && !slices.ContainsFunc(d.offered, func(r framework.Resource) bool {
		return !slices.EqualFunc(r.Devices, d.sent[r.Name].Devices, func(a, b framework.Device) bool {
			return a.ID == b.ID && a.Healthy == b.Healthy
		})
	})
}
