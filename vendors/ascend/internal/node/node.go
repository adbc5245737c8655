// Package node joins the driver, the kubelet's records, the API server and the
// clock into one immutable [State], from which everything that the plugin says
// is derived.
//
// Sources run in goroutines of their own, so that none can stall another. Each
// writes what it has learnt under one mutex, never holding it while it waits, and
// wakes the loop, which makes the next State.
package node

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/a5"
	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/podresources"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/ledger"
	"github.com/berth/berth/vendors/ascend/internal/statefile"
)

// Mode is what the node needs to know of the way in which chips are handed out.
// Its methods are pure.
type Mode interface {
	// Serves reports whether the resource is this plugin's, in this mode or
	// another: pods may date from before a change of mode.
	Serves(framework.ResourceName) bool
	// Placeholders reports whether the resource's IDs say nothing of the devices
	// behind them.
	Placeholders(framework.ResourceName) bool
	// Resolve is [ledger.Resolver.Resolve].
	Resolve(inv ascend.Inventory, resource framework.ResourceName, ids []framework.DeviceID, pod *cluster.Pod) map[framework.DeviceID]ascend.Device
	// Fits reports whether a grant with a known device can be one of this mode.
	Fits(ledger.Grant) bool
	// Entries are the names under which MindCluster knows a chip.
	Entries(*State, Chip) []Entry
}

// Entry is a name under which MindCluster knows a chip or a part of it.
type Entry struct {
	Name    ascend.DeviceName
	Virtual bool
	// Free says that it has room for another pod, whatever its health.
	Free bool
}

// Config describes a Node.
type Config struct {
	Owner *ascend.Owner
	// Scanner has made Inventory, and is the Node's from now on.
	Scanner   *ascend.Scanner
	Inventory ascend.Inventory
	Names     ascend.Names
	Mode      Mode
	// File is locked and not yet loaded.
	File *statefile.File[Saved]

	// Cluster needs no Memo, Changed or Log.
	Cluster            cluster.Config
	PluginDir          string
	PodResourcesSocket string
	HostRoot           string
	TableDir           string
	RASDir             string

	// Period is the time between polls.
	Period time.Duration
	// Volcano says that a chip reported as unhealthy loses its job.
	Volcano bool
	// DynamicVNPU says that vNPUs are created for pods, and destroyed after them.
	DynamicVNPU     bool
	AutoStowing     bool
	LinkDownTimeout time.Duration
	NUMAHints       bool
	EIDLayout       a5.Layout
	DPUWithdraw     bool
	// SingleDie is the policy to set on an A3.
	SingleDie bool
	Reset     ResetConfig

	// NoLinkTool keeps hccn_tool from being run.
	NoLinkTool bool
	// Preview makes a Node that is never Run, and writes nothing.
	Preview bool

	Log logrus.FieldLogger
}

// Node is the plugin's knowledge of its node. It is safe for concurrent use.
type Node struct {
	config Config
	log    logrus.FieldLogger
	// link is nil without an API server.
	link    *cluster.Link
	kubelet *podresources.Client

	state atomic.Pointer[State]
	// ready is closed once there is a State.
	ready chan struct{}

	changed, ownersDue, confirmDue, pollDue, collectDue, publishDue, saveDue signal
	flushes                                                                  chan chan<- error
	// hardware is held to scan, and to change what a scan would find.
	hardware turn
	// evidence is held from gathering it until the ledger has it.
	evidence turn
	delivery delivery

	mu sync.Mutex
	facts
}

// facts are what the sources have learnt. They need Node.mu.
type facts struct {
	inventory ascend.Inventory
	wiring    Wiring
	faults    faultFacts
	owners    ownerFacts
	vnpus     vnpuRecords
	fabric    fabricFacts
	resets    resetFacts
	cordons   cordons
	published publishFacts
	problems  map[Topic][]string
	bootID    string
	// beats counts the polls.
	beats int
	// unsaved is set while the state file cannot be written.
	unsaved bool
	// lostUntil is when records that could not be loaded stop mattering.
	lostUntil time.Time
}

// New loads the saved state. It fails only if the API server's settings are
// wrong, or missing where they are needed.
func New(config Config) (*Node, error) {
	n := &Node{
		config: config, log: config.Log, kubelet: podresources.New(config.PodResourcesSocket),
		ready: make(chan struct{}), flushes: make(chan chan<- error), hardware: make(turn, 1), evidence: make(turn, 1),
		changed: newSignal(), ownersDue: newSignal(), confirmDue: newSignal(), pollDue: newSignal(), collectDue: newSignal(),
		publishDue: newSignal(), saveDue: newSignal(),
		delivery: delivery{sent: map[framework.ResourceName]framework.Resource{}, changed: newSignal()},
		facts:    facts{inventory: config.Inventory, problems: map[Topic][]string{}, bootID: bootID()},
	}
	saved, loadErr := config.File.Load()
	n.restore(saved)

	if err := n.connect(saved.Published); err != nil {
		return nil, err
	}
	if n.report(topicLoad, texts(loadErr)...); loadErr != nil {
		n.lostUntil = time.Now().Add(lossWait)
	}
	return n, nil
}

// connect sets up the link. The kubelet can be served without one, so that is an
// error only if the operator has asked for what needs it.
func (n *Node) connect(memo cluster.Memo) error {
	config := n.config.Cluster
	config.Memo, config.Log = memo, n.log
	config.Changed = func() {
		n.changed.raise()
		n.ownersDue.raise()
	}
	err := errors.New("NODE_NAME is not set")
	if config.Node != "" {
		n.link, err = cluster.New(config)
	}
	switch {
	case err == nil:
	case n.config.Volcano:
		return fmt.Errorf("-volcanoType needs the API server: %w", err)
	case config.Kubeconfig != "":
		return fmt.Errorf("--kubeconfig cannot be used: %w", err)
	default:
		n.log.Warnf("Nothing will be published to the cluster: %v", err)
	}
	return nil
}

// Link is the connection to the API server, or nil if there is none.
func (n *Node) Link() *cluster.Link { return n.link }

func (n *Node) tables() health.Config {
	config := n.faults.sources.Config()
	config.LinkDownTimeout = n.config.LinkDownTimeout
	return config
}

func (n *Node) pods() ([]cluster.Pod, bool) {
	if n.link == nil {
		return nil, false
	}
	return n.link.Pods()
}

func (n *Node) restore(saved Saved) {
	n.faults = newFaultFacts(n.config.TableDir, saved)
	n.faults.tracker = health.NewTracker(n.tables(), saved.Faults, time.Now())
	n.owners.ledger = ledger.New(saved.Grants)
	n.vnpus = saved.VNPUs
	n.fabric.ranks = a5.New(a5.Config{Root: n.config.HostRoot, Layout: n.config.EIDLayout})
	n.published = publishFacts{memo: saved.Published}
	n.cordons = saved.Cordons
	n.restoreResets(saved)
}
