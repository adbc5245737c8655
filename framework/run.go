// Package framework runs a Kubernetes device plugin. A vendor writes a
// [Strategy], which knows the devices, and hands it to [Run], which deals with
// the kubelet. It works on Linux only.
package framework

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
)

// DefaultPluginDir is where a standard kubelet looks for device plugins.
const DefaultPluginDir = "/var/lib/kubelet/device-plugins"

// Config holds the settings of [Run]. The zero value suits a standard node.
type Config struct {
	// PluginDir is the folder that holds kubelet.sock. It need not exist yet.
	// The default is [DefaultPluginDir].
	PluginDir string

	// Log defaults to a new logger that writes to standard error.
	Log logrus.FieldLogger

	// CallTimeout bounds each call of Allocate, Prefer and PreStart. While one
	// of the first two runs, the kubelet starts and deletes no other pod. The
	// default is 10 seconds.
	CallTimeout time.Duration

	// Reregister makes every resource register afresh, each time that a value
	// is received from it.
	Reregister <-chan struct{}

	// Observer, if set, is told of registrations and calls.
	Observer Observer

	timing timing
}

// timing holds the waits that tests shorten.
type timing struct {
	poll     time.Duration // between looks at the folder, in case an event was lost
	register time.Duration // from Register until the kubelet's stream is open
	send     time.Duration // for the kubelet to make room for one list
	comeback time.Duration // for an older plugin to return after a kubelet restart
	noEvents bool          // lose every file event
}

func (c Config) withDefaults() Config {
	c.PluginDir = filepath.Clean(cmp.Or(c.PluginDir, DefaultPluginDir))
	if c.Log == nil {
		c.Log = logrus.New()
	}
	if c.Observer == nil {
		c.Observer = unobserved{}
	}
	c.CallTimeout = cmp.Or(c.CallTimeout, 10*time.Second)
	c.timing.poll = cmp.Or(c.timing.poll, 5*time.Second)
	c.timing.register = cmp.Or(c.timing.register, 15*time.Second)
	c.timing.send = cmp.Or(c.timing.send, 30*time.Second)
	c.timing.comeback = cmp.Or(c.timing.comeback, 15*time.Second)
	return c
}

// Run serves the resources that s publishes and keeps them registered with the
// kubelet. It waits, for as long as it takes, for a kubelet that is absent or
// refuses, and for another plugin that serves the same resource.
//
// Run returns nil once ctx has ended, calls in progress have been answered, its
// sockets are gone and s.Watch has returned. It does not wait for a call that
// has overrun its deadline. It returns an error, after which the process should
// exit, if cfg is unusable, Watch ends early, the first publish is invalid, a
// run of sends has failed, or PluginDir is a mount of a deleted folder.
//
// A resource is invalid if its name is no extended resource name or occurs
// twice, a device ID is empty or repeated, or its list exceeds the kubelet's
// 4 MiB. After the first publish that is logged, and the resource keeps its
// last good list.
func Run(ctx context.Context, s Strategy, cfg Config) error {
	cfg = cfg.withDefaults()
	if cfg.CallTimeout < 0 {
		return fmt.Errorf("the call timeout %v is negative", cfg.CallTimeout)
	}
	if stemRoom(cfg.PluginDir) < 1 {
		return fmt.Errorf("the plugin folder %s is too deep: a socket's path is limited to 108 bytes", cfg.PluginDir)
	}
	p := &plugin{Config: cfg, strategy: s, folder: watchFolder(cfg), resources: map[ResourceName]*resource{}}
	defer p.folder.close()

	running, stop := context.WithCancelCause(ctx)
	p.fail = stop
	p.tasks.Go(func() {
		err := protect(p.Log, func() error {
			return s.Watch(running, func(all []Resource) { p.publish(running, all) })
		})
		stop(fmt.Errorf("watching devices: %w", cmp.Or(err, errors.New("the strategy's Watch returned early"))))
	})
	p.supervise(running)

	p.mu.Lock()
	p.stopped = true
	p.mu.Unlock()
	p.tasks.Wait()
	if ctx.Err() != nil {
		return nil
	}
	return context.Cause(running)
}

