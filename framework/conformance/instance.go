package conformance

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/berth/berth/framework"
)

// instance is one call of Plugin.Start.
type instance struct {
	label  string // on all its goroutines, for the profiler
	cancel context.CancelFunc
	done   chan struct{}
	err    error // set before done is closed
}

// launch starts an instance that outlives the check which needed it.
func (s *suite) launch(ctx context.Context) *instance {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	i := &instance{label: rand.Text(), cancel: cancel, done: make(chan struct{})}
	start, dirs := s.Start, s.Dirs
	go pprof.Do(ctx, pprof.Labels("conformance", i.label), func(ctx context.Context) {
		defer close(i.done)
		i.err = start(ctx, dirs)
	})
	return i
}

func (i *instance) exited() bool {
	select {
	case <-i.done:
		return true
	default:
		return false
	}
}

func (i *instance) stop(limit time.Duration) error {
	i.cancel()
	select {
	case <-i.done:
	case <-time.After(limit):
		select { // If Start now kills a process, let that finish before the next one starts.
		case <-i.done:
		case <-time.After(limit):
		}
		return fmt.Errorf("the plugin was still running %v after it was told to stop", limit)
	}
	if i.err != nil && !errors.Is(i.err, context.Canceled) {
		return fmt.Errorf("the plugin stopped with an error: %w", i.err)
	}
	return nil
}

// goroutines is the default Plugin.Usage. A goroutine inherits its parent's
// labels, and the profile has a paragraph for each stack and set of labels.
func (i *instance) goroutines(context.Context) (map[string]int, error) {
	var profile strings.Builder
	if err := pprof.Lookup("goroutine").WriteTo(&profile, 1); err != nil {
		return nil, err
	}
	_, body, _ := strings.Cut(profile.String(), "\n")
	total := 0
	for paragraph := range strings.SplitSeq(body, "\n\n") {
		if strings.Contains(paragraph, i.label) {
			count, _, _ := strings.Cut(paragraph, " @")
			n, err := strconv.Atoi(count)
			if err != nil {
				return nil, fmt.Errorf("reading the goroutine profile: %w", err)
			}
			total += n
		}
	}
	return map[string]int{"goroutines": total}, nil
}

// start runs the plugin until it has registered its resources. The first time,
// it may have to find out which those are.
func (s *suite) start(ctx context.Context) error {
	earlier, began := len(s.kubelet.Registrations()), time.Now()
	s.instance = s.launch(ctx)
	var period time.Duration
	if len(s.Resources) == 0 {
		period = s.Quiet
	}
	var names []framework.ResourceName
	var refusal error
	err := s.hold(ctx, period, func() error {
		for _, r := range s.kubelet.Registrations()[earlier:] {
			if r.Err != nil {
				refusal = fmt.Errorf("the kubelet refused to register %q: %w", r.Resource, r.Err)
			} else if !slices.Contains(names, r.Resource) {
				names, s.startup = append(names, r.Resource), r.At.Sub(began)
			}
		}
		if len(names) == 0 {
			return fmt.Errorf("nothing has registered in %s", s.Dirs.PluginDir)
		}
		for _, name := range s.Resources {
			if !slices.Contains(names, name) {
				return fmt.Errorf("%s has not registered, but only %s", name, names)
			}
		}
		return nil
	})
	if err != nil && refusal != nil {
		return refusal
	}
	if len(s.Resources) == 0 {
		s.Resources = slices.Sorted(slices.Values(names))
	}
	return err
}

// stop ends the plugin, if it runs.
func (s *suite) stop() error {
	i := s.instance
	if s.instance = nil; i == nil {
		return nil
	}
	return i.stop(s.Timeout)
}

// gone waits until the kubelet has seen all streams end.
func (s *suite) gone(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	for _, name := range s.Resources {
		if s.kubelet.AwaitGone(ctx, name) != nil {
			return fmt.Errorf("the stream of %s was still open %v after the plugin had stopped", name, s.Timeout)
		}
	}
	return nil
}
