package node

import (
	"cmp"
	"slices"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/dpu"
	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/ascend/mindcluster"
	"github.com/berth/berth/ascend/reset"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
)

// tablesWait is how long the ConfigMap waits for the fault tables, once the API
// server answers. An inherited escalation would end at once for want of its rule.
const tablesWait = 30 * time.Second

type publishFacts struct {
	memo cluster.Memo
	// since is when the node was first read.
	since time.Time
}

// publish hands the State to the link, and takes in what operators have edited.
// It needs n.mu.
func (n *Node) publish(now time.Time) {
	state := n.state.Load()
	notices := n.faults.tracker.Notices()
	if n.link == nil {
		return
	}
	n.link.PublishNode(func(self cluster.Node) mindcluster.NodeMetadata {
		n.published.since = cmp.Or(n.published.since, now)
		if n.rankLevels(self.InternalIP) {
			state = n.advance(now)
		}
		node := n.describe(state)
		if n.stows() {
			chips, links := mindcluster.RecoverLabels(state.Inventory.Family)
			if n.faults.stowing.ReadNode(self.UID, self.Rewound, self.Labels[chips], self.Labels[links]) {
				state = n.advance(now)
			}
			node.Stowing = new(n.faults.stowing)
		}
		metadata := node.Metadata()
		if text := n.resetInfo(state, self); text != "" {
			metadata.Annotations[reset.InfoAnnotation] = text
		}
		return metadata
	})
	if n.faults.revision > 0 || !n.published.since.IsZero() && now.Sub(n.published.since) > tablesWait {
		n.published.memo = n.link.PublishDeviceInfo(func(edits cluster.Edits) mindcluster.DeviceInfo {
			if n.absorb(edits, now) {
				state = n.advance(now)
				n.changed.raise()
			}
			return n.deviceInfo(state)
		})
	}
	n.annotatePods(state)
	for _, notice := range notices {
		n.link.Emit(mindcluster.FaultEvent(n.config.Cluster.Node, state.Inventory, state.Names, notice))
	}
}

func (n *Node) stows() bool { return !n.config.AutoStowing && n.inventory.Family.Traits().Is910 }

// stow notes whether a chip and its link have failed, and reports whether they
// are held back for having done so. It needs n.mu.
func (n *Node) stow(id ascend.PhysicalID, report health.Report) (chip, link bool) {
	stowing := &n.faults.stowing
	if !n.stows() {
		*stowing = health.Stowing{}
		return false, false
	}
	stowing.Chips.Observe(id, report.Chip.Unhealthy)
	stowing.Links.Observe(id, report.Network.Unhealthy)
	return stowing.Chips.Held(id), stowing.Links.Held(id)
}

// absorb reports whether there were any edits.
func (n *Node) absorb(edits cluster.Edits, now time.Time) bool {
	for _, id := range edits.Released {
		n.log.WithField("chip", n.config.Names.Chip(id)).Info("An operator has ended the chip's separation")
		n.release(id, now)
	}
	inherited := slices.Clone(edits.Inherited.Separated)
	for id := range edits.Inherited.Reasons {
		inherited = append(inherited, id)
	}
	slices.Sort(inherited)
	for _, id := range slices.Compact(inherited) {
		if _, own := n.cordons[id]; own {
			continue // That is how we publish a cordon.
		}
		n.faults.tracker.Inherit(id, edits.Inherited.Reasons[id], slices.Contains(edits.Inherited.Separated, id), now)
	}
	return len(edits.Released)+len(inherited) > 0
}

func (s *State) hardware() mindcluster.Node {
	return mindcluster.Node{Inventory: s.Inventory, Names: s.Names, LevelLists: s.Ranks.Levels, CardType: string(s.Ranks.Product.Card)}
}

func (n *Node) describe(s *State) mindcluster.Node {
	node := s.hardware()
	node.Devices = map[ascend.DeviceName]ascend.PhysicalID{}
	for _, chip := range s.Chips {
		for _, entry := range n.config.Mode.Entries(s, chip) {
			node.Devices[entry.Name] = chip.Physical
		}
	}
	return node
}

func (n *Node) deviceInfo(s *State) mindcluster.DeviceInfo {
	info := mindcluster.DeviceInfo{
		Family: s.Inventory.Family, Names: s.Names, SuperPod: s.Inventory.SuperPod(), Switches: s.Switches, DPUs: s.DPUs.Info,
		Escalations: mindcluster.Escalations{Reasons: map[ascend.PhysicalID][]health.Escalation{}},
	}
	// While some pod's chips are unknown, no chip is known to be free.
	mapped := !slices.ContainsFunc(s.Grants, unmapped)
	for _, chip := range s.Chips {
		whole, dpus := s.Names.Chip(chip.Physical), s.DPUs.Chips[chip.Physical]
		// Volcano restarts the job of a chip that is listed as without DPUs.
		if dpus.Health == dpu.Unhealthy && !dpus.WasUp && (len(chip.Holders) > 0 || !mapped) {
			dpus.Health = dpu.SubHealthy
		}
		report := chip.Report
		if chip.Withdrawn && !chip.Healthy {
			report.Chip.Unhealthy, report.Network.Unhealthy = true, s.Inventory.Family.Traits().Is910
		}
		entries := n.config.Mode.Entries(s, chip)
		if len(entries) == 0 {
			entries = []Entry{{Name: whole}}
		}
		for _, entry := range entries {
			name := entry.Name
			if entry.Virtual {
				name = whole
			}
			add := func(list *[]ascend.DeviceName, belongs bool) {
				if belongs {
					*list = append(*list, name)
				}
			}
			add(&info.Free, entry.Free && mapped && chip.Refusal == "" && !chip.Stowed)
			add(&info.Unhealthy, !chip.Healthy)
			// Volcano works out free chips by itself, and leaves these out without
			// touching their jobs.
			add(&info.Recovering, chip.Withdrawn || chip.Healthy && chip.Refusal != "")
			add(&info.NetworkUnhealthy, report.Network.Unhealthy || chip.LinkStowed)
			add(&info.DPUUnhealthy, dpus.Health == dpu.Unhealthy)
			info.Faults = append(info.Faults, mindcluster.FaultsOf(entry.Name, report)...)
			if dpus.Health == dpu.SubHealthy {
				info.Faults = append(info.Faults, mindcluster.DPUSubhealthy(entry.Name, dpus.Since))
			}
		}
	}
	for _, chip := range slices.SortedFunc(slices.Values(s.Chips), func(a, b Chip) int { return cmp.Compare(a.Logic, b.Logic) }) {
		if chip.Report.Separated {
			info.Escalations.Separated = append(info.Escalations.Separated, chip.Physical)
		}
		if len(chip.Report.Escalations) > 0 {
			info.Escalations.Reasons[chip.Physical] = chip.Report.Escalations
		}
	}
	return info
}
