package node

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/health"
)

// Cordon is an operator's order to give a chip to no new pod.
type Cordon struct {
	Reason string    `json:"reason"`
	At     time.Time `json:"at"`
}

// cordons is replaced whole, never modified.
type cordons map[ascend.PhysicalID]Cordon

func (c cordons) with(id ascend.PhysicalID, cordon *Cordon) cordons {
	next := cordons{}
	maps.Copy(next, c)
	if delete(next, id); cordon != nil {
		next[id] = *cordon
	}
	return next
}

// Cordon leaves a chip to its present job and separates it once that has ended.
// After an error that wraps [ErrNotSaved] the order is in force until a restart.
func (n *Node) Cordon(ctx context.Context, id ascend.PhysicalID, reason string) error {
	return n.order(ctx, id, func() { n.cordons = n.cordons.with(id, &Cordon{reason, time.Now()}) })
}

// Uncordon undoes Cordon, and ends a manual separation of any other cause too.
// Faults that stand still count.
func (n *Node) Uncordon(ctx context.Context, id ascend.PhysicalID) error {
	return n.order(ctx, id, func() { n.release(id, time.Now()) })
}

// release needs n.mu.
func (n *Node) release(id ascend.PhysicalID, now time.Time) {
	n.cordons = n.cordons.with(id, nil)
	n.faults.tracker.Release(id, now)
}

type nodeError string

func (e nodeError) Error() string { return string(e) }

// ErrNotSaved says that an order has taken effect, but will not outlive the process.
const ErrNotSaved nodeError = "it is in force, but could not be saved"

func (n *Node) order(ctx context.Context, id ascend.PhysicalID, change func()) error {
	if _, ok := n.State().Chip(id); !ok {
		return fmt.Errorf("this node has no chip %s", n.config.Names.Chip(id))
	}
	n.update(change)
	n.Step()
	if err := n.Flush(ctx); err != nil {
		return fmt.Errorf("%w: %w", ErrNotSaved, err)
	}
	return nil
}

// separate shows a cordon as the manual separation that MindCluster's own plugin
// would honour.
func (c Cordon) separate(report health.Report) health.Report {
	if !report.Separated {
		report.Escalations = append(slices.Clone(report.Escalations),
			health.Escalation{Spelling: "AutofillFaultCode", Level: ascend.ManuallySeparateNPU, Time: c.At, Type: health.Autofill})
	}
	report.Separated, report.Chip.Unhealthy, report.Chip.Level = true, true, ascend.ManuallySeparateNPU
	return report
}
