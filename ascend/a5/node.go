// Package a5 works out what an Ascend 950 node is and how its chips are
// networked: the product, its topology file, and the rank levels from which
// MindCluster's operator builds a job's rank table.
package a5

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/dpu"
)

// Layout is the meaning of the bits in the EIDs of servers and pods. The driver
// does not say which it uses, so the operator must.
type Layout uint8

// The layouts, named after the MindCluster release that reads them.
const (
	LayoutV260 Layout = iota
	LayoutV261
)

// ParseLayout is the inverse of [Layout.String].
func ParseLayout(text string) (Layout, error) {
	for _, layout := range []Layout{LayoutV260, LayoutV261} {
		if text == layout.String() {
			return layout, nil
		}
	}
	return 0, fmt.Errorf("EID layout %.40q is neither %s nor %s", text, LayoutV260, LayoutV261)
}

// String gives "v26.0" or "v26.1".
func (l Layout) String() string { return fmt.Sprint("v26.", uint8(l)) }

// Config is what a [Node] is told once.
type Config struct {
	// Root precedes [Product.TopologyPath] when the file is read. Empty means "/".
	Root   string
	Layout Layout
}

// Input is what is known of the node now.
type Input struct {
	Inventory ascend.Inventory
	// EIDs are by URMA device. A chip whose query failed has none.
	EIDs map[ascend.PhysicalID][][]ascend.EID
	// NodeIP is the node's first InternalIP, or zero if that is not known.
	NodeIP netip.Addr
	RoCE   dpu.RoCE
}

// State is what there is to publish. It is never modified once it is returned.
type State struct {
	Product Product
	// Levels has each chip's levelList. A chip without any level is absent.
	Levels map[ascend.PhysicalID]json.RawMessage
	// Problems say why levels are missing or may be stale. The text of one stays
	// the same for as long as it lasts. None of them is a fault of a chip.
	Problems []string
}

func (s *State) report(format string, args ...any) {
	s.Problems = append(s.Problems, fmt.Sprintf(format, args...))
}

// Node keeps the last good value of each input, which stands in while that
// input is unavailable. It is not safe for concurrent use.
type Node struct {
	layout   Layout
	topology topologyFile

	board ascend.MainBoardID
	pod   *ascend.SuperPod
	ip    netip.Addr
	eids  map[ascend.PhysicalID][][]ascend.EID
}

// New returns a Node. It reads nothing yet.
func New(config Config) *Node {
	return &Node{layout: config.Layout, topology: topologyFile{root: config.Root}, eids: map[ascend.PhysicalID][][]ascend.EID{}}
}

// Update computes the State. Call it every period: it reads the topology file
// only if that has changed. On other families than A5 the State is zero.
func (n *Node) Update(in Input) State {
	inv := in.Inventory
	if inv.Family != ascend.FamilyA5 {
		return State{}
	}
	n.board, n.pod, n.ip = cmp.Or(mainBoard(inv), n.board), cmp.Or(inv.SuperPod(), n.pod), cmp.Or(in.NodeIP, n.ip)
	state := State{Product: identify(inv.Chips, n.board, n.pod), Levels: map[ascend.PhysicalID]json.RawMessage{}}
	networks := n.networks(&state)
	decode := n.decoder(&state)

	var hostPorts []string
	if in.RoCE.Mapped {
		hostPorts = []string{"d2h"}
	}
	for _, chip := range inv.Chips {
		id := chip.Physical
		var addresses [4][]address
		if networks[0].key != "" {
			if devices := n.keepEIDs(id, in.EIDs[id], &state); devices != nil && decode != nil {
				if addresses = decode(id, devices); addresses[0] == nil {
					state.report("no EID of chip %d belongs to rank level 0 (the EID layout is set to %s)", id, n.layout)
				}
			}
		}
		for _, ip := range in.RoCE.Addresses[id] {
			addresses[3] = append(addresses[3], ipAddress(ip, hostPorts...))
		}
		if list := levelList(networks, addresses); list != nil {
			state.Levels[id] = list
		}
	}
	return state
}

func (n *Node) networks(state *State) [4]network {
	class := state.Product.Class
	networks := networksOf(class, n.layout, *cmp.Or(n.pod, &ascend.SuperPod{ID: none}), n.ip)
	for level, net := range networks {
		switch {
		case net.key == "" || net.id != "":
		case class == ClassCard4P || class == ClassServer:
			state.report("rank level %d is left out: the node's IP address is not known", level)
		default:
			state.report("rank level %d is left out: the driver has no super pod ID, rack ID or server index to name it by", level)
		}
	}
	return networks
}

// decoder returns what turns a chip's EIDs into addresses, or nil if nothing can.
func (n *Node) decoder(state *State) func(ascend.PhysicalID, [][]ascend.EID) [4][]address {
	class, path := state.Product.Class, state.Product.TopologyPath
	switch {
	case class == "":
		state.report("the product is not known: the driver has not told the super pod or the main board")
		return nil
	case class == ClassCard1P:
		return nil
	case path == "":
		state.report("no topology file is known for super pod type %d", n.pod.Type)
	}
	if n.layout == LayoutV261 && class != ClassCard4P {
		if n.board == 0 && class != ClassServer {
			state.report("rank level 1 is left out: the driver has not told the main board")
		}
		return func(id ascend.PhysicalID, devices [][]ascend.EID) [4][]address {
			return addresses261(class, n.board, id, devices)
		}
	}
	if path == "" {
		return nil
	}
	t, err := n.topology.load(path)
	if err != nil {
		state.report("%v", err)
	}
	if t == nil {
		return nil
	}
	return func(id ascend.PhysicalID, devices [][]ascend.EID) [4][]address {
		return addresses260(class, devices, t.ports[id])
	}
}

// keepEIDs returns the chip's last good EIDs, without zero EIDs or empty devices.
func (n *Node) keepEIDs(id ascend.PhysicalID, devices [][]ascend.EID, state *State) [][]ascend.EID {
	var usable [][]ascend.EID
	for _, device := range devices {
		device = slices.DeleteFunc(slices.Clone(device), func(eid ascend.EID) bool { return eid == ascend.EID{} })
		if len(device) > 0 {
			usable = append(usable, device)
		}
	}
	switch {
	case usable != nil:
		n.eids[id] = usable
	case n.eids[id] != nil:
		state.report("the driver gives no EID for chip %d; the last ones stand", id)
	default:
		state.report("the driver gives no EID for chip %d; rank levels 0 to 2 are left out", id)
	}
	return n.eids[id]
}
