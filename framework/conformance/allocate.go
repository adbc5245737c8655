package conformance

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"tags.cncf.io/container-device-interface/pkg/parser"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
)

// runPod takes a pod through its life: admission, a restart of its last
// container, and removal. It reports false if the pod was vetoed.
func (s *suite) runPod(ctx context.Context, containers ...kubelettest.Container) (ran bool, err error) {
	s.pods++
	name := fmt.Sprintf("conformance-%d", s.pods)
	pod := kubelettest.Pod{Namespace: "default", Name: name, UID: fmt.Sprintf("00000000-0000-4000-8000-%012d", s.pods), Containers: containers}
	if s.BeforePod != nil {
		asked := describe(pod)
		switch err := s.bounded(ctx, func(ctx context.Context) error { return s.BeforePod(ctx, &pod) }); {
		case errors.Is(err, ErrSkip):
			s.note("left out %s: %v", asked, err)
			return false, nil
		case err != nil:
			return false, fmt.Errorf("preparing %s: %w", asked, err)
		}
	}
	err = s.bounded(ctx, func(ctx context.Context) error {
		grants, err := s.kubelet.Admit(ctx, pod)
		if err != nil {
			return err
		}
		if len(grants) == 0 {
			return errors.New("the pod asks for no device")
		}
		for _, g := range grants {
			if err := wellFormed(g.Allocation); err != nil {
				return err
			}
		}
		return s.kubelet.StartContainer(ctx, pod, grants[len(grants)-1].Container)
	})
	_ = s.kubelet.Remove(pod) // A pod that failed has left already.
	if s.AfterPod != nil {
		err = errors.Join(err, s.bounded(context.WithoutCancel(ctx), func(ctx context.Context) error { return s.AfterPod(ctx, pod) }))
	}
	if err != nil {
		return true, fmt.Errorf("%s: %w", describe(pod), err)
	}
	return true, nil
}

func describe(pod kubelettest.Pod) string {
	var requests []string
	for _, c := range pod.Containers {
		for _, r := range c.Requests {
			requests = append(requests, fmt.Sprintf("%d of %s", max(r.Count, len(r.IDs)), r.Resource))
		}
	}
	return "a pod that asks for " + strings.Join(requests, " and then ")
}

func container(kind kubelettest.Kind, resource framework.ResourceName, count int) kubelettest.Container {
	name := "main"
	if kind == kubelettest.Init {
		name = "init"
	}
	return kubelettest.Container{Name: name, Kind: kind, Requests: []kubelettest.Request{{Resource: resource, Count: count}}}
}

// wellFormed does not look for the files, which a simulated device lacks.
func wellFormed(a framework.Allocation) error {
	for name := range a.Env {
		if name == "" || strings.ContainsAny(name, "=\x00") {
			return fmt.Errorf("%.80q cannot be the name of an environment variable", name)
		}
	}
	for _, n := range a.DeviceNodes {
		if !path.IsAbs(n.HostPath) || !path.IsAbs(n.ContainerPath) {
			return fmt.Errorf("the device node %q at %q needs absolute paths", n.HostPath, n.ContainerPath)
		}
		if n.Permissions == "" || strings.Trim(n.Permissions, "rwm") != "" {
			return fmt.Errorf("the device node %q has the permissions %q, and needs some of r, w and m", n.HostPath, n.Permissions)
		}
	}
	for _, m := range a.Mounts {
		if !path.IsAbs(m.HostPath) || !path.IsAbs(m.ContainerPath) {
			return fmt.Errorf("the mount of %q at %q needs absolute paths", m.HostPath, m.ContainerPath)
		}
	}
	for _, name := range a.CDIDevices {
		if _, _, _, err := parser.ParseQualifiedName(string(name)); err != nil {
			return fmt.Errorf("a CDI name is malformed: %w", err)
		}
	}
	return nil
}

// runPods runs the pods that plan makes for each resource, one after another.
func (s *suite) runPods(ctx context.Context, plan func(name framework.ResourceName, healthy int) [][]kubelettest.Container) error {
	names, all, err := s.usable()
	if err != nil {
		return err
	}
	pods, slowest := 0, time.Duration(0)
	for _, name := range names {
		for _, containers := range plan(name, len(all[name].Healthy())) {
			began := time.Now()
			ran, err := s.runPod(ctx, containers...)
			if err != nil {
				return err
			}
			if ran {
				pods, slowest = pods+1, max(slowest, time.Since(began))
			}
		}
	}
	if pods == 0 {
		return skipped(strings.Join(s.notes, "; "))
	}
	s.note("pods: %d, the slowest in %s", pods, millis(slowest))
	return nil
}

// anyPod runs one small pod, if any is possible, for a check of something else.
func (s *suite) anyPod(ctx context.Context) error {
	all := s.kubelet.Lists()
	for _, name := range s.Resources {
		if len(all[name].Healthy()) > 0 {
			if ran, err := s.runPod(ctx, container(kubelettest.App, name, 1)); ran || err != nil {
				return err
			}
		}
	}
	s.note("no pod could be run")
	return nil
}

func (s *suite) allocate(ctx context.Context) error {
	return s.runPods(ctx, func(name framework.ResourceName, healthy int) [][]kubelettest.Container {
		return [][]kubelettest.Container{{container(kubelettest.App, name, 1)}, {container(kubelettest.App, name, min(2, healthy))}}
	})
}

