package ascend

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/topology"
	"github.com/berth/berth/vendors/ascend/internal/ledger"
	"github.com/berth/berth/vendors/ascend/internal/node"
)

// direct is the Strategy in which a container gets the devices that the kubelet
// names: whole chips, preset vNPUs or replicas.
type direct struct {
	*plugin
	mode mode
}

func (d *direct) Watch(ctx context.Context, publish func([]framework.Resource)) error {
	return d.offer(ctx, publish, d.resources)
}

func (d *direct) resources(s *node.State) []framework.Resource {
	var resources []framework.Resource
	add := func(name framework.ResourceName, device framework.Device) {
		i := slices.IndexFunc(resources, func(r framework.Resource) bool { return r.Name == name })
		if i < 0 {
			i, resources = len(resources), append(resources, framework.Resource{Name: name})
			if ascend.Resource(name) == s.Names.Resource {
				resources[i].Socket = s.Names.Type // A custom name does not change it.
			}
		}
		resources[i].Devices = append(resources[i].Devices, device)
	}
	unread := map[ascend.PhysicalID]bool{}
	for _, grant := range s.Grants {
		if grant.Device != nil {
			unread[grant.Device.Chip] = true
		}
	}
	for _, chip := range s.Chips {
		delete(unread, chip.Physical)
		for _, u := range d.mode.units(chip) {
			device := framework.Device{ID: u.id(), Healthy: chip.Healthy, NUMANodes: s.Wiring.NUMA[chip.Physical]}
			// A chip that is left to its jobs must not draw others to its free IDs.
			if chip.Refusal != "" && s.OwnersKnown && !u.held(s) {
				device.Healthy = false
			}
			if !device.Healthy {
				device.Reason = chip.Refusal
			}
			add(framework.ResourceName(u.of.Resource), device)
		}
	}
	// A pod keeps its IDs if their chip could not be read at start, or the next
	// kubelet restart would kill it.
	for _, grant := range s.Grants {
		if grant.Device != nil && unread[grant.Device.Chip] && !d.mode.Placeholders(grant.Resource) {
			add(grant.Resource, framework.Device{ID: grant.ID, Healthy: true})
		}
	}
	return resources
}

func (d *direct) Allocate(_ context.Context, r framework.Request) (framework.Allocation, error) {
	devices := make([]ascend.Device, len(r.IDs))
	grants := make([]ledger.Grant, len(r.IDs))
	now := time.Now()
	for i, id := range r.IDs {
		var ok bool
		if devices[i], ok = d.mode.names.Behind(ascend.DeviceName(id)); !ok {
			return framework.Allocation{}, fmt.Errorf("%s names no chip", id)
		}
		grants[i] = ledger.Grant{Key: ledger.Key{Resource: r.Resource, ID: id}, Device: &devices[i], At: now}
	}
	if devices[0].Virtual() && len(devices) > 1 {
		return framework.Allocation{}, fmt.Errorf("a container can use one vNPU, but this one asks for %d of %s", len(devices), r.Resource)
	}
	if err := d.node.Enter(grants, nil); err != nil {
		return framework.Allocation{}, err
	}
	return d.answer(devices)
}

// preferring is a direct Strategy that also guides the kubelet's choice.
type preferring struct {
	*direct
	cache *preferences
}

// preferences is a policy, and the hardware that it was made for. Chips and
// their links are only ever added.
type preferences struct {
	mu           sync.Mutex
	policy       topology.Policy
	chips, links int
}

func (p preferring) Prefer(ctx context.Context, r framework.PreferenceRequest) ([]framework.DeviceID, error) {
	s, c := p.node.State(), p.cache
	c.mu.Lock()
	if c.chips != len(s.Chips) || c.links != len(s.Wiring.Links) {
		c.policy, c.chips, c.links = p.mode.policy(s), len(s.Chips), len(s.Wiring.Links)
	}
	policy := c.policy
	c.mu.Unlock()

	// The kubelet may not have heard yet that a chip takes no new pods.
	usable := r
	for _, chip := range s.Chips {
		if chip.Refusal != "" {
			usable.Available = slices.DeleteFunc(slices.Clone(usable.Available), func(id framework.DeviceID) bool {
				device, _ := p.mode.names.Behind(ascend.DeviceName(id))
				return device.Chip == chip.Physical
			})
		}
	}
	return policy.Prefer(ctx, usable)
}
