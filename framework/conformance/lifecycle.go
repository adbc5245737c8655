package conformance

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/internal/sock"
)

func (s *suite) registration(context.Context) error {
	for _, r := range s.kubelet.Registrations() {
		if r.Err != nil {
			return fmt.Errorf("the kubelet refused to register %q: %w", r.Resource, r.Err)
		}
	}
	s.note("%s registered %s after the start", s.Resources, millis(s.startup))
	return nil
}

func (s *suite) firstList(context.Context) error {
	all, err := s.lists()
	if err != nil {
		return err
	}
	healthy := 0
	for _, name := range s.Resources {
		l, seen := all[name], map[framework.DeviceID]bool{}
		for _, d := range l.Devices {
			switch {
			case d.ID == "":
				return fmt.Errorf("a device of %s has an empty ID", name)
			case seen[d.ID]:
				return fmt.Errorf("%s lists %.80q twice", name, d.ID)
			}
			seen[d.ID] = true
		}
		healthy += len(l.Healthy())
		s.note("%s has %d of %d devices healthy", name, len(l.Healthy()), len(l.Devices))
	}
	if healthy == 0 {
		return errors.New(`no device has the health "Healthy", so there is nothing to test`)
	}
	return nil
}

// restartKubelet returns the first lists that it sees from the new kubelet, and
// how long the last of them took.
func (s *suite) restartKubelet(ctx context.Context) (first lists, took time.Duration, err error) {
	if err := s.kubelet.Restart(); err != nil {
		return nil, 0, err
	}
	first = lists{}
	err = s.await(ctx, func() error {
		all, err := s.lists()
		for name, l := range all {
			if _, seen := first[name]; !seen {
				first[name], took = l, max(took, l.At.Sub(s.kubelet.AcceptingSince()))
			}
		}
		return err
	})
	if err != nil {
		return nil, 0, fmt.Errorf("the kubelet restarted: %w", err)
	}
	return first, took, nil
}

func (s *suite) kubeletRestart(ctx context.Context) error {
	before, err := s.lists()
	if err != nil {
		return err
	}
	var slowest time.Duration
	downtimes := []time.Duration{0, s.Quiet, 0}
	for _, down := range downtimes {
		s.kubelet.Stop()
		if err := pause(ctx, down); err != nil {
			return err
		}
		after, took, err := s.restartKubelet(ctx)
		if err != nil {
			return err
		}
		if err := asHealthy(before, after); err != nil {
			return fmt.Errorf("in the first list after a restart, %w", err)
		}
		slowest = max(slowest, took)
	}
	if s.RestartLimit > 0 && slowest > s.RestartLimit {
		return fmt.Errorf("the lists took %s to come back, and the limit is %v", millis(slowest), s.RestartLimit)
	}
	s.note("lists back within %s in %d restarts", millis(slowest), len(downtimes))
	if s.RestartLimit == 0 {
		s.note("no limit was set on that time")
	}
	return s.await(ctx, func() error { return s.serving(ctx) })
}

