package ascend

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"
)

// defaultCallLimit bounds a call of [Owner.Do].
const defaultCallLimit = 10 * time.Second

type ownerError string

func (e ownerError) Error() string { return string(e) }

const (
	// ErrStuck says that a driver call has outlived its deadline and is still
	// running. It tells nothing about the health of any chip.
	ErrStuck ownerError = "the driver is stuck"
	// ErrClosed says that the [Owner] was closed.
	ErrClosed ownerError = "the driver is closed"
)

// Owner makes all calls to a [Driver], one at a time and from one thread, and
// lets callers wait for them with a deadline. It is safe for concurrent use.
type Owner struct {
	calls   chan *call    // unbuffered, so a caller that leaves takes its call along
	closed  chan struct{} // closed by Close
	stopped chan struct{} // closed when serve has ended

	mu      sync.Mutex
	running *call
	jam     *jam // the present jam, or else the next
	observe func(what string, took time.Duration)
}

type call struct {
	ctx   context.Context
	what  string
	f     func(Driver) error
	since time.Time
	done  chan error
}

// jam is one spell of being stuck. err is set before begun is closed.
type jam struct {
	begun chan struct{}
	err   error
}

// NewOwner takes charge of the calls to driver. Close it when done.
func NewOwner(driver Driver) *Owner {
	o := &Owner{
		calls:   make(chan *call),
		closed:  make(chan struct{}),
		stopped: make(chan struct{}),
		jam:     &jam{begun: make(chan struct{})},
	}
	go o.serve(driver)
	return o
}

// Do runs f alone with the driver and returns its error, or its panic as an
// error, prefixed with what. f must not use the Owner.
//
// Do waits until ctx ends, and for 10 s at most. If f has not
// begun by then it never will. If it has, it runs on after Do has returned, so
// take results out with [Call], not through variables. From f's deadline until
// f returns, this and all other calls fail at once with [ErrStuck].
func (o *Owner) Do(ctx context.Context, what string, f func(Driver) error) error {
	return o.DoWithin(ctx, defaultCallLimit, what, f)
}

// DoWithin is [Owner.Do] with another limit than 10 s, for a call that is slow by nature.
func (o *Owner) DoWithin(ctx context.Context, limit time.Duration, what string, f func(Driver) error) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	if err := o.submit(&call{ctx: ctx, what: what, f: f, done: make(chan error, 1)}); err != nil {
		return fmt.Errorf("%s: %w", what, err)
	}
	return nil
}

// Call is [Owner.Do] for a function with a result. With an error the result is zero.
func Call[T any](ctx context.Context, o *Owner, what string, f func(Driver) (T, error)) (T, error) {
	var result, zero T
	err := o.Do(ctx, what, func(d Driver) (err error) {
		result, err = f(d)
		return err
	})
	if err != nil {
		return zero, err // f may still write to result
	}
	return result, nil
}

// Observe has f told of each call that returns from now on, with the time that it
// spent in the driver. f must neither block nor use the Owner.
func (o *Owner) Observe(f func(what string, took time.Duration)) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.observe = f
}

// Stuck tells which call has outlived its deadline and is still running, if any,
// and when it began.
func (o *Owner) Stuck() (what string, since time.Time, ok bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.overdue() {
		return "", time.Time{}, false
	}
	return o.running.what, o.running.since, true
}

// Close makes waiting and later calls fail with [ErrClosed]. It does not wait
// for a call that is running, and does not close the driver.
func (o *Owner) Close() {
	o.mu.Lock()
	if !o.isClosed() {
		close(o.closed)
	}
	idle := o.running == nil
	o.mu.Unlock()
	if idle {
		<-o.stopped
	}
}

func (o *Owner) submit(c *call) error {
	if o.isClosed() {
		return ErrClosed
	}
	o.mu.Lock()
	o.overdue()
	jam := o.jam
	o.mu.Unlock()

	select {
	case o.calls <- c:
	case <-jam.begun:
		return jam.err
	case <-o.closed:
		return ErrClosed
	case <-c.ctx.Done():
		return o.gaveUp(c)
	}
	select {
	case err := <-c.done:
		return err
	case <-o.closed:
		return ErrClosed
	case <-c.ctx.Done():
		return o.gaveUp(c)
	}
}

// gaveUp is the outcome of a call whose context has ended.
func (o *Owner) gaveUp(c *call) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	select {
	case err := <-c.done:
		return err
	default:
	}
	err := c.ctx.Err()
	if errors.Is(err, context.DeadlineExceeded) && o.overdue() {
		return fmt.Errorf("%w: %w", o.jam.err, err)
	}
	return err
}

// overdue reports whether the running call is past its deadline, and if so
// turns the waiting callers away. It needs o.mu.
func (o *Owner) overdue() bool {
	if o.running != nil && o.jam.err == nil && o.running.timeLeft() <= 0 {
		o.jam.err = fmt.Errorf("%w in %q", ErrStuck, o.running.what)
		close(o.jam.begun)
	}
	return o.jam.err != nil
}

func (o *Owner) isClosed() bool {
	select {
	case <-o.closed:
		return true
	default:
		return false
	}
}

func (o *Owner) serve(driver Driver) {
	defer close(o.stopped)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	// The caller cannot be the one to notice: it may have been cancelled early.
	watchdog := time.AfterFunc(defaultCallLimit, func() { o.Stuck() })
	watchdog.Stop()
	for {
		select {
		case <-o.closed:
			return
		case c := <-o.calls:
			if o.begin(c) {
				watchdog.Reset(c.timeLeft())
				err := c.run(driver)
				watchdog.Stop()
				o.end(c, err)
			}
		}
	}
}

// begin reports whether c is still wanted, and if so marks it as running.
func (o *Owner) begin(c *call) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.isClosed() || c.ctx.Err() != nil || c.timeLeft() <= 0 {
		return false
	}
	c.since, o.running = time.Now(), c
	return true
}

func (o *Owner) end(c *call, err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.running = nil
	if o.observe != nil {
		o.observe(c.what, time.Since(c.since))
	}
	if o.jam.err != nil {
		o.jam = &jam{begun: make(chan struct{})}
	}
	c.done <- err
}

func (c *call) timeLeft() time.Duration {
	deadline, _ := c.ctx.Deadline()
	return time.Until(deadline)
}

func (c *call) run(driver Driver) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("panic: %v", value)
		}
	}()
	return c.f(driver)
}