func (s *suite) initContainer(ctx context.Context) error {
	return s.runPods(ctx, func(name framework.ResourceName, _ int) [][]kubelettest.Container {
		return [][]kubelettest.Container{{container(kubelettest.Init, name, 1), container(kubelettest.App, name, 1)}}
	})
}

func (s *suite) invalidAllocate(ctx context.Context) error {
	const unknown = "no-such-device"
	all, err := s.lists()
	if err != nil {
		return err
	}
	for _, name := range s.Resources {
		requests := [][]framework.DeviceID{{unknown}}
		if healthy := all[name].Healthy(); len(healthy) > 0 {
			requests = append(requests, []framework.DeviceID{healthy[0], unknown})
		}
		// No kubelet sends the empty request, so any answer to it will do.
		for _, ids := range append(requests, nil) {
			err := s.bounded(ctx, func(ctx context.Context) error {
				_, err := s.kubelet.Allocate(ctx, name, ids...)
				return err
			})
			switch {
			case err == nil && ids != nil:
				return fmt.Errorf("%s granted %s, although it lists no %q", name, some(ids), unknown)
			case errors.Is(err, errNoAnswer):
				return fmt.Errorf("allocating %s of %s: %w", some(ids), name, err)
			}
		}
	}
	if err := s.serving(ctx); err != nil {
		return fmt.Errorf("after invalid requests: %w", err)
	}
	return nil
}

// preferences returns requests such as a kubelet makes, if the resource takes them.
func (s *suite) preferences(ctx context.Context, name framework.ResourceName, healthy []framework.DeviceID) ([]framework.PreferenceRequest, error) {
	options, err := s.options(ctx, name)
	if err != nil || !options.GetPreferredAllocationAvailable {
		return nil, err
	}
	slices.Reverse(healthy) // The kubelet keeps no order.
	n := len(healthy)
	requests := []framework.PreferenceRequest{
		{Resource: name, Available: healthy, Size: 1},
		{Resource: name, Available: healthy, Size: n},
		{Resource: name, Available: healthy[n/2:][:1], Size: 1},
	}
	if n > 1 {
		for _, i := range []int{0, n / 2, n - 1} {
			requests = append(requests, framework.PreferenceRequest{Resource: name, Available: healthy, MustInclude: healthy[i:][:1], Size: 2})
		}
	}
	return requests, nil
}

// prefer accepts an empty answer, which leaves the choice to the kubelet.
func (s *suite) prefer(ctx context.Context, r framework.PreferenceRequest) (answered bool, err error) {
	var ids []framework.DeviceID
	err = s.bounded(ctx, func(ctx context.Context) (err error) {
		ids, err = s.kubelet.Prefer(ctx, r)
		return err
	})
	distinct := slices.Compact(slices.Sorted(slices.Values(ids)))
	switch {
	case err != nil || len(ids) == 0:
	case len(ids) != r.Size || len(distinct) != r.Size:
		err = fmt.Errorf("the answer %s is not that many distinct devices", some(ids))
	case len(missing(ids, r.Available)) > 0:
		err = fmt.Errorf("the answer has %s, which were not available", some(missing(ids, r.Available)))
	case len(missing(r.MustInclude, ids)) > 0:
		err = fmt.Errorf("the answer %s lacks %s, which it must include", some(ids), some(r.MustInclude))
	}
	if err != nil {
		return false, fmt.Errorf("asking for the best %d of %d devices of %s: %w", r.Size, len(r.Available), r.Resource, err)
	}
	return len(ids) > 0, nil
}

func (s *suite) preferredAllocation(ctx context.Context) error {
	names, all, err := s.usable()
	if err != nil {
		return err
	}
	asked, answers := 0, 0
	for _, name := range names {
		requests, err := s.preferences(ctx, name, all[name].Healthy())
		if err != nil {
			return err
		}
		if len(requests) == 0 {
			s.note("%s does not offer preferred allocation", name)
		}
		for _, r := range requests {
			answered, err := s.prefer(ctx, r)
			if err != nil {
				return err
			}
			if asked++; answered {
				answers++
			}
		}
	}
	if asked == 0 {
		return skipped(strings.Join(s.notes, "; "))
	}
	s.note("a preference for %d of %d requests", answers, asked)
	return nil
}

// concurrency admits pods, in turn as the kubelet does, amid the calls that
// change nothing.
func (s *suite) concurrency(ctx context.Context) error {
	const callers, pods = 4, 3
	names, all, err := s.usable()
	if err != nil {
		return err
	}
	var finished atomic.Bool
	var rounds atomic.Int64
	var group errgroup.Group
	for i := range max(callers, len(names)) {
		name := names[i%len(names)]
		group.Go(func() error {
			for round := i; ; round++ {
				requests, err := s.preferences(ctx, name, all[name].Healthy())
				if len(requests) > 0 {
					_, err = s.prefer(ctx, requests[round%len(requests)])
				}
				if rounds.Add(1); err != nil || finished.Load() {
					return err
				}
			}
		})
	}
	err = s.runPods(ctx, func(name framework.ResourceName, _ int) (plan [][]kubelettest.Container) {
		for range pods {
			plan = append(plan, []kubelettest.Container{container(kubelettest.App, name, 1)})
		}
		return plan
	})
	finished.Store(true)
	if err := group.Wait(); err != nil {
		return fmt.Errorf("while pods were admitted: %w", err)
	}
	s.note("at least %d other calls meanwhile", rounds.Load())
	return err
}