// deletedSocket accepts a plugin that carries on as well as one that starts over.
func (s *suite) deletedSocket(ctx context.Context) error {
	all, err := s.lists()
	if err != nil {
		return err
	}
	before := s.kubelet.Registrations()
	for _, l := range all {
		if err := os.Remove(before[l.Registration].Socket); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if err := s.hold(ctx, s.Quiet, func() error { return s.serving(ctx) }); err != nil {
		return fmt.Errorf("the socket was deleted: %w", err)
	}
	if len(s.kubelet.Registrations()) > len(before) {
		s.note("it registered again")
	} else {
		s.note("it kept its connection")
	}
	return nil
}

func (s *suite) closedStream(ctx context.Context) error {
	var slowest time.Duration
	for _, name := range s.Resources {
		began := time.Now()
		if err := s.kubelet.CloseStream(name); err != nil {
			return err
		}
		if err := s.await(ctx, func() error { return s.serving(ctx) }); err != nil {
			return fmt.Errorf("the stream of %s was closed: %w", name, err)
		}
		slowest = max(slowest, s.kubelet.Lists()[name].At.Sub(began))
	}
	s.note("list back within %s", millis(slowest))
	return nil
}

// replace waits until the kubelet has lost the stopped plugin, and starts another.
func (s *suite) replace(ctx context.Context) error {
	if err := s.gone(ctx); err != nil {
		return err
	}
	if err := s.start(ctx); err != nil {
		return err
	}
	return s.await(ctx, s.listed)
}

func (s *suite) stableIDs(ctx context.Context) error {
	before, err := s.lists()
	if err != nil {
		return err
	}
	_ = s.stop() // The shutdown check reports on this.
	if err := s.replace(ctx); err != nil {
		return fmt.Errorf("restarting the plugin: %w", err)
	}
	after, err := s.lists()
	if err != nil {
		return err
	}
	for _, name := range s.Resources {
		was, is := allIDs(before[name]), allIDs(after[name])
		if lost, gained := missing(was, is), missing(is, was); len(lost)+len(gained) > 0 {
			return fmt.Errorf("after a restart of the plugin, %s lost %s and gained %s", name, some(lost), some(gained))
		}
	}
	return nil
}

// secondInstance lets the newcomer wait, exit, or take over once the first has
// closed its streams. That the two never overlap is checked for every check.
func (s *suite) secondInstance(ctx context.Context) error {
	second := s.launch(ctx)
	err := s.hold(ctx, 2*(s.Quiet+s.startup), s.listed)
	if s.instance.exited() {
		err = nil // It has made way.
	}
	_ = s.stop() // The shutdown check reports on this.
	if s.instance = second; err != nil {
		return fmt.Errorf("beside a second instance: %w", err)
	}
	err = s.hold(ctx, s.Quiet, func() error { return s.serving(ctx) })
	if second.exited() {
		s.note("the second instance exited, and was started again as a container would be")
		_ = s.stop() // It was free to give any error.
		err = s.replace(ctx)
	}
	if err != nil {
		return fmt.Errorf("the first instance left: %w", err)
	}
	return nil
}

// leaks fails a count that grows in every round. Pools and caches level off.
func (s *suite) leaks(ctx context.Context) error {
	const rounds, restarts = 3, 5
	first, err := s.usage(ctx)
	if err != nil {
		return err
	}
	last, growing := first, slices.Sorted(maps.Keys(first))
	for round := 0; round < rounds && len(growing) > 0; round++ {
		for range restarts {
			if _, _, err := s.restartKubelet(ctx); err != nil {
				return err
			}
			if err := s.anyPod(ctx); err != nil {
				return err
			}
		}
		now, err := s.usage(ctx)
		if err != nil {
			return err
		}
		growing = slices.DeleteFunc(growing, func(kind string) bool { return now[kind]-last[kind] <= restarts/2 })
		last = now
	}
	if len(growing) > 0 {
		kind := growing[0]
		return fmt.Errorf("%s grew from %d to %d in %d kubelet restarts with a pod each", kind, first[kind], last[kind], rounds*restarts)
	}
	for _, kind := range slices.Sorted(maps.Keys(first)) {
		s.note("%s %d to %d", kind, first[kind], last[kind])
	}

	_ = s.stop() // The shutdown check reports on this.
	entries, err := os.ReadDir(s.Dirs.PluginDir)
	for _, e := range entries {
		if e.Type() == fs.ModeSocket && e.Name() != sock.Kubelet {
			return fmt.Errorf("the plugin stopped and left its socket %s behind", e.Name())
		}
	}
	return err
}

// usage returns the lowest of a few counts, to leave out what is just ending.
func (s *suite) usage(ctx context.Context) (map[string]int, error) {
	const samples = 3
	count := s.Usage
	if count == nil {
		count = s.instance.goroutines
	}
	lowest := map[string]int{}
	for range samples {
		if err := pause(ctx, s.Quiet/(2*samples)); err != nil {
			return nil, err
		}
		err := s.bounded(ctx, func(ctx context.Context) error {
			counts, err := count(ctx)
			for kind, n := range counts {
				if low, ok := lowest[kind]; !ok || n < low {
					lowest[kind] = n
				}
			}
			return err
		})
		if err != nil {
			return nil, fmt.Errorf("counting what the plugin holds: %w", err)
		}
	}
	return lowest, nil
}

func (s *suite) shutdown(ctx context.Context) error {
	began := time.Now()
	if err := s.stop(); err != nil {
		return err
	}
	s.note("stopped in %s", millis(time.Since(began)))
	return s.gone(ctx)
}
