package ascend

import (
	"slices"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/topology"
	"github.com/berth/berth/vendors/ascend/internal/ledger"
	"github.com/berth/berth/vendors/ascend/internal/node"
	"github.com/berth/berth/vendors/ascend/internal/placement"
)

// layout cuts chips into named devices.
type layout interface {
	units(node.Chip) []unit
	// free reports whether a unit belongs in MindCluster's list of free chips,
	// if it is healthy.
	free(*node.State, node.Chip, unit) bool
	// policy chooses among the units that are not vNPUs.
	policy(*node.State) topology.Policy
}

// unit is one device of a resource.
type unit struct {
	of      ascend.Names
	name    ascend.DeviceName
	virtual bool
}

func (u unit) id() framework.DeviceID { return framework.DeviceID(u.name) }

func (u unit) held(s *node.State) bool {
	key := ledger.Key{Resource: framework.ResourceName(u.of.Resource), ID: u.id()}
	_, found := slices.BinarySearchFunc(s.Grants, key, func(g ledger.Grant, key ledger.Key) int { return g.Compare(key) })
	return found
}

// preset offers each chip whole or, if it is split, as its vNPUs.
type preset struct{ names ascend.Names }

func (l preset) units(chip node.Chip) []unit {
	if len(chip.VNPUs) == 0 {
		return []unit{{of: l.names, name: l.names.Chip(chip.Physical)}}
	}
	var units []unit
	for _, vnpu := range chip.VNPUs {
		// Only the family's own templates have a resource.
		name := l.names.Device(vnpu.On(chip.Physical))
		if _, err := l.names.Parse(name); err == nil && vnpu.Cores > 0 {
			units = append(units, unit{of: l.names.ForTemplate(vnpu.Template), name: name, virtual: true})
		}
	}
	return units
}

func (preset) free(_ *node.State, chip node.Chip, u unit) bool {
	return !u.virtual && len(chip.Holders) == 0
}

func (l preset) policy(s *node.State) topology.Policy {
	return placement.New(s.Inventory, func(c ascend.Chip) framework.DeviceID {
		return framework.DeviceID(l.names.Chip(c.Physical))
	}, s.Wiring.Links)
}

// mixed has a resource for each model of 310P card.
type mixed struct{ names ascend.Names }

func (l mixed) units(chip node.Chip) []unit {
	names, ok := l.names.ForProduct(chip.Product)
	if !ok || len(chip.VNPUs) > 0 {
		return nil
	}
	return preset{names}.units(chip)
}

// MindCluster's lists have no place for these resources.
func (mixed) free(*node.State, node.Chip, unit) bool { return false }

func (l mixed) policy(s *node.State) topology.Policy {
	return placement.New(s.Inventory, func(c ascend.Chip) framework.DeviceID {
		names, _ := l.names.ForProduct(c.Product)
		return framework.DeviceID(names.Chip(c.Physical))
	}, s.Wiring.Links)
}

// replicas offers each chip several times, with no limits between its users.
type replicas struct {
	names ascend.Names
	count int
	pack  bool
}

func (l replicas) units(chip node.Chip) []unit {
	if len(chip.VNPUs) > 0 {
		return nil
	}
	units := make([]unit, l.count)
	for i := range units {
		units[i] = unit{of: l.names, name: l.names.Share(chip.Physical, i)}
	}
	return units
}

func (replicas) free(s *node.State, _ node.Chip, u unit) bool { return !u.held(s) }

func (l replicas) policy(s *node.State) topology.Policy {
	groups := make([]topology.Group, len(s.Chips))
	for i, chip := range s.Chips {
		for share := range l.count {
			groups[i] = append(groups[i], framework.DeviceID(l.names.Share(chip.Physical, share)))
		}
	}
	if l.pack {
		return topology.Pack(groups)
	}
	return topology.Spread(groups)
}
