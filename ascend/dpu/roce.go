package dpu

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/berth/berth/ascend"
)

// RoCE is the chips' addresses on the host's RoCE network.
type RoCE struct {
	// Addresses holds valid unicast addresses only. A chip without any is absent.
	Addresses map[ascend.PhysicalID][]netip.Addr
	// Mapped says that they come from the mapping file, not from discovery.
	Mapped bool
}

// roce takes one address for each chip from the mapping if there is one, and
// otherwise one from each of the chip's DPUs.
func (m *Monitor) roce(chips []ascend.Chip, mapped *mapping, state *State) {
	before := m.addresses
	m.addresses = map[string]netip.Addr{}
	address := func(name string) netip.Addr {
		if _, done := m.addresses[name]; !done {
			all, err := m.lookup(name)
			m.addresses[name] = firstUsable(all)
			if err != nil {
				m.addresses[name] = before[name]
				state.report("read the addresses of interface %q: %v", name, err)
			}
		}
		return m.addresses[name]
	}

	state.RoCE = RoCE{Addresses: map[ascend.PhysicalID][]netip.Addr{}, Mapped: mapped != nil}
	found := state.RoCE.Addresses
	for _, chip := range chips {
		id := chip.Physical
		if mapped == nil {
			for _, name := range state.Chips[id].Interfaces {
				if addr := address(name); addr.IsValid() {
					found[id] = append(found[id], addr)
				} else {
					state.report("DPU interface %q has no usable address%s", name, namespaceHint)
				}
			}
			continue
		}
		names := (*mapped)[positionOf(chip)]
		switch i := slices.IndexFunc(names, func(name string) bool { return address(name).IsValid() }); {
		case i >= 0:
			found[id] = []netip.Addr{address(names[i])}
		case len(names) == 0:
			state.report("%s: no nicNames for npuId %d, which is chip %d", m.mapping.Path, positionOf(chip), id)
		default:
			state.report("%s: none of %q has a usable address%s", m.mapping.Path, names, namespaceHint)
		}
	}
}

func firstUsable(addresses []netip.Addr) netip.Addr {
	for _, addr := range addresses {
		if addr = addr.Unmap().WithZone(""); addr.IsGlobalUnicast() {
			return addr
		}
	}
	return netip.Addr{}
}

// hostAddresses looks an interface up in this process's network namespace.
func hostAddresses(hostRoot, name string) ([]netip.Addr, error) {
	interfaces, err := net.Interfaces()
	i := slices.IndexFunc(interfaces, func(i net.Interface) bool { return i.Name == name })
	if i < 0 {
		return nil, err
	}
	// A pod's own eth0 must not pass for the host's.
	if sys, err := openSysfs(hostRoot); err == nil {
		defer sys.root.Close()
		mac := sys.value("class/net", interfaces[i].Name, "address")
		if mac != "" && mac != interfaces[i].HardwareAddr.String() {
			return nil, nil
		}
	}
	prefixes, err := interfaces[i].Addrs()
	if err != nil {
		return nil, fmt.Errorf("list addresses: %w", err)
	}
	var addresses []netip.Addr
	for _, text := range prefixes {
		if prefix, err := netip.ParsePrefix(text.String()); err == nil {
			addresses = append(addresses, prefix.Addr())
		}
	}
	return addresses, nil
}
