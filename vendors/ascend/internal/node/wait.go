package node

import (
	"context"
	"time"
)

// signal wakes one goroutine. Raising it again before that wakes has no effect.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// wait blocks until s is raised or the time comes, and reports false if ctx ends
// first. Either may be zero, for never.
func wait(ctx context.Context, s signal, until time.Time) bool {
	var due <-chan time.Time
	if !until.IsZero() {
		due = time.After(time.Until(until))
	}
	select {
	case <-ctx.Done():
	case <-s:
	case <-due:
	}
	return ctx.Err() == nil
}

func pause(ctx context.Context, d time.Duration) bool { return wait(ctx, nil, time.Now().Add(d)) }

// turn is a mutex that can be waited for with a deadline. Its capacity is 1.
type turn chan struct{}

func (t turn) take(ctx context.Context) error {
	select {
	case t <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (t turn) release() { <-t }
