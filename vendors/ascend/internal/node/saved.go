package node

import (
	"context"
	"os"
	"strings"
	"time"

	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/ascend/reset"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/ledger"
)

const (
	// saveDelay gathers the changes of a burst into one write.
	saveDelay = 50 * time.Millisecond
	// flushLimit is how long a slow disk may hold up an allocation.
	flushLimit = 2 * time.Second
	// lossWait is longer than a reset of which the record was lost can take.
	lossWait = 5 * time.Minute
)

// Saved is what outlives the process. Every later release must be able to read it.
type Saved struct {
	BootID string             `json:"bootID,omitempty"`
	Grants []ledger.Grant     `json:"grants,omitempty"`
	VNPUs  vnpuRecords        `json:"vnpus,omitzero"`
	Faults health.State       `json:"faults,omitzero"`
	Tables health.SavedTables `json:"tables,omitempty"`
	// TablesAsked says that the cluster has been asked for its tables with success.
	TablesAsked bool           `json:"tablesAsked,omitempty"`
	Stowing     health.Stowing `json:"stowing,omitzero"`
	Cordons     cordons        `json:"cordons,omitempty"`
	Resets      reset.Records  `json:"resets,omitzero"`
	Published   cluster.Memo   `json:"published,omitzero"`
}

// bootID is empty where /proc is not mounted.
func bootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
}

// keepSaved is the only user of the state file.
func (n *Node) keepSaved(ctx context.Context) {
	var due <-chan time.Time
	for {
		select {
		case <-n.saveDue:
			if due == nil {
				due = time.After(saveDelay)
			}
		case <-due:
			due = nil
			_ = n.save() // It has been reported.
		case done := <-n.flushes:
			done <- n.save()
		case <-ctx.Done():
			_ = n.save()
			return
		}
	}
}

func (n *Node) save() error {
	n.mu.Lock()
	faults, _ := n.faults.tracker.Snapshot()
	saved := Saved{
		BootID: n.bootID, Grants: n.owners.ledger.Grants(), VNPUs: n.vnpus, Faults: faults,
		Tables: n.faults.sources.Saved(), Stowing: n.faults.stowing, Published: n.published.memo,
		TablesAsked: n.faults.tablesAsked, Cordons: n.cordons, Resets: n.resets.records,
	}
	n.mu.Unlock()

	err := n.config.File.Save(saved)

	n.mu.Lock()
	defer n.mu.Unlock()
	if unsaved := err != nil; unsaved != n.unsaved {
		n.unsaved = unsaved
		n.changed.raise()
	}
	n.report(topicSave, texts(err)...)
	return err
}

// Flush returns nil once all that is known now is on disk. A failure has been
// reported, and is no reason to stop serving.
func (n *Node) Flush(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, flushLimit)
	defer cancel()
	done := make(chan error, 1)
	select {
	case n.flushes <- done:
	case <-ctx.Done():
		return ctx.Err()
	}
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}
