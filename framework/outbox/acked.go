package outbox

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"k8s.io/client-go/util/workqueue"
)

// Version orders the values of one key. The first is 1 or more.
type Version uint64

// Errors of [Acked.Wait].
var (
	ErrUnknownKey = errors.New("outbox: the key is unknown or was forgotten")
	ErrStopped    = errors.New("outbox: delivery has stopped")
)

// Permanent marks the error of a send as a refusal that trying again soon would
// not change.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return permanent{err}
}

type permanent struct{ error }

func (p permanent) Unwrap() error { return p.error }

// Retry says when a failed send is repeated. Each wait is shortened at random by
// up to half, so that many senders do not return together.
type Retry struct {
	// First is the first wait, which doubles up to Max. Max thus bounds how late
	// a value arrives after an outage. The defaults are 100 ms and 5 s.
	First, Max time.Duration
	// Refused is the wait after a [Permanent] error. If it is zero, the key rests
	// until it gets a newer value or is resent.
	Refused time.Duration
}

// Acked is a destination that keeps the newest value of each key and sends it
// until it is acknowledged. Values that are overtaken while they wait are never
// sent, and no value is sent after a newer one of its key.
type Acked[K comparable, V any] struct {
	send  func(context.Context, K, V) error
	pacer *pacer
	retry Retry
	queue *workqueue.Typed[K]

	mu      sync.Mutex
	store   map[K]*entry[V]
	stopped bool
	// progress is closed and replaced whenever a waiter may have its answer.
	progress chan struct{}
}

type entry[V any] struct {
	value          V
	version, acked Version
	// due is set while the value has yet to be taken for a send.
	due bool
	// unsettled is set until a send has succeeded and no other is due.
	unsettled bool
	refusal   error
	backoff   time.Duration
	timer     *time.Timer
}

// NewAcked adds a destination. A nil error from send is the acknowledgement.
// Calls of send do not overlap, and must return when their context ends. A value
// can be sent more than once, so send should compare it with what the remote has.
// If a send that timed out can still take effect later, send must guard against
// that itself, as with a precondition.
func NewAcked[K comparable, V any](d *Dispatcher, pace Pace, retry Retry, send func(context.Context, K, V) error) *Acked[K, V] {
	retry.First, retry.Max = cmp.Or(retry.First, 100*time.Millisecond), cmp.Or(retry.Max, 5*time.Second)
	a := &Acked[K, V]{
		send: send, pacer: pace.start(), retry: retry,
		queue: workqueue.NewTyped[K](), store: map[K]*entry[V]{}, progress: make(chan struct{}),
	}
	d.destinations = append(d.destinations, a.run)
	return a
}

// Put makes value the newest of its key, and has it sent without waiting out a
// backoff. It reports false, and does nothing, unless version is greater than any
// that the key has had. The value must not be modified afterwards.
func (a *Acked[K, V]) Put(key K, version Version, value V) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	e := cmp.Or(a.store[key], &entry[V]{})
	if version <= e.version {
		return false
	}
	e.value, e.version = value, version
	a.store[key] = e
	a.enqueue(key, e)
	return true
}

// Resend has a key's newest value sent again, as when the remote has lost it.
func (a *Acked[K, V]) Resend(key K) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if e := a.store[key]; e != nil {
		a.enqueue(key, e)
	}
}

// Resync resends every key. Call it after a reconnect.
func (a *Acked[K, V]) Resync() {
	a.mu.Lock()
	defer a.mu.Unlock()
	for key, e := range a.store {
		a.enqueue(key, e)
	}
}

// Forget drops a key with its value and version. Keys are kept until then. A
// send in flight is not interrupted.
func (a *Acked[K, V]) Forget(key K) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if e := a.store[key]; e != nil {
		e.stopTimer()
		delete(a.store, key)
		a.announce()
	}
}

// Pending counts the keys whose newest value awaits an acknowledgement.
func (a *Acked[K, V]) Pending() (count int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, e := range a.store {
		if e.unsettled {
			count++
		}
	}
	return count
}

// Wait returns nil once version, or a newer one, of key has been acknowledged.
// It fails if the key's newest value is refused with a [Permanent] error, and
// with [ErrUnknownKey], [ErrStopped] or the error of ctx.
func (a *Acked[K, V]) Wait(ctx context.Context, key K, version Version) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	for {
		switch e := a.store[key]; {
		case e == nil:
			return ErrUnknownKey
		case e.acked >= version:
			return nil
		case e.refusal != nil && e.version >= version:
			return e.refusal
		case a.stopped:
			return ErrStopped
		case ctx.Err() != nil:
			return ctx.Err()
		}
		progress := a.progress
		a.mu.Unlock()
		select {
		case <-progress:
		case <-ctx.Done():
		}
		a.mu.Lock()
	}
}

func (a *Acked[K, V]) enqueue(key K, e *entry[V]) {
	e.stopTimer()
	e.due, e.unsettled, e.refusal = true, true, nil
	a.queue.Add(key)
}

func (e *entry[V]) stopTimer() {
	if e.timer != nil {
		e.timer.Stop()
		e.timer = nil
	}
}

func (a *Acked[K, V]) announce() {
	close(a.progress)
	a.progress = make(chan struct{})
}

func (a *Acked[K, V]) run(ctx context.Context) {
	defer a.stop()
	defer context.AfterFunc(ctx, a.queue.ShutDown)()
	for ctx.Err() == nil {
		key, shutDown := a.queue.Get()
		if shutDown {
			return
		}
		a.deliver(ctx, key)
		a.queue.Done(key)
	}
}

func (a *Acked[K, V]) stop() {
	a.queue.ShutDown()
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, e := range a.store {
		e.stopTimer()
	}
	a.stopped = true
	a.announce()
}

func (a *Acked[K, V]) deliver(ctx context.Context, key K) {
	a.mu.Lock()
	e := a.store[key]
	due := e != nil && e.due
	a.mu.Unlock()
	if !due || a.pacer.wait(ctx) != nil {
		return
	}

	// The value is taken only now, so that all that came during the wait collapse.
	a.mu.Lock()
	value, version, forgotten := e.value, e.version, a.store[key] != e
	e.due = false
	a.mu.Unlock()
	if forgotten {
		return
	}
	a.settle(key, e, version, a.pacer.do(ctx, func(ctx context.Context) error { return a.send(ctx, key, value) }))
}

func (a *Acked[K, V]) settle(key K, e *entry[V], version Version, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	defer a.announce()
	var wait time.Duration
	switch {
	case err == nil:
		e.acked, e.backoff, e.unsettled = version, 0, e.due
	case e.due || a.store[key] != e:
	case errors.As(err, new(permanent)):
		e.refusal, wait = err, a.retry.Refused
	default:
		e.backoff = min(max(2*e.backoff, a.retry.First), a.retry.Max)
		wait = e.backoff
	}
	if wait > 0 {
		e.timer = time.AfterFunc(wait-rand.N(wait/2+1), func() { a.Resend(key) })
	}
}
