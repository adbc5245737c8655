package node

import (
	"context"
	"fmt"
	"net/netip"
	"path/filepath"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/a5"
	"github.com/berth/berth/ascend/dpu"
)

const rasPeriod = 30 * time.Second

// fabricFacts are how an A5's chips reach other nodes.
type fabricFacts struct {
	// monitor belongs to the goroutine that probes, and needs no lock.
	monitor *dpu.Monitor
	dpus    dpu.State
	eids    map[ascend.PhysicalID][][]ascend.EID

	ranks  *a5.Node
	levels a5.State
	// ranked says that levels have been worked out, and current that eids, dpus
	// and nodeIP are what they were made from.
	ranked, current bool
	nodeIP          netip.Addr
}

func newDPUMonitor(hostRoot string) *dpu.Monitor {
	config := dpu.Config{Root: hostRoot}
	// MindCluster's manifests mount this folder of the host under another name.
	if filepath.Clean(hostRoot) != "/" {
		config.File = "/user/mindx-dl/dpu-config/dpu-config.json"
	}
	return dpu.New(config)
}

// readFabric reads the EIDs, which change with a reset, and samples the DPUs.
func (n *Node) readFabric(ctx context.Context) {
	if n.config.Inventory.Family != ascend.FamilyA5 {
		return
	}
	n.mu.Lock()
	inventory := n.inventory
	n.mu.Unlock()
	eids := map[ascend.PhysicalID][][]ascend.EID{}
	for _, chip := range inventory.Chips {
		if !chip.Unlisted {
			// The rank levels report a chip that has none.
			eids[chip.Physical], _ = ascend.Call(ctx, n.config.Owner, fmt.Sprint("read the EIDs of chip ", chip.Physical),
				func(d ascend.Driver) ([][]ascend.EID, error) { return d.EIDs(chip.Address) })
		}
	}
	dpus := n.fabric.monitor.Update(inventory, time.Now())
	n.update(func() {
		n.fabric.eids, n.fabric.dpus, n.fabric.current = eids, dpus, false
		n.report(topicDPUs, dpus.Problems...)
	})
}

// rankLevels works the levels out again if an input has changed, and reports
// whether it did. It needs n.mu.
func (n *Node) rankLevels(nodeIP netip.Addr) bool {
	if n.inventory.Family != ascend.FamilyA5 || n.fabric.current && nodeIP == n.fabric.nodeIP {
		return false
	}
	n.fabric.levels = n.fabric.ranks.Update(a5.Input{Inventory: n.inventory, EIDs: n.fabric.eids, NodeIP: nodeIP, RoCE: n.fabric.dpus.RoCE})
	n.fabric.ranked, n.fabric.current, n.fabric.nodeIP = true, true, nodeIP
	n.report(topicRanks, n.fabric.levels.Problems...)
	return true
}

// copyTopology runs apart, because the folder is often on a network file system.
func (n *Node) copyTopology(ctx context.Context) {
	if n.config.RASDir == "" {
		return
	}
	ras := a5.NewRAS(n.config.HostRoot, n.config.RASDir)
	for more := true; more; more = pause(ctx, rasPeriod) {
		n.complain(topicRAS, ras.Sync(n.State().Inventory))
	}
}
