package node

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/mindcluster"
	"github.com/berth/berth/ascend/reset"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
)

const (
	// withdrawLimit is how long healthy chips stay withdrawn for a reset that
	// cannot be announced.
	withdrawLimit = 15 * time.Second
	// restBeats are how long they are then left in service, before another try.
	restBeats = 120
	// clearLimit is how long the driver's list may take to drop a cured fault.
	clearLimit = 5 * time.Second
)

// ResetConfig says whether and how chips are reset.
type ResetConfig struct {
	Enabled bool
	// Delay is how long a group must have been idle with its fault, which may
	// yet heal by itself.
	Delay time.Duration
	// RescanDelay is how long a third party gets to reset a chip.
	RescanDelay time.Duration
	// Beat is that of [reset.Procedure].
	Beat time.Duration
}

// ResetCounts are the outcomes of this process's resets.
type ResetCounts struct{ Cured, Failed int }

type resetFacts struct {
	records reset.Records
	// withdrawn are the chips that are out of service for a reset.
	withdrawn []ascend.PhysicalID
	// blocked says for each chip that wants a reset why it gets none yet.
	blocked map[ascend.PhysicalID]string
	counts  ResetCounts
	// inherited is set once the node's annotation has been read.
	inherited bool
}

func (n *Node) restoreResets(saved Saved) {
	n.resets.records = saved.Resets
	if saved.BootID != n.bootID {
		n.resets.records.Running = nil // The reboot has ended it.
	}
	if running := n.resets.records.Running; running != nil {
		n.resets.withdrawn = running.Members
		n.setResetting(running.Members, true)
	}
}

func (n *Node) setResetting(ids []ascend.PhysicalID, resetting bool) {
	for _, id := range ids {
		n.faults.tracker.SetResetting(id, resetting, time.Now())
	}
}

// resetInfo returns the annotation's value, or "" for none. It needs n.mu.
func (n *Node) resetInfo(s *State, self cluster.Node) string {
	records := &n.resets.records
	text, present := self.Annotations[reset.InfoAnnotation]
	if !n.resets.inherited && len(records.Tries) == 0 {
		_ = json.Unmarshal([]byte(text), &records.Info) // Only operators read it.
	}
	n.resets.inherited = true
	n.forgetCured(s)
	if !present && records.Info.Empty() {
		return ""
	}
	return records.Info.String()
}

// forgetCured needs n.mu.
func (n *Node) forgetCured(s *State) {
	info := n.resets.records.Info
	for _, entry := range slices.Concat(info.ManualResetDevs, info.ThirdPartyResetDevs) {
		if chip, ok := s.Chip(entry.Chip); ok && chip.Refusal == "" {
			n.resets.records = n.resets.records.Cured(entry.Chip)
		}
	}
}

// resetter resets one group after another.
type resetter struct {
	*Node
	reset.Procedure
	// idleSince is when the group of each faulty chip was first seen idle.
	idleSince map[ascend.PhysicalID]time.Time
	restUntil time.Time
}

func (n *Node) resetChips(ctx context.Context) {
	r := &resetter{Node: n, Procedure: reset.Procedure{
		Owner: n.config.Owner, OutOfBand: n.config.Inventory.Family == ascend.FamilyA3, Beat: n.config.Reset.Beat,
	}}
	if running := n.State().Resets.Running; running != nil {
		group := reset.Group{Partner: -1}
		for _, id := range running.Members {
			if chip, ok := n.State().Chip(id); ok {
				group.Members = append(group.Members, chip.Chip)
			}
		}
		r.conclude(ctx, group, running.Faulty, nil)
	}
	if !n.config.Reset.Enabled {
		return
	}
	n.Watch(ctx, func(s *State) {
		r.rescan(ctx, s)
		if r.consider(ctx, s) {
			pause(ctx, r.Beat) // A storm of States must not become one of driver calls.
		}
	})
}

func (c Chip) wantsReset() bool { return c.Report.ResetLevel != ascend.NormalNPU && c.Cordon == nil }

