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
	"sync"
	"time"

	"golang.org/x/time/rate"
)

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

type pacer struct {
	*rate.Limiter
	timeout time.Duration
}

func (p Pace) start() pacer {
	if p.Timeout <= 0 {
		p.Timeout = 10 * time.Second
	}
	return pacer{rate.NewLimiter(rate.Every(p.Interval), max(p.Burst, 1)), p.Timeout}
}
