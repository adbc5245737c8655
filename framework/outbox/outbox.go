// Package outbox delivers messages to remotes that may be slow or away, without
// ever making the producer wait.
//
// A [Dispatcher] has any number of destinations, each with its own queue and its
// own goroutine, so that one that is stuck delays no other. An [Acked]
// destination carries state: the newest value of each key arrives at least once.
// An [Unacked] destination carries notices: each arrives at most once.
//
// Nothing is kept across restarts. A producer puts its whole state again.
package outbox

import (
	"context"
	"errors"
	"sync"
	"time"
)

// ErrSkipped is what a send returns if there was nothing to do, as when the remote
// has the value already. It counts as success, and takes nothing from the [Pace].
var ErrSkipped = errors.New("outbox: nothing to send")

// Dispatcher runs destinations. Its zero value is ready for use.
type Dispatcher struct {
	destinations []func(context.Context)
}

// Run delivers until ctx ends, and returns when no send is in flight. Call it
// once, after all destinations have been made. Messages may be put before it.
func (d *Dispatcher) Run(ctx context.Context) {
	var running sync.WaitGroup
	for _, run := range d.destinations {
		running.Go(func() { run(ctx) })
	}
	running.Wait()
}

// Pace limits the sends to a destination. Its zero value sets no rate.
type Pace struct {
	// Interval is the time from the start of one send to that of the next.
	Interval time.Duration
	// Burst is how many sends may go at once after a quiet time. The default is 1.
	Burst int
	// Timeout is the deadline of each send. The default is 10 s.
	Timeout time.Duration
}

// pacer belongs to its destination's goroutine.
type pacer struct {
	Pace
	next time.Time
}

func (p Pace) start() *pacer {
	if p.Timeout <= 0 {
		p.Timeout = 10 * time.Second
	}
	return &pacer{Pace: p}
}

// wait returns when a send may start, or ctx has ended.
func (p *pacer) wait(ctx context.Context) error {
	if delay := time.Until(p.next); delay > 0 {
		select {
		case <-time.After(delay):
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// do calls send with a deadline, and counts it against the pace.
func (p *pacer) do(ctx context.Context, send func(context.Context) error) error {
	began := time.Now()
	ctx, cancel := context.WithTimeout(ctx, p.Timeout)
	defer cancel()
	err := send(ctx)
	if errors.Is(err, ErrSkipped) {
		return nil
	}
	if earliest := began.Add(-time.Duration(max(p.Burst-1, 0)) * p.Interval); p.next.Before(earliest) {
		p.next = earliest
	}
	p.next = p.next.Add(p.Interval)
	return err
}
