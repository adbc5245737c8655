package outbox

import (
	"context"
	"sync/atomic"
)

// Unacked is a destination that tries each message once, in order.
type Unacked[V any] struct {
	queue   chan V
	dropped atomic.Uint64
}

// NewUnacked adds a destination at which up to capacity messages can wait. Calls
// of send do not overlap, and must return when their context ends.
func NewUnacked[V any](d *Dispatcher, capacity int, pace Pace, send func(context.Context, V) error) *Unacked[V] {
	u := &Unacked[V]{queue: make(chan V, capacity)}
	pacer := pace.start()
	d.destinations = append(d.destinations, func(ctx context.Context) {
		for {
			select {
			case <-ctx.Done():
				return
			case message := <-u.queue:
				if pacer.wait(ctx) != nil || pacer.do(ctx, func(ctx context.Context) error { return send(ctx, message) }) != nil {
					u.dropped.Add(1)
				}
			}
		}
	})
	return u
}

// Put queues a message. If the queue is full, it drops it and reports false.
func (u *Unacked[V]) Put(message V) bool {
	select {
	case u.queue <- message:
		return true
	default:
		u.dropped.Add(1)
		return false
	}
}

// Dropped counts the messages that found the queue full or whose send failed.
func (u *Unacked[V]) Dropped() uint64 { return u.dropped.Load() }
