package outbox_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/berth/berth/framework/outbox"
)

var errAway = errors.New("away")

// pass lets fake time go by, and everything that is due happen.
func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func run(t *testing.T, d *outbox.Dispatcher) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { d.Run(ctx) })
	t.Cleanup(running.Wait)
	return cancel
}

// remote records what is sent to it, and answers with err after delay.
type remote struct {
	mu    sync.Mutex
	err   error
	delay time.Duration
	tried []int
	times []time.Time
	has   map[string]int
}

func (r *remote) set(err error, delay time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.err, r.delay = err, delay
}

func (r *remote) send(ctx context.Context, key string, value int) error {
	r.mu.Lock()
	r.tried, r.times = append(r.tried, value), append(r.times, time.Now())
	err, delay := r.err, r.delay
	r.mu.Unlock()
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(delay):
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if err == nil {
		r.has[key] = value
	}
	return err
}

func (r *remote) expect(t *testing.T, want ...int) {
	t.Helper()
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.Equal(r.tried, want) {
		t.Fatalf("sent %v, want %v", r.tried, want)
	}
}

func start(t *testing.T, pace outbox.Pace, retry outbox.Retry) (*remote, *outbox.Acked[string, int]) {
	var d outbox.Dispatcher
	r := &remote{has: map[string]int{}}
	a := outbox.NewAcked(&d, pace, retry, r.send)
	run(t, &d)
	return r, a
}

func TestFirstValueGoesAtOnceAndAStormCollapses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, a := start(t, outbox.Pace{Interval: time.Second}, outbox.Retry{})
		for i := 1; i <= 9; i++ {
			a.Put("k", outbox.Version(i), i)
			pass(100 * time.Millisecond)
		}
		r.expect(t, 1)
		pass(2 * time.Second)
		if a.Put("k", 9, 99) || a.Put("k", 3, 33) || !a.Put("k", 10, 10) {
			t.Error("Put must take exactly the newer versions")
		}
		r.expect(t, 1, 9, 10)
	})
}

func TestSkippedSendIsAcknowledgedAndDelaysNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, a := start(t, outbox.Pace{Interval: time.Hour}, outbox.Retry{})
		r.set(outbox.ErrSkipped, 0)
		a.Put("k", 1, 1)
		if err := a.Wait(t.Context(), "k", 1); err != nil {
			t.Errorf("Wait: %v", err)
		}
		a.Put("k", 2, 2)
		r.expect(t, 1, 2)
	})
}

func TestBackoffGrowsToItsCapWithJitter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, a := start(t, outbox.Pace{}, outbox.Retry{First: time.Second, Max: 8 * time.Second})
		r.set(errAway, 0)
		a.Put("k", 1, 1)
		pass(10 * time.Minute)
		r.set(nil, 0)
		pass(8 * time.Second)
		if a.Pending() != 0 {
			t.Fatal("the value did not arrive within the cap")
		}
		distinct := map[time.Duration]bool{}
		for i, limit := 1, time.Second; i < len(r.times); i, limit = i+1, min(2*limit, 8*time.Second) {
			wait := r.times[i].Sub(r.times[i-1])
			if distinct[wait] = true; wait < limit/2 || wait > limit {
				t.Errorf("wait %d is %s, with a limit of %s", i, wait, limit)
			}
		}
		if len(distinct) < 10 {
			t.Errorf("only %d different waits", len(distinct))
		}
	})
}

func TestRefusedValueRestsUntilThereIsAReason(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, a := start(t, outbox.Pace{}, outbox.Retry{})
		r.set(fmt.Errorf("wrapped: %w", outbox.Permanent(errAway)), 0)
		a.Put("k", 1, 1)
		if err := a.Wait(t.Context(), "k", 1); !errors.Is(err, errAway) {
			t.Errorf("Wait: %v", err)
		}
		pass(time.Hour)
		r.expect(t, 1)
		a.Resync()
		r.expect(t, 1, 1)
		a.Put("k", 2, 2)
		r.expect(t, 1, 1, 2)

		r, a = start(t, outbox.Pace{}, outbox.Retry{Refused: time.Minute})
		r.set(outbox.Permanent(errAway), 0)
		a.Put("k", 1, 1)
		pass(29 * time.Second)
		r.expect(t, 1)
		r.set(nil, 0)
		pass(time.Hour)
		r.expect(t, 1, 1)
	})
}

func TestForgetAndStopEndRetriesAndWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var d outbox.Dispatcher
		r := &remote{err: errAway}
		a := outbox.NewAcked(&d, outbox.Pace{}, outbox.Retry{}, r.send)
		stop := run(t, &d)
		for i, c := range []struct {
			end  func()
			want error
		}{{func() { a.Forget("k") }, outbox.ErrUnknownKey}, {stop, outbox.ErrStopped}} {
			a.Put("k", 1, 1)
			time.AfterFunc(time.Millisecond, c.end)
			if err := a.Wait(t.Context(), "k", 1); !errors.Is(err, c.want) {
				t.Errorf("Wait: %v, want %v", err, c.want)
			}
			pass(time.Hour)
			r.expect(t, slices.Repeat([]int{1}, i+1)...)
		}
	})
}

func TestStuckDestinationDelaysNoOtherAndTimesOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var d outbox.Dispatcher
		stuck, fine := &remote{delay: time.Hour}, &remote{has: map[string]int{}}
		a := outbox.NewAcked(&d, outbox.Pace{Timeout: time.Second}, outbox.Retry{}, stuck.send)
		b := outbox.NewAcked(&d, outbox.Pace{}, outbox.Retry{}, fine.send)
		run(t, &d)
		a.Put("k", 1, 1)
		b.Put("k", 1, 2)
		fine.expect(t, 2)
		pass(1100 * time.Millisecond)
		stuck.expect(t, 1, 1)
	})
}

func TestUnackedIsBoundedPacedAndTriesOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var d outbox.Dispatcher
		r := &remote{has: map[string]int{}}
		u := outbox.NewUnacked(&d, 3, outbox.Pace{Interval: time.Second, Burst: 2}, func(ctx context.Context, n int) error {
			return r.send(ctx, "", n)
		})
		for n := range 5 {
			if queued := u.Put(n); queued != (n < 3) {
				t.Errorf("Put(%d) = %t", n, queued)
			}
		}
		run(t, &d)
		r.expect(t, 0, 1)
		r.set(errAway, 0)
		pass(time.Hour)
		r.expect(t, 0, 1, 2)
		if u.Dropped() != 3 {
			t.Errorf("dropped %d, want 3", u.Dropped())
		}
	})
}

func TestNeverOlderAfterNewerAndTheNewestArrives(t *testing.T) {
	for seed := range uint64(200) {
		synctest.Test(t, func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			var d outbox.Dispatcher
			r, sent, newest := &remote{has: map[string]int{}}, map[string]int{}, map[string]int{}
			a := outbox.NewAcked(&d, outbox.Pace{Interval: time.Duration(seed%2) * time.Second}, outbox.Retry{Refused: time.Minute},
				func(ctx context.Context, key string, value int) error {
					if value < sent[key] {
						t.Errorf("seed %d: %s: %d after %d", seed, key, value, sent[key])
					}
					sent[key] = value
					return r.send(ctx, key, value)
				})
			run(t, &d)
			var waiters sync.WaitGroup
			for step := range 100 {
				key := fmt.Sprint(random.IntN(3))
				switch random.IntN(6) {
				case 0, 1, 2:
					version := 1 + step + random.IntN(20)
					if a.Put(key, outbox.Version(version), version) != (version > newest[key]) {
						t.Fatalf("seed %d: Put(%d) after %d", seed, version, newest[key])
					}
					newest[key] = max(newest[key], version)
					waiters.Go(func() {
						err := a.Wait(t.Context(), key, outbox.Version(version))
						r.mu.Lock()
						defer r.mu.Unlock()
						if err == nil && r.has[key] < version {
							t.Errorf("seed %d: the wait for %d ended at %d", seed, version, r.has[key])
						}
					})
				case 3:
					r.set([]error{nil, errAway, outbox.Permanent(errAway)}[random.IntN(3)], time.Duration(random.IntN(3))*6*time.Second)
				case 4:
					a.Resync()
				case 5:
					pass(time.Duration(random.IntN(8000)) * time.Millisecond)
				}
			}
			r.set(nil, 0)
			pass(2 * time.Minute)
			waiters.Wait()
			if fmt.Sprint(r.has) != fmt.Sprint(newest) || a.Pending() != 0 {
				t.Errorf("seed %d: the remote has %v, want %v; %d pending", seed, r.has, newest, a.Pending())
			}
		})
	}
}
