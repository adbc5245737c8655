package reset

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/berth/berth/ascend"
)

// callLimit is long, because a reset sleeps inside the driver.
const callLimit = 2 * time.Minute

type resetError string

func (e resetError) Error() string { return string(e) }

const (
	// ErrBusy says that a process has a chip open, or may have.
	ErrBusy resetError = "not known to be free of processes"
	// ErrOutOfBand says that an A3 could be reset neither in band nor through
	// its management controller.
	ErrOutOfBand resetError = "the out-of-band reset failed too"
)

// Procedure makes the driver calls of a reset.
type Procedure struct {
	Owner *ascend.Owner
	// OutOfBand allows the way through the management controller, as on an A3.
	OutOfBand bool
	// Beat is the unit of all pauses. It is a second, except in tests.
	Beat time.Duration
}

// Unused returns nil if no process has a member open, and else [ErrBusy].
func (p Procedure) Unused(ctx context.Context, g Group) error {
	for _, chip := range g.Members {
		if chip.Unlisted {
			return fmt.Errorf("chip %d is %w: the driver does not list it", chip.Physical, ErrBusy)
		}
		processes, err := ascend.Call(ctx, p.Owner, "list processes", func(d ascend.Driver) ([]ascend.Process, error) { return d.Processes(chip.Address) })
		if err != nil {
			return fmt.Errorf("chip %d is %w: %w", chip.Physical, ErrBusy, err)
		}
		if len(processes) > 0 {
			return fmt.Errorf("chip %d is %w: process %d has it open", chip.Physical, ErrBusy, processes[0].PID)
		}
	}
	return nil
}

// Start takes the group down, in band with up to four tries and then out of band.
// It looks for processes before every call, and does not return while one is still
// in the driver, unless ctx ends. nil means that the chips may be booting.
func (p Procedure) Start(ctx context.Context, g Group) error {
	var err error
	for try := range 4 {
		if err := p.pause(ctx, 5*try); err != nil {
			return err
		}
		if err := p.Unused(ctx, g); err != nil {
			return err
		}
		err = p.call(ctx, "reset in band", func(d ascend.Driver) error { return d.Reset(g.Target.Address, ascend.InBand) })
		if err == nil {
			return nil
		}
	}
	if !p.OutOfBand {
		return err
	}
	if err := p.Unused(ctx, g); err != nil {
		return err
	}
	if second := p.outOfBand(ctx, g.Target); second != nil {
		return fmt.Errorf("%w; %w: %w", err, ErrOutOfBand, second)
	}
	return nil
}

func (p Procedure) outOfBand(ctx context.Context, chip ascend.Chip) error {
	err := p.call(ctx, "reset out of band", func(d ascend.Driver) error {
		if ready, err := d.OutOfBandReady(chip.Address); err != nil || !ready {
			return errors.Join(errors.New("the channel is not ready"), err)
		}
		if err := d.PreReset(chip.Address); err != nil {
			return err
		}
		return d.Reset(chip.Address, ascend.OutOfBand)
	})
	if err != nil {
		return err
	}
	if err := p.pause(ctx, 3); err != nil {
		return err
	}
	return p.Rescan(ctx, chip)
}

// Rescan has the host look for a chip that was reset from outside.
func (p Procedure) Rescan(ctx context.Context, chip ascend.Chip) error {
	return p.call(ctx, "rescan", func(d ascend.Driver) error { return d.Rescan(chip.Address) })
}

// AwaitBoot polls until every member has booted. A booting chip may answer with
// errors, so only the limit ends the wait.
func (p Procedure) AwaitBoot(ctx context.Context, g Group, limit time.Duration) error {
	beats := int(limit / time.Second)
	deadline := time.Now().Add(time.Duration(beats) * p.Beat)
	for waiting := g.Members; len(waiting) > 0; {
		if err := p.pause(ctx, 1); err != nil {
			return err
		}
		var err error
		for booted := true; booted && len(waiting) > 0; {
			addr := waiting[0].Address
			if booted, err = ascend.Call(ctx, p.Owner, "read the boot state", func(d ascend.Driver) (bool, error) { return d.Booted(addr) }); booted {
				waiting = waiting[1:]
			}
		}
		if len(waiting) > 0 && time.Now().After(deadline) {
			return errors.Join(fmt.Errorf("chip %d has not booted after %v", waiting[0].Physical, limit), err)
		}
	}
	return nil
}

// call waits out a call that overruns, and takes it to have worked: the chips
// must not be handed back while it may still take them down.
func (p Procedure) call(ctx context.Context, what string, f func(ascend.Driver) error) error {
	if err := p.Owner.DoWithin(ctx, callLimit, what, f); !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	for {
		if _, _, stuck := p.Owner.Stuck(); !stuck || p.pause(ctx, 1) != nil {
			return ctx.Err()
		}
	}
}

func (p Procedure) pause(ctx context.Context, beats int) error {
	select {
	case <-ctx.Done():
	case <-time.After(time.Duration(beats) * p.Beat):
	}
	return ctx.Err()
}
