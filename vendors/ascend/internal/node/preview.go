package node

import (
	"context"
	"errors"
	"path/filepath"
	"time"

	"github.com/berth/berth/ascend/dpu"
	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/ascend/mindcluster"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
)

// Preview is what a Node would publish if it took over now.
type Preview struct {
	State      *State
	DeviceInfo mindcluster.DeviceInfo
	Metadata   mindcluster.NodeMetadata
	// Found is what the API server has instead.
	Found cluster.Snapshot
}

// Preview reads each source once, and changes none. Use it in place of Run, with
// [Config.Preview]. It leaves the switch library alone, since it is not known
// whether a second process may start that.
func (n *Node) Preview(ctx context.Context) (Preview, error) {
	defer n.kubelet.Close()
	if n.link == nil {
		return Preview{}, errors.New("there is no API server to read from: set NODE_NAME and, outside a pod, --kubeconfig")
	}
	found, err := n.link.Inspect(ctx)
	if err != nil {
		return Preview{}, err
	}
	n.update(func() {
		if n.faults.revision = 1; n.faults.sources.SetConfigMap(found.FaultTables) {
			n.configure(time.Now())
		}
	})
	n.RefreshOwners(ctx, found.Pods)
	n.driverTrouble(ctx, topicPoll, n.poll(ctx, everyChip)...)
	n.previewLinks(ctx)
	n.fabric.monitor = newDPUMonitor(n.config.HostRoot)
	n.fabric.monitor.Update(n.config.Inventory, time.Now().Add(-dpu.Debounce)) // As if it had lasted.
	n.readFabric(ctx)
	n.complain(topicHardware, asErrors(n.config.Inventory.Problems)...)

	n.mu.Lock()
	defer n.mu.Unlock()
	now := time.Now()
	n.readFaultConfig(now)
	n.faults.tracker.Advance(now)
	edits, err := found.Inheritance(n.inventory.Family, n.config.Names)
	if err != nil {
		n.log.WithError(err).Warn("Part of the device-info ConfigMap cannot be read")
	}
	n.absorb(edits, now)
	n.rankLevels(found.Node.InternalIP)
	if n.stows() {
		chips, links := mindcluster.RecoverLabels(n.inventory.Family)
		n.faults.stowing.Chips.ReadLabel(found.Node.Labels[chips])
		n.faults.stowing.Links.ReadLabel(found.Node.Labels[links])
	}
	state := n.derive(nil, now)
	described := n.describe(state)
	if n.stows() {
		described.Stowing = &n.faults.stowing
	}
	return Preview{state, n.deviceInfo(state), described.Metadata(), found}, ctx.Err()
}

// previewLinks stops at the first failure, which is mostly a missing tool.
func (n *Node) previewLinks(ctx context.Context) {
	tool := &health.HCCNTool{Path: filepath.Join(n.config.HostRoot, health.HCCNToolPath)}
	for _, chip := range n.chips() {
		if !n.config.Inventory.Family.Traits().RoCE || n.faults.tracker.Report(chip.Physical).Lost {
			continue
		}
		started := time.Now()
		state, err := tool.Link(ctx, chip.Physical)
		if err != nil {
			n.complain(topicLinks, err)
			return
		}
		n.update(func() { n.faults.tracker.Link(chip.Physical, state, started, time.Now()) })
	}
}
