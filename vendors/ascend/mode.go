package ascend

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/ledger"
	"github.com/berth/berth/vendors/ascend/internal/node"
	"github.com/berth/berth/vendors/ascend/internal/softshare"
	"github.com/berth/berth/vendors/ascend/internal/volcano"
)

// mode is a way of handing out chips. It implements [node.Mode].
type mode struct {
	layout
	// pool is what Volcano books from, or nil if the kubelet's choice stands.
	pool  pool
	names ascend.Names
	base  string
	// dynamic says that IDs are AI cores, and shares that they are parts of a chip.
	dynamic, shares bool
}

// chooseMode is the one place where the mode flags meet the hardware.
func chooseMode(inv ascend.Inventory, names ascend.Names, opts Options) (mode, error) {
	traits := inv.Family.Traits()
	m := mode{names: names, base: traits.Base, layout: preset{names}}
	switch {
	case opts.DynamicVNPU:
		if !traits.DynamicVNPU || slices.Contains(inv.Products(), ascend.Product300IDuo) {
			return m, fmt.Errorf("-presetVirtualDevice=false needs a 310P (but no %s), 910B or A3, and this is %s", ascend.Product300IDuo, describe(inv))
		}
		if !slices.ContainsFunc(inv.Chips, func(c ascend.Chip) bool { return c.Cores > 0 }) {
			return m, errors.New("-presetVirtualDevice=false counts AI cores, and the driver does not tell how many a chip has")
		}
		m.pool, m.dynamic = corePool{}, true

	case opts.SoftShareDir != "":
		if !traits.SoftShare {
			return m, fmt.Errorf("-softShareDevConfigDir needs a 910B, A3 or A5, and this is %s", describe(inv))
		}
		store, err := softshare.Open(opts.HostRoot, opts.SoftShareDir)
		if err != nil {
			return m, err
		}
		m.layout, m.pool, m.shares = quotas{preset{names}}, &quotaPool{names: names, store: store, users: map[softshare.User]bool{}}, true

	case opts.Shares > 1 && traits.Replicas:
		if opts.Volcano {
			return m, fmt.Errorf("-shareDevCount cannot be combined with -volcanoType on the %s: Volcano does not book its shares", inv.Family)
		}
		if slices.ContainsFunc(inv.Chips, func(c ascend.Chip) bool { return len(c.VNPUs) > 0 }) {
			return m, errors.New("-shareDevCount cannot be used while a chip is split into vNPUs")
		}
		m.layout, m.shares = replicas{names, opts.Shares, opts.PackShares}, true

	case opts.MixedInsert:
		unnamed := func(p ascend.Product) bool { _, ok := names.ForProduct(p); return !ok }
		if len(inv.Products()) == 0 || slices.ContainsFunc(inv.Products(), unnamed) {
			return m, fmt.Errorf("-use310PMixedInsert needs cards of the types %s, %s and %s only, and this is %s",
				ascend.Product300V, ascend.Product300VPro, ascend.Product300IPro, describe(inv))
		}
		m.layout = mixed{names}

	case opts.Volcano:
		m.pool = chipPool{names}
	}
	if opts.Shares > 1 && !traits.Replicas && opts.SoftShareDir == "" {
		opts.Log.Warnf("-shareDevCount has no effect on the %s without -softShareDevConfigDir", inv.Family)
	}
	if opts.SingleDie && inv.Family != ascend.FamilyA3 {
		opts.Log.Warnf("-useSingleDieMode has no effect on the %s", inv.Family)
	}
	return m, nil
}

func describe(inv ascend.Inventory) string {
	return fmt.Sprintf("an %s with the products %q", inv.Family, inv.Products())
}

func (m mode) strategy(p *plugin) framework.Strategy {
	d := &direct{plugin: p, mode: m}
	if m.pool == nil {
		return preferring{d, &preferences{}}
	}
	return &booked{direct: d, turn: make(chan struct{}, 1)}
}

func (m mode) Serves(name framework.ResourceName) bool {
	resource := ascend.Resource(name)
	return resource == m.names.Resource || resource == ascend.CoreResource || strings.HasPrefix(string(name), "huawei.com/"+m.base)
}

func (m mode) Placeholders(name framework.ResourceName) bool {
	resource := ascend.Resource(name)
	return resource == ascend.CoreResource || m.pool != nil && resource == m.names.Resource
}

func (m mode) Resolve(inv ascend.Inventory, resource framework.ResourceName, ids []framework.DeviceID, pod *cluster.Pod) map[framework.DeviceID]ascend.Device {
	if m.Placeholders(resource) {
		if pod == nil {
			return nil
		}
		if pairs, annotated := volcano.Rebuild(inv, m.names, resource, ids, *pod); annotated {
			return pairs
		}
	}
	pairs := volcano.Pairs{}
	for _, id := range ids {
		if device, ok := m.names.Behind(ascend.DeviceName(id)); ok {
			pairs[id] = device
		}
	}
	return pairs
}

func (m mode) Fits(g ledger.Grant) bool {
	switch resource := ascend.Resource(g.Resource); {
	case resource == ascend.CoreResource:
		return m.dynamic
	case resource != m.names.Resource:
		return true
	}
	number, _, share := strings.Cut(strings.TrimPrefix(string(g.ID), m.names.Prefix), "-")
	return !m.dynamic && share == m.shares && (m.pool != nil || number == strconv.Itoa(int(g.Device.Chip)))
}

func (m mode) Entries(s *node.State, chip node.Chip) []node.Entry {
	var entries []node.Entry
	for _, u := range m.units(chip) {
		entries = append(entries, node.Entry{Name: u.name, Virtual: u.virtual, Free: m.free(s, chip, u)})
	}
	return entries
}
