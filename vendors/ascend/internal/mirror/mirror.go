// Package mirror copies the ConfigMaps reset-config-<job> and data-trace-<job>
// to folders of the host, which the job's pods mount.
//
// A pod keeps the folder that it mounted at its start. If that is removed, the
// pod never sees another update, so a folder goes only when its pods surely have.
package mirror

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/berth/berth/framework/podresources"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/node"
)

// grace is how long a thing has to be absent from a current view before it
// counts as gone. It covers the time until an edge proxy's outage is noticed, and
// the gap between a pod and its replacement.
const grace = time.Minute

// Run mirrors the ConfigMaps of n's jobs until ctx ends. It returns early on a
// node that has no API server, no writable folder for them or no training chips.
func Run(ctx context.Context, n *node.Node, hostRoot, podResourcesSocket string, log logrus.FieldLogger) {
	if n.Link() == nil {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	m := &mirror{link: n.Link(), kubelet: podresources.New(podResourcesSocket), log: log, grace: grace}
	defer m.close()
	opened := false
	n.Watch(ctx, func(s *node.State) {
		if !opened && (ctx.Err() != nil || !s.Inventory.Family.Traits().Is910 || !m.open(hostRoot)) {
			cancel()
			return
		}
		opened = true
		m.step(ctx, s.Pods, s.PodsCurrent)
	})
}

type mirror struct {
	link    *cluster.Link
	kubelet *podresources.Client
	log     logrus.FieldLogger
	grace   time.Duration

	shelves   []*shelf
	jobs      map[job]*tenant
	forbidden sync.Once
}

// tenant is a job that has folders on this node.
type tenant struct {
	// copies is nil for a leftover whose pods have not been seen.
	copies []*replica
	// stop ends the following of its ConfigMaps, and waits for that.
	stop func()
	// idle is since when current views have shown no pod of it, or zero.
	idle time.Time
	// running are the pods that were last seen with no sign of ending.
	running map[cluster.PodUID]bool
}

// open reports whether there is anywhere to write.
func (m *mirror) open(hostRoot string) bool {
	m.jobs = map[job]*tenant{}
	for _, k := range kinds() {
		s, err := openShelf(hostRoot, k)
		if err != nil {
			m.log.Infof("The ConfigMaps %s* are not copied to the host: %v", k.prefix, err)
			continue
		}
		m.shelves = append(m.shelves, s)
		leftovers, err := s.jobs()
		if err != nil {
			m.log.WithError(err).Warnf("Folders of ended jobs may stay in %s", k.dir)
		}
		for _, j := range leftovers {
			m.jobs[j] = &tenant{stop: func() {}}
		}
	}
	return len(m.shelves) > 0
}

func (m *mirror) close() {
	for _, t := range m.jobs {
		t.stop()
	}
	for _, s := range m.shelves {
		_ = s.root.Close() // Nothing was written through this descriptor.
	}
	m.kubelet.Close()
}

func jobOf(pod cluster.Pod) job {
	return job{pod.Namespace, cmp.Or(pod.Labels["volcano.sh/job-name"], pod.Labels["training.kubeflow.org/job-name"])}
}

// step takes in a view of the node's pods. It also retries what has failed.
func (m *mirror) step(ctx context.Context, pods []cluster.Pod, current bool) {
	now, used := time.Now(), map[job]bool{}
	for _, pod := range pods {
		j := jobOf(pod)
		t := m.jobs[j]
		if !pod.Terminal() {
			if t == nil || t.copies == nil {
				if !j.valid() {
					continue
				}
				t = m.follow(ctx, j)
				m.jobs[j] = t
			}
			used[j], t.running[pod.UID] = true, true
		}
		if t != nil && (pod.Terminal() || pod.Deleting) {
			delete(t.running, pod.UID)
		}
	}
	var idle []job
	for j, t := range m.jobs {
		for _, r := range t.copies {
			r.review(now, current, m.grace)
		}
		switch {
		case used[j] || !current:
			t.idle = time.Time{}
		case t.idle.IsZero():
			t.idle = now
		case now.Sub(t.idle) > m.grace:
			idle = append(idle, j)
		}
	}
	if len(idle) > 0 {
		m.sweep(ctx, idle, pods)
	}
}

func (m *mirror) follow(ctx context.Context, j job) *tenant {
	ctx, cancel := context.WithCancel(ctx)
	var followers sync.WaitGroup
	t := &tenant{running: map[cluster.PodUID]bool{}, stop: func() { cancel(); followers.Wait() }}
	for _, s := range m.shelves {
		r := &replica{shelf: s, job: j, log: m.log, due: true}
		t.copies = append(t.copies, r)
		followers.Go(func() { m.link.FollowJobConfig(ctx, j.namespace, s.prefix+j.name, r.see, m.refused) })
	}
	return t
}

func (m *mirror) refused(err error) {
	m.forbidden.Do(func() {
		m.log.WithError(err).Warn("Jobs' ConfigMaps are not copied to the host while the role may not list and watch them")
	})
}

// sweep removes the folders of those idle jobs that no pod can have mounted. The
// API server's view may be partial, so the kubelet has to bear it out.
func (m *mirror) sweep(ctx context.Context, idle []job, pods []cluster.Pod) {
	listing, err := m.kubelet.List(ctx)
	// A kubelet that has just started lists nothing, not even this plugin.
	complete := len(listing.Pods) > 0 && !slices.ContainsFunc(listing.Pods, func(listed podresources.Pod) bool {
		return !slices.ContainsFunc(pods, func(pod cluster.Pod) bool { return pod.Namespace == listed.Namespace && pod.Name == listed.Name })
	})
	for _, j := range idle {
		t := m.jobs[j]
		t.idle = time.Now() // Whatever stands in the way is not asked about again at once.
		seenToEnd := t.copies != nil && len(t.running) == 0
		if gone := complete || errors.Is(err, fs.ErrNotExist) && seenToEnd; !gone {
			continue
		}
		t.stop()
		delete(m.jobs, j)
		for _, s := range m.shelves {
			if err := s.root.RemoveAll(s.folder(j)); err != nil {
				m.log.WithError(err).Warnf("The folder of an ended job stays in %s", s.dir)
			}
		}
	}
}

// replica keeps one folder in line with one ConfigMap.
type replica struct {
	shelf *shelf
	job   job
	log   logrus.FieldLogger

	mu sync.Mutex
	// data is to be written, unless gone says that the files are to be removed.
	data map[string]string
	gone bool
	// due says that this has not succeeded yet, and failing that the log knows.
	due, failing bool
	// unlisted is since when the ConfigMap has seemed absent, or zero.
	unlisted time.Time
}

func (r *replica) see(config cluster.JobConfig) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if config.Unlisted {
		r.unlisted = time.Now()
		return
	}
	r.data, r.gone = config.Data, config.Deleted || config.Labels["reset"] != "true"
	r.due, r.unlisted = true, time.Time{}
	r.write()
}

func (r *replica) review(now time.Time, current bool, grace time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.unlisted.IsZero():
	case !current:
		r.unlisted = now
	case now.Sub(r.unlisted) > grace:
		r.gone, r.due, r.unlisted = true, true, time.Time{}
	}
	if r.due {
		r.write()
	}
}

func (r *replica) write() {
	var err error
	if r.gone {
		err = r.shelf.empty(r.job)
	} else {
		err = r.shelf.fill(r.job, r.data)
	}
	if err != nil && !r.failing {
		r.log.WithError(err).Warnf("Cannot update %s/%s; this is tried again", r.shelf.dir, r.shelf.folder(r.job))
	}
	if r.due, r.failing = err != nil, err != nil; !r.due {
		r.data = nil
	}
}