// plugin is the state of one Run.
type plugin struct {
	Config
	strategy  Strategy
	folder    *folder
	fail      context.CancelCauseFunc
	tasks     sync.WaitGroup
	published signal

	mu        sync.Mutex
	resources map[ResourceName]*resource // includes withdrawn ones until they have closed
	refused   error                      // what was wrong with the latest publish
	started   bool
	stopped   bool
}

// publish hands new lists straight to the streams. It does no I/O, not even
// logging, which it leaves to supervise.
func (p *plugin) publish(ctx context.Context, all []Resource) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.stopped || ctx.Err() != nil {
		return
	}
	lists, err := newLists(all)
	if err != nil && !p.started {
		p.fail(fmt.Errorf("publishing devices: %w", err))
		return
	}
	p.started, p.refused = true, err
	for name, r := range p.resources {
		if l, ok := lists[name]; !ok || l != nil && l.stem() != r.stem {
			r.withdraw()
		}
	}
	for name, l := range lists {
		switch r := p.resources[name]; {
		case l == nil: // Invalid, so the last good list stands.
		case r == nil || r.withdrawn:
			p.start(ctx, l, r)
		default:
			r.list.Store(l)
			r.changed.fire()
		}
	}
	p.published.fire()
}

// start serves a resource as soon as its predecessor, if any, has closed.
func (p *plugin) start(ctx context.Context, l *list, predecessor *resource) {
	ctx, cancel := context.WithCancel(ctx)
	r := newResource(p, l, cancel)
	p.resources[l.Name] = r
	p.tasks.Go(func() {
		defer close(r.closed)
		if predecessor != nil {
			<-predecessor.closed
			sleep(ctx, settle, nil)
		}
		if err := r.serve(ctx); err != nil {
			p.fail(fmt.Errorf("serving %s: %w", r.name, err))
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.resources[r.name] == r {
			delete(p.resources, r.name)
		}
	})
}

// supervise logs what is published and relays Reregister, until ctx ends.
func (p *plugin) supervise(ctx context.Context) {
	reregister := p.Reregister
	logged, loggedRefusal := map[ResourceName]*list{}, ""
	for {
		published := p.published.next()
		resources, refused := p.current()
		lists := make(map[ResourceName]*list, len(resources))
		for _, r := range resources {
			lists[r.name] = r.list.Load()
			logChanges(r.log, logged[r.name], lists[r.name])
		}
		refusal := fmt.Sprint(refused)
		if refused != nil && refusal != loggedRefusal {
			p.Log.WithError(refused).Error("Refused a device list; the last good one stands")
		}
		logged, loggedRefusal = lists, refusal

		select {
		case <-ctx.Done():
			return
		case <-published:
		case _, open := <-reregister:
			if !open {
				reregister = nil
				continue
			}
			resources, _ = p.current()
			for _, r := range resources {
				r.reregister.fire()
			}
		}
	}
}

func (p *plugin) current() (resources []*resource, refused error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, r := range p.resources {
		if !r.withdrawn {
			resources = append(resources, r)
		}
	}
	return resources, p.refused
}

// signal wakes any number of waiters without blocking. To miss nothing, call
// next before looking at the state that the signal is about.
type signal struct {
	mu sync.Mutex
	c  chan struct{}
}

// next returns a channel that the next fire closes.
func (s *signal) next() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.c == nil {
		s.c = make(chan struct{})
	}
	return s.c
}

func (s *signal) fire() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.c != nil {
		close(s.c)
		s.c = nil
	}
}

// sleep waits for d, and reports whether wake or the end of ctx cut it short.
func sleep(ctx context.Context, d time.Duration, wake <-chan struct{}) (early bool) {
	select {
	case <-time.After(d):
		return false
	case <-wake:
	case <-ctx.Done():
	}
	return true
}
