package ascend

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/vendors/ascend/internal/metrics"
	"github.com/berth/berth/vendors/ascend/internal/node"
	"github.com/berth/berth/vendors/ascend/internal/status"
)

const (
	stuckLimit = 5 * time.Minute
	// resetPatience stands in for stuckLimit during a reset. It is far more than
	// all its steps may take, and only keeps a deadlock from hiding behind one.
	resetPatience = time.Hour
)

// Client talks to a running plugin through the socket in its state folder.
// Status returns the report that "status -o json" prints; Live and Ready are the
// probes; Cordon, Uncordon, Raise and Clear are the commands of those names.
type Client = status.Client

// NewClient returns a Client for the plugin with the same PluginDir and StateDir.
func NewClient(opts Options) Client { return Client{StateDir: opts.withDefaults().StateDir} }

// monitor follows a Run, for status, probes and metrics. It takes none of the
// node's locks, so it answers when the node is stuck.
type monitor struct {
	opts  Options
	owner *ascend.Owner
	// simulator and metrics may be nil.
	simulator status.Simulator
	metrics   *metrics.Metrics

	mu sync.Mutex
	progress
}

// progress needs monitor.mu. Its maps are replaced, never modified.
type progress struct {
	phase status.Phase
	why   string
	node  *node.Node
	// began is when the node was made, and called when a driver call last returned.
	began, called time.Time
	registered    map[framework.ResourceName]bool
	// troubles are those of the servers, by topic.
	troubles map[string]string
}

func newMonitor(driver ascend.Driver, owner *ascend.Owner, opts Options) *monitor {
	m := &monitor{opts: opts, owner: owner}
	m.registered, m.troubles = map[framework.ResourceName]bool{}, map[string]string{}
	m.enter(status.WaitingForPlugin, "another plugin serves this node's chips, and has to leave first")
	m.simulator, _ = driver.(status.Simulator)
	if opts.MetricsAddress != "" {
		m.metrics = metrics.New(m.Report)
	}
	owner.Observe(func(what string, took time.Duration) {
		m.change(func() { m.called = time.Now() })
		if m.metrics != nil {
			m.metrics.DriverCall(what, took)
		}
	})
	return m
}

func (m *monitor) change(f func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f()
}

func (m *monitor) enter(phase status.Phase, why string) {
	m.change(func() { m.phase, m.why = phase, why })
}

// awaitDriver idles only on a node without NPUs. Elsewhere the fault may be this
// release's, and being ready would let a rollout take it to every node.
func (m *monitor) awaitDriver(err error) {
	_, unseen := os.Stat(filepath.Join(m.opts.HostRoot, "dev/davinci_manager"))
	if m.opts.WaitForNPUs && errors.Is(unseen, fs.ErrNotExist) && !errors.Is(err, ascend.ErrStuck) {
		m.enter(status.Idle, err.Error())
	} else {
		m.enter(status.WaitingForDriver, err.Error())
	}
}

func (m *monitor) watch(n *node.Node) {
	m.change(func() { m.phase, m.why, m.node, m.began = status.Starting, "", n, time.Now() })
}

// trouble notes whether a server works, and logs each change.
func (m *monitor) trouble(topic string, err error) {
	var before, now string
	if err != nil {
		now = err.Error()
	}
	m.change(func() {
		before, m.troubles = m.troubles[topic], maps.Clone(m.troubles)
		m.troubles[topic] = now
	})
	if log := m.opts.Log.WithField("topic", topic); now == "" && before != "" {
		log.Info("The problem is over")
	} else if now != before {
		log.Warn(now)
	}
}

// Registration implements [framework.Observer].
func (m *monitor) Registration(name framework.ResourceName, now framework.Standing) {
	if m.metrics != nil {
		m.metrics.Registration(name, now)
	}
	m.change(func() {
		m.registered = maps.Clone(m.registered)
		if m.registered[name] = now == framework.Registered; now == framework.Withdrawn {
			delete(m.registered, name)
		}
	})
}

