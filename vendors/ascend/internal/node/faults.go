package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"reflect"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/health"
)

// Running hccn_tool is slow and loads the chip, so a link is asked about seldom,
// and a little more often while its state is in doubt.
const (
	linkPeriod        = 5 * time.Minute
	doubtedLinkPeriod = 10 * time.Second
)

type faultFacts struct {
	sources *health.Sources
	// revision is that of the ConfigMap that sources has.
	revision int
	// tablesAsked says that the ConfigMap has been read, by any run of the plugin.
	tablesAsked bool
	// misjudged are the chips that were found unusable at start, for want of a
	// table that the cluster may have. Another plugin has let their jobs run.
	misjudged map[ascend.PhysicalID]bool
	tracker   *health.Tracker
	stowing   health.Stowing
	// polled is when this process last read each chip's health.
	polled map[ascend.PhysicalID]time.Time
	// switches is nil until the switch chips have answered.
	switches                     *health.Switches
	subscribed, switchSubscribed bool
}

func newFaultFacts(tableDir string, saved Saved) faultFacts {
	return faultFacts{
		sources: health.NewSources(tableDir, saved.Tables), stowing: saved.Stowing, tablesAsked: saved.TablesAsked,
		polled: map[ascend.PhysicalID]time.Time{},
	}
}

// readFaultConfig takes in a new version of the ConfigMap of fault tables.
func (n *Node) readFaultConfig(now time.Time) {
	if n.link != nil {
		config := n.link.FaultConfig()
		if config.Revision != n.faults.revision && config.Found && n.faults.sources.SetConfigMap(config.Data) {
			n.configure(now)
		}
		if n.faults.revision = config.Revision; config.Revision > 0 {
			n.faults.tablesAsked, n.faults.misjudged = true, nil
		}
	}
	n.report(topicTables, n.faults.sources.Problems()...)
	switch {
	case n.faults.sources.Origin(health.FaultCodes) != health.BuiltIn:
		n.report(topicNoTable)
	case n.link == nil || n.faults.revision > 0:
		n.report(topicNoTable, fmt.Sprintf("there is no %s in %s or in the ConfigMap %s, so faults are rated by the driver's severity alone",
			health.FaultCodes, n.config.TableDir, health.ConfigMapName))
	}
}

// noteMisjudged follows the first poll.
func (n *Node) noteMisjudged() {
	if n.link == nil || n.faults.tablesAsked || n.faults.sources.Origin(health.FaultCodes) != health.BuiltIn {
		return
	}
	n.faults.misjudged = map[ascend.PhysicalID]bool{}
	for _, chip := range n.inventory.Chips {
		usable, _ := n.faults.tracker.Report(chip.Physical).Verdict(health.Use{InUse: true})
		n.faults.misjudged[chip.Physical] = !usable
	}
}

func (n *Node) configure(now time.Time) {
	n.faults.misjudged = nil
	n.faults.tracker.Configure(n.tables(), now)
	n.log.WithField("origins", n.origins()).Info("The fault tables have changed")
}

func (n *Node) origins() map[health.Document]health.Origin {
	origins := map[health.Document]health.Origin{}
	for _, document := range []health.Document{health.FaultCodes, health.Customization, health.SwitchCodes} {
		origins[document] = n.faults.sources.Origin(document)
	}
	return origins
}

// subscribe asks for events, until that has worked or proved impossible.
func (n *Node) subscribe(ctx context.Context, done *bool, what string, call func(ascend.Driver) error) error {
	if *done {
		return nil
	}
	err := n.config.Owner.Do(ctx, "subscribe to "+what, call)
	// "In use" is the answer if an earlier try worked after its deadline.
	if err == nil || ascend.IsUnsupported(err) || errors.Is(err, ascend.StatusInUse) {
		*done = true
		return nil
	}
	return fmt.Errorf("faults are found by polling only: %w", err)
}

func (n *Node) subscribeAll(ctx context.Context, traits ascend.Traits) {
	var chips, switches error
	if traits.Is910 {
		chips = n.subscribe(ctx, &n.faults.subscribed, "fault events", func(d ascend.Driver) error { return d.Subscribe(n.onEvent) })
	}
	if traits.Switches {
		switches = n.subscribe(ctx, &n.faults.switchSubscribed, "switch events", func(d ascend.Driver) error { return d.SubscribeSwitch(n.onSwitchEvent) })
	}
	n.driverTrouble(ctx, topicEvents, chips, switches)
}

