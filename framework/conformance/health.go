package conformance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
)

// fault is a fault of one device, which a check switches on and off.
type fault struct {
	*suite
	resource framework.ResourceName
	id       framework.DeviceID
	before   lists
	raised   bool
}

// withFault runs a check, and leaves the hardware mended whatever happens.
func (s *suite) withFault(ctx context.Context, check func(*fault) error) error {
	if s.RaiseFault == nil {
		return skipped("there are no hooks to raise and clear a fault")
	}
	names, all, err := s.usable()
	if err != nil {
		return err
	}
	f := &fault{suite: s, resource: names[0], id: all[names[0]].Healthy()[0], before: all}
	err = check(f)
	if f.raised {
		err = errors.Join(err, f.set(context.WithoutCancel(ctx), false))
	}
	if err == nil && s.await(ctx, f.over) != nil {
		_ = s.stop() // The health check reports on this; the next check needs its devices.
	}
	return err
}

func (f *fault) set(ctx context.Context, raised bool) error {
	hook, doing := f.ClearFault, "clearing"
	if f.raised = raised; raised {
		hook, doing = f.RaiseFault, "raising"
	}
	if err := f.bounded(ctx, func(ctx context.Context) error { return hook(ctx, f.resource, f.id) }); err != nil {
		return fmt.Errorf("%s a fault on %.80q: %w", doing, f.id, err)
	}
	return nil
}

// hit returns the devices that are no longer offered. The whole resource may be gone.
func (f *fault) hit() []framework.DeviceID {
	return missing(f.before[f.resource].Healthy(), f.kubelet.Lists()[f.resource].Healthy())
}

// shows is met when the kubelet knows of the fault, and over when it is past.
func (f *fault) shows() error {
	if len(f.hit()) == 0 {
		return fmt.Errorf("a fault on %.80q has made no device of %s unhealthy", f.id, f.resource)
	}
	return nil
}

func (f *fault) over() error {
	if err := asHealthy(f.before, f.kubelet.Lists()); err != nil {
		return fmt.Errorf("with the fault cleared, %w", err)
	}
	return nil
}

// asHealthy is met if every device that was healthy before still is.
func asHealthy(before, after lists) error {
	for _, name := range slices.Sorted(maps.Keys(before)) {
		if lost := missing(before[name].Healthy(), after[name].Healthy()); len(lost) > 0 {
			return fmt.Errorf("%s of %s are unhealthy or missing", some(lost), name)
		}
	}
	return nil
}

// turn switches the fault, waits until the kubelet knows, and returns how long
// that took from the call of the hook.
func (f *fault) turn(ctx context.Context, raised bool) (time.Duration, error) {
	began, unmet := time.Now(), f.over
	if raised {
		unmet = f.shows
	}
	if err := f.set(ctx, raised); err != nil {
		return 0, err
	}
	if err := f.await(ctx, unmet); err != nil {
		return 0, err
	}
	took := cmp.Or(f.kubelet.Lists()[f.resource].At, time.Now()).Sub(began)
	return took, f.hold(ctx, f.Quiet, unmet)
}

func (s *suite) health(ctx context.Context) error {
	return s.withFault(ctx, func(f *fault) error {
		took, err := f.turn(ctx, true)
		if err != nil {
			return err
		}
		s.note("%s out after %s", some(f.hit()), millis(took))
		took, err = f.turn(ctx, false)
		s.note("back after %s", millis(took))
		return err
	})
}

func (s *suite) standingFault(ctx context.Context) error {
	return s.withFault(ctx, func(f *fault) error {
		if _, err := f.turn(ctx, true); err != nil {
			return err
		}
		if s.listed() != nil {
			return skipped("the fault withdraws a whole resource, so there is no list to look at")
		}
		first, _, err := s.restartKubelet(ctx)
		if err == nil && len(missing(f.before[f.resource].Healthy(), first[f.resource].Healthy())) == 0 {
			return fmt.Errorf("the restarted kubelet was told that all is well, in spite of the fault on %.80q", f.id)
		}
		return err
	})
}

// slowReader ends on a raised fault, so that a plugin which sends nothing fails.
func (s *suite) slowReader(ctx context.Context) error {
	return s.withFault(ctx, func(f *fault) error {
		if err := s.kubelet.SetFaults(kubelettest.Faults{PauseReads: true}); err != nil {
			return err
		}
		if err := errors.Join(f.whileUnread(ctx), s.kubelet.SetFaults(kubelettest.Faults{})); err != nil {
			return fmt.Errorf("while the kubelet read no lists: %w", err)
		}
		if err := s.hold(ctx, s.Quiet, f.shows); err != nil {
			return fmt.Errorf("the kubelet caught up: %w", err)
		}
		return nil
	})
}

func (f *fault) whileUnread(ctx context.Context) error {
	for _, raised := range []bool{true, false, true} {
		if err := f.set(ctx, raised); err != nil {
			return err
		}
		// Nothing shows when the plugin has noticed.
		if err := f.hold(ctx, f.Quiet, func() error { return nil }); err != nil {
			return err
		}
	}
	// The kubelet may pick the broken device, so a refusal is as good as a grant.
	if err := f.anyPod(ctx); errors.Is(err, errNoAnswer) {
		return err
	}
	return nil
}