// Call implements [framework.Observer].
func (m *monitor) Call(name framework.ResourceName, method framework.Method, took time.Duration, err error) {
	if m.metrics != nil {
		m.metrics.Call(name, method, took, err)
	}
}

// vitals are what the probes go by.
type vitals struct {
	progress
	// state is nil unless the phase is Serving.
	state      *node.State
	stuckIn    string
	stuckSince time.Time
	at         time.Time
}

func (m *monitor) vitals() vitals {
	var v vitals
	m.change(func() { v.progress = m.progress })
	if v.node != nil {
		v.state = v.node.State()
	}
	if v.state != nil {
		v.phase = status.Serving
	}
	v.stuckIn, v.stuckSince, _ = m.owner.Stuck()
	v.at = time.Now()
	return v
}

func (v vitals) live(opts Options) error {
	limit, stepped := cmp.Or(opts.stuckLimit, stuckLimit), v.began
	if v.state != nil {
		if stepped = v.state.At; v.state.Resets.Running != nil {
			limit = resetPatience
		}
	}
	ago := func(t time.Time) time.Duration { return v.at.Sub(t).Round(time.Second) }
	switch {
	case v.stuckIn != "" && v.at.Sub(v.stuckSince) > limit:
		return fmt.Errorf("the driver has been stuck in %q for %v", v.stuckIn, ago(v.stuckSince))
	case v.node == nil:
		return nil
	case v.at.Sub(stepped) > opts.Period+limit:
		return fmt.Errorf("the plugin's loop has not run for %v", ago(stepped))
	case v.stuckIn == "" && v.at.Sub(v.called) > opts.Period+limit:
		return fmt.Errorf("the driver has not been polled for %v", ago(v.called))
	}
	return nil
}

// ready passes a plugin that has nothing to serve or must not serve yet, since
// one unready pod holds up the rollout on all other nodes.
func (v vitals) ready() error {
	switch {
	case v.phase == status.WaitingForPlugin, v.phase == status.Idle:
		return nil
	case len(v.registered) == 0:
		return errors.New(cmp.Or(v.why, "no resource has been offered to the kubelet yet"))
	}
	for _, name := range slices.Sorted(maps.Keys(v.registered)) {
		if !v.registered[name] {
			return fmt.Errorf("%s is not registered with the kubelet", name)
		}
	}
	return nil
}

func (m *monitor) Live() error  { return m.vitals().live(m.opts) }
func (m *monitor) Ready() error { return m.vitals().ready() }

func (m *monitor) Node() *node.Node {
	if v := m.vitals(); v.state != nil {
		return v.node
	}
	return nil
}

func (m *monitor) Report() status.Report {
	v := m.vitals()
	dead, unready := v.live(m.opts), v.ready()
	r := status.Report{
		At: v.at, Phase: v.phase, Why: v.why, Live: dead == nil, Ready: unready == nil,
		Driver: status.Driver{Simulated: m.simulator != nil, StuckIn: v.stuckIn, StuckSince: v.stuckSince},
		Chips:  []status.Chip{}, Resources: []status.Resource{}, Problems: []status.Problem{},
	}
	if err := cmp.Or(dead, unready); err != nil {
		r.Why = err.Error()
	}
	for _, name := range slices.Sorted(maps.Keys(v.registered)) {
		r.Resources = append(r.Resources, status.Resource{Name: name, Registered: v.registered[name]})
	}
	for topic, text := range v.troubles {
		if text != "" {
			r.Problems = append(r.Problems, status.Problem{Topic: topic, Text: text})
		}
	}
	if v.state != nil {
		status.Describe(&r, v.state)
		r.StateFile, r.API = &status.StateFile{Dir: m.opts.StateDir, Writable: v.state.Durable}, &status.API{}
		if link := v.node.Link(); link != nil {
			stats := link.Stats()
			r.API = &status.API{Configured: true, Away: stats.Away, PendingWrites: stats.PendingWrites, DroppedEvents: stats.DroppedEvents}
		}
	}
	slices.SortStableFunc(r.Problems, func(a, b status.Problem) int { return cmp.Compare(a.Topic, b.Topic) })
	return r
}