// onEvent makes no driver call, so faults get through while the driver is stuck.
func (n *Node) onEvent(event ascend.Event) {
	if event.Overflow {
		n.pollDue.raise()
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	chip, ok := n.inventory.ChipByLogic(event.Chip)
	if !ok {
		return // It is polled as soon as it is known.
	}
	n.faults.tracker.Event(chip.Physical, event, time.Now())
	if event.Assertion == ascend.Recovered || event.Code == ascend.CodeResetFinished {
		n.confirmDue.raise()
		if _, awaited := n.faults.tracker.Unconfirmed()[chip.Physical]; awaited && event.Code != ascend.CodeLinkDown {
			return // Nothing changes before that poll.
		}
	}
	n.changed.raise()
}

func (n *Node) onSwitchEvent(event ascend.SwitchEvent) {
	n.update(func() { n.switches().Event(event, time.Now()) })
}

func (n *Node) switches() *health.Switches {
	if n.faults.switches == nil {
		n.faults.switches = &health.Switches{}
	}
	return n.faults.switches
}

// poll reads the faults of the listed chips that are wanted.
func (n *Node) poll(ctx context.Context, wanted func(ascend.PhysicalID) bool) []error {
	var errs []error
	for _, chip := range n.chips() {
		if chip.Unlisted || !wanted(chip.Physical) {
			continue
		}
		// The health value rates the codes, so it must not be the older of the two.
		started := time.Now()
		r, err := ascend.Call(ctx, n.config.Owner, "read health", func(d ascend.Driver) (r health.Reading, _ error) {
			r.Codes, r.CodesErr = d.FaultCodes(chip.Address)
			r.Health, r.HealthErr = d.Health(chip.Address)
			return r, nil
		})
		if r.Started = started; err != nil {
			r.CodesErr, r.HealthErr = err, err
		}
		lost := errors.Is(r.HealthErr, ascend.StatusNotReady)
		if err := cmp.Or(r.CodesErr, r.HealthErr); err != nil && !lost {
			errs = append(errs, fmt.Errorf("reading the health of %s: %w", n.config.Names.Chip(chip.Physical), err))
		}

		n.mu.Lock()
		before := n.faults.tracker.Report(chip.Physical)
		n.faults.tracker.Poll(chip.Physical, r, time.Now())
		// A critical fault whose code cannot be read must not pass for health.
		first := n.faults.polled[chip.Physical].IsZero()
		if r.CodesErr == nil || lost || r.HealthErr == nil && r.Health < ascend.SeverityMajor {
			n.faults.polled[chip.Physical] = r.Started
		}
		if first || len(r.Codes) > 0 || r.Health != ascend.SeverityNotice || lost || !reflect.DeepEqual(before, health.Report{}) {
			n.changed.raise()
		}
		n.mu.Unlock()
	}
	return errs
}

// confirmRecoveries polls the chips that have announced a recovery, and returns
// when to do so again, or zero. Waiting for as long as it has taken so far makes
// that a backoff.
func (n *Node) confirmRecoveries(ctx context.Context) time.Time {
	unconfirmed := func() map[ascend.PhysicalID]time.Time {
		n.mu.Lock()
		defer n.mu.Unlock()
		return n.faults.tracker.Unconfirmed()
	}
	due := unconfirmed()
	n.poll(ctx, func(id ascend.PhysicalID) bool { return !due[id].IsZero() })
	var latest time.Time
	for _, since := range unconfirmed() {
		if since.After(latest) {
			latest = since
		}
	}
	if latest.IsZero() {
		return latest
	}
	return time.Now().Add(max(time.Since(latest), time.Millisecond))
}

func (n *Node) pollSwitches(ctx context.Context) {
	started := time.Now()
	list, err := ascend.Call(ctx, n.config.Owner, "read switch faults", ascend.Driver.SwitchFaults)
	if err == nil {
		n.mu.Lock()
		n.switches().Poll(list, started, time.Now())
		if !reflect.DeepEqual(n.State().Switches, new(n.switches().Report(n.tables()))) {
			n.changed.raise()
		}
		n.mu.Unlock()
	}
	n.driverTrouble(ctx, topicSwitches, err)
}

// followLinks asks hccn_tool about the RoCE links, since the driver does not
// always list one that is down.
func (n *Node) followLinks(ctx context.Context) {
	if !n.config.Inventory.Family.Traits().RoCE || n.config.NoLinkTool {
		return
	}
	tool := &health.HCCNTool{Path: filepath.Join(n.config.HostRoot, health.HCCNToolPath)}
	asked := map[ascend.PhysicalID]time.Time{}
	failures := map[ascend.PhysicalID]error{}
	down := map[ascend.PhysicalID]bool{}
	for more := true; more; more = pause(ctx, n.config.Period) {
		var errs []error
		for _, chip := range n.State().Chips {
			n.mu.Lock()
			doubted := down[chip.Physical] || n.faults.tracker.LinkUnconfirmed(chip.Physical)
			n.mu.Unlock()
			age := time.Since(asked[chip.Physical])
			if !chip.Report.Lost && !chip.Unlisted && !chip.Withdrawn && (age >= linkPeriod || doubted && age >= doubtedLinkPeriod) {
				started := time.Now()
				state, err := tool.Link(ctx, chip.Physical)
				asked[chip.Physical], failures[chip.Physical], down[chip.Physical] = started, err, state == health.LinkDown
				n.update(func() { n.faults.tracker.Link(chip.Physical, state, started, time.Now()) })
			}
			if err := failures[chip.Physical]; err != nil && len(errs) == 0 {
				errs = append(errs, err)
			}
		}
		n.driverTrouble(ctx, topicLinks, errs...)
	}
}