// consider resets a group that is ready for it, and reports whether any chip
// wants that.
func (r *resetter) consider(ctx context.Context, s *State) bool {
	idleSince, blocked := map[ascend.PhysicalID]time.Time{}, map[ascend.PhysicalID]string{}
	for _, chip := range s.Chips {
		if !chip.wantsReset() {
			continue
		}
		id := chip.Physical
		if allowed := s.Resets.Allowed(id, time.Now()); time.Now().Before(allowed) {
			blocked[id] = "the next reset is not allowed before " + allowed.Format(time.RFC3339)
			continue
		}
		group := reset.GroupOf(ctx, r.Owner, s.Inventory, chip.Chip)
		err := idle(s, group)
		if err == nil {
			err = r.Unused(ctx, group)
		}
		if err != nil {
			blocked[id] = err.Error()
			continue
		}
		if idleSince[id] = r.idleSince[id]; idleSince[id].IsZero() {
			idleSince[id] = time.Now()
		}
		// These faults of a 910B never heal by themselves.
		urgent := s.Inventory.Family == ascend.Family910B && chip.Report.ResetLevel >= ascend.FreeRestartNPU
		if !urgent && time.Since(idleSince[id]) < r.config.Reset.Delay {
			blocked[id] = "the fault is given time to heal by itself"
			continue
		}
		if time.Now().Before(r.restUntil) {
			blocked[id] = cmp.Or(chip.ResetBlocked, "another reset has just been called off")
			continue
		}
		if err := r.reset(ctx, group); err != nil {
			blocked[id] = err.Error()
			r.restUntil = time.Now().Add(restBeats * r.Beat)
			continue
		}
		r.idleSince = nil
		return true
	}
	r.idleSince = idleSince
	r.mu.Lock()
	defer r.mu.Unlock()
	if !maps.Equal(blocked, r.resets.blocked) {
		for id, why := range blocked {
			if why != r.resets.blocked[id] {
				r.log.WithField("chip", s.Names.Chip(id)).Infof("The reset has to wait: %s", why)
			}
		}
		r.resets.blocked = blocked
		r.changed.raise()
	}
	return len(blocked) > 0
}

// idle returns nil if it is certain that no pod holds or has booked a member.
func idle(s *State, g reset.Group) error {
	if !s.MayReclaim() {
		return errors.New("it is not certain which chips are held")
	}
	for _, grant := range s.Grants {
		if _, known := s.Chip(grant.Device.Chip); !known {
			return fmt.Errorf("%s holds a chip whose group is not known", grant.Owner)
		}
	}
	for _, id := range g.IDs() {
		switch chip, _ := s.Chip(id); {
		case len(chip.Holders) > 0:
			return fmt.Errorf("%s holds %s", chip.Holders[0], s.Names.Chip(id))
		case len(chip.VNPUs) > 0 || chip.SplitUnknown:
			return fmt.Errorf("%s has vNPUs, which a reset would destroy", s.Names.Chip(id))
		}
	}
	return nil
}

// reset returns an error if it has had to back out without touching the chips.
func (r *resetter) reset(ctx context.Context, g reset.Group) error {
	if err := r.withdraw(ctx, g); err != nil {
		return err
	}
	faulty, err := r.commit(ctx, g)
	if err != nil {
		r.update(func() { r.resets.withdrawn = nil })
		return err
	}
	r.announce(false, "HotResetStart", "resetting the chips %v to cure the chips %v", g.IDs(), faulty)
	r.conclude(ctx, g, faulty, r.Start(ctx, g))
	return nil
}

// withdraw takes the group out of service, in one step with seeing that it is
// idle, so that no allocation comes between.
func (r *resetter) withdraw(ctx context.Context, g reset.Group) error {
	r.RefreshOwners(ctx, nil)
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.advance(time.Now())
	if err := idle(s, g); err != nil {
		return err
	}
	if r.config.Volcano && !s.PodsCurrent {
		return errors.New("the scheduler cannot be told, since the API server is away")
	}
	r.resets.withdrawn = g.IDs()
	r.advance(time.Now())
	r.publish(time.Now())
	return nil
}

// commit waits until the withdrawal is known, checks everything again, and saves
// the reset as running. It returns the members that still need it.
func (r *resetter) commit(ctx context.Context, g reset.Group) ([]ascend.PhysicalID, error) {
	announcing, cancel := context.WithTimeout(ctx, withdrawLimit)
	defer cancel()
	if err := r.delivery.await(announcing, r.State()); err != nil {
		return nil, fmt.Errorf("the kubelet could not be told: %w", err)
	}
	if r.config.Volcano {
		if err := r.link.AwaitDeviceInfo(announcing); err != nil {
			return nil, fmt.Errorf("the scheduler could not be told: %w", err)
		}
	}
	// The cache may not have a pod yet that was booked just before.
	var pods []cluster.Pod
	if r.config.Volcano {
		var err error
		if pods, err = r.link.ListPods(announcing); err != nil {
			return nil, err
		}
	}
	if r.RefreshOwners(ctx, pods).Listing == nil {
		return nil, errors.New("the kubelet does not say which chips are held")
	}
	r.poll(ctx, func(id ascend.PhysicalID) bool { return slices.Contains(g.IDs(), id) })
	s := r.Step()
	if err := errors.Join(idle(s, g), r.unbooked(s, g, pods), r.Unused(ctx, g)); err != nil {
		return nil, err
	}
	faulty := faultyOf(s, g.IDs())
	if len(faulty) == 0 {
		return nil, errors.New("the fault has gone")
	}

	var before reset.Records
	r.update(func() {
		before = r.resets.records
		r.resets.records = before.Begin(reset.Running{Faulty: faulty, Members: g.IDs()}, time.Now())
	})
	if err := r.Flush(ctx); err != nil {
		r.update(func() { r.resets.records = before })
		return nil, fmt.Errorf("the reset could not be recorded: %w", err)
	}
	r.update(func() { r.setResetting(g.IDs(), true) })
	return faulty, nil
}

