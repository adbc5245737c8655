// Package cluster is one node's link to the API server. It keeps what the plugin
// needs to know in memory and writes in the background, so a server that is
// absent, hangs or refuses holds up nobody. Only methods that take a context wait.
//
// Maps and slices that cross this package's boundary, in either direction, are
// shared and must not be modified afterwards.
package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/berth/berth/framework/outbox"
)

// ErrNotConfigured says that there is no API server to talk to.
var ErrNotConfigured = errors.New("no API server is configured: there is no kubeconfig, and this is not a pod in a cluster")

// Config describes a [Link].
type Config struct {
	// Kubeconfig is a path. If it is empty, the pod's service account is used.
	Kubeconfig string
	// Node is this node's name.
	Node string
	// Pod is the plugin's own, which Events are about. The default is Node.
	Pod string
	// SlowNode turns on [Link.SlowNodeEnv].
	SlowNode bool
	// Memo is the last one that [Link.PublishDeviceInfo] returned before a restart.
	Memo Memo
	// Changed is called, from any goroutine, when there is news: of pods, the
	// node, the fault tables, [Edits] or the [Memo]. It must not block. Answer it
	// by reading those again and calling both Publish methods.
	Changed func()
	// Poll, if set, replaces the intervals at which objects are read where the
	// role forbids watching them.
	Poll time.Duration
	Log  logrus.FieldLogger
}

// Link is the connection. Its methods may be called from any goroutine, and
// before Run, but each Publish method from only one at a time.
type Link struct {
	outbox    outbox.Dispatcher
	followers []runner
	api       *api

	pods        *pods
	node        *node
	deviceInfo  *deviceInfo
	events      *events
	faultConfig *faultConfig
	slowNode    *slowNode
	// watchedJobs is set once the role has let a job's ConfigMap be watched.
	watchedJobs atomic.Bool
}

type runner interface {
	run(context.Context)
	// refresh has everything read again.
	refresh()
}

// New makes a Link without contacting the server. Its error is
// [ErrNotConfigured] if there is none.
func New(cfg Config) (*Link, error) {
	server, err := loadServer(cfg.Kubeconfig)
	if err != nil {
		return nil, err
	}
	return newLink(cfg, server)
}

func loadServer(kubeconfig string) (*rest.Config, error) {
	if kubeconfig == "" {
		server, err := rest.InClusterConfig()
		if errors.Is(err, rest.ErrNotInCluster) {
			return nil, ErrNotConfigured
		} else if err != nil {
			return nil, fmt.Errorf("reading the pod's service account: %w", err)
		}
		return server, nil
	}
	// Unlike clientcmd's shortcuts, this never falls back to another server.
	file, err := (&clientcmd.ClientConfigLoadingRules{ExplicitPath: kubeconfig}).Load()
	if err != nil {
		return nil, fmt.Errorf("reading the kubeconfig: %w", err)
	}
	server, err := clientcmd.NewNonInteractiveClientConfig(*file, "", &clientcmd.ConfigOverrides{}, nil).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, fmt.Errorf("kubeconfig %s has no current context with a server", kubeconfig)
	} else if err != nil {
		return nil, fmt.Errorf("kubeconfig %s: %w", kubeconfig, err)
	}
	return server, nil
}

func newLink(cfg Config, server *rest.Config) (*Link, error) {
	if cfg.Node == "" {
		return nil, errors.New("the API server cannot be used without the node's name")
	}
	cfg.Pod = cmp.Or(cfg.Pod, cfg.Node)
	api, err := newAPI(server, cfg.Log)
	if err != nil {
		return nil, fmt.Errorf("making the API client: %w", err)
	}
	l := &Link{api: api}
	l.pods = newPods(l, cfg)
	l.node = newNode(l, cfg)
	l.deviceInfo = newDeviceInfo(l, cfg)
	l.events = newEvents(l, cfg)
	l.faultConfig = newFaultConfig(l, cfg)
	l.slowNode = newSlowNode(l, cfg)
	return l, nil
}

// Run reads and writes until ctx ends. Call it once, and only when no other
// plugin serves the node. What has not been written by the end is dropped.
func (l *Link) Run(ctx context.Context) {
	var running sync.WaitGroup
	for _, follower := range l.followers {
		running.Go(func() { follower.run(ctx) })
	}
	l.outbox.Run(ctx)
	running.Wait()
	l.deviceInfo.stop()
	l.api.close()
}

// writesChanged is told when writes stop or start to reach the server. Behind an
// edge proxy that is the only sign of an outage: reads succeed, out of a cache
// that may be partial, and watches stay open in silence.
func (l *Link) writesChanged(reach bool) {
	l.pods.setCutOff(!reach)
	if !reach {
		return
	}
	for _, follower := range l.followers {
		follower.refresh()
	}
	l.node.out.Resync()
	l.pods.out.Resync()
}

// Stats describe the link, for status and metrics.
type Stats struct {
	// Away is set while the server cannot be reached.
	Away bool
	// PendingWrites counts the objects whose newest state has not been accepted.
	PendingWrites int
	DroppedEvents uint64
}

// Stats returns the present figures.
func (l *Link) Stats() Stats {
	return Stats{
		Away:          l.api.trouble.isAway(),
		PendingWrites: l.deviceInfo.out.Pending() + l.node.out.Pending() + l.pods.out.Pending(),
		DroppedEvents: l.events.out.Dropped(),
	}
}