func (r *resetter) unbooked(s *State, g reset.Group, pods []cluster.Pod) error {
	holders := r.holders(&State{Inventory: s.Inventory, Names: s.Names, Pods: pods})
	for _, id := range g.IDs() {
		if len(holders[id]) > 0 {
			return fmt.Errorf("%s has booked %s", holders[id][0], s.Names.Chip(id))
		}
	}
	return nil
}

func faultyOf(s *State, ids []ascend.PhysicalID) []ascend.PhysicalID {
	return slices.DeleteFunc(slices.Clone(ids), func(id ascend.PhysicalID) bool {
		chip, _ := s.Chip(id)
		return !chip.wantsReset()
	})
}

// conclude waits for the chips to boot, unless starting the reset has failed with
// err, judges the result and returns the group to service. If ctx ends, that is
// left to the next process.
func (r *resetter) conclude(ctx context.Context, g reset.Group, faulty []ascend.PhysicalID, err error) {
	if err == nil {
		r.mu.Lock()
		limit := r.tables().Grace().WaitDeviceReset
		r.mu.Unlock()
		err = r.AwaitBoot(ctx, g, limit)
	}
	if ctx.Err() != nil {
		return
	}
	r.update(func() { r.setResetting(r.resets.withdrawn, false) })
	var uncured []ascend.PhysicalID
	for deadline := time.Now().Add(clearLimit); ; pause(ctx, r.Beat) {
		r.poll(ctx, func(id ascend.PhysicalID) bool { return slices.Contains(g.IDs(), id) })
		if uncured = faultyOf(r.Step(), faulty); len(uncured) == 0 || err != nil || time.Now().After(deadline) || ctx.Err() != nil {
			break
		}
	}
	if err == nil && len(uncured) > 0 {
		err = fmt.Errorf("the chips %v still have their faults", uncured)
	}

	r.update(func() {
		records := r.resets.records
		for _, id := range uncured {
			if chip, _ := r.inventory.Chip(id); errors.Is(err, reset.ErrOutOfBand) {
				records = records.LeaveToThirdParty(chip, g.Partner, time.Now().Add(r.config.Reset.RescanDelay))
			} else if !errors.Is(err, reset.ErrBusy) {
				records = records.LeaveToOperator(chip, g.Partner)
			}
		}
		records.Running = nil
		r.resets.records, r.resets.withdrawn = records, nil
		if err == nil {
			r.resets.counts.Cured++
		} else {
			r.resets.counts.Failed++
		}
	})
	r.Step()
	if err == nil {
		r.announce(false, "HotResetComplete", "the reset has cured the chips %v", faulty)
	} else {
		r.announce(true, "HotResetFailed", "the reset of the chips %v has failed: %v", g.IDs(), err)
	}
}

// rescan looks for the chips that a third party has had its time to reset.
func (r *resetter) rescan(ctx context.Context, s *State) {
	for _, entry := range s.Resets.Info.ThirdPartyResetDevs {
		chip, known := s.Chip(entry.Chip)
		if !known || chip.Unlisted || time.Now().Before(s.Resets.Rescans[entry.Chip]) {
			continue
		}
		err := r.Rescan(ctx, chip.Chip)
		if ctx.Err() != nil {
			return
		}
		r.update(func() {
			if r.resets.records = r.resets.records.Cured(entry.Chip); err != nil {
				r.resets.records = r.resets.records.LeaveToOperator(chip.Chip, entry.Partner)
			}
		})
		r.Step()
	}
}

func (n *Node) announce(warning bool, reason, format string, args ...any) {
	event := mindcluster.NewEvent(reason, fmt.Sprintf(format, args...), time.Now())
	log := n.log.WithField("topic", reason)
	if event.Warning = warning; warning {
		log.Warn(event.Message)
	} else {
		log.Info(event.Message)
	}
	if n.link != nil {
		n.link.Emit(event)
	}
}
