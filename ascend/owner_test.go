package ascend_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/berth/berth/ascend"
)

// withOwner runs test on fake time, which also fails it if a goroutine is left over.
func withOwner(t *testing.T, test func(*testing.T, *ascend.Owner)) {
	synctest.Test(t, func(t *testing.T) {
		owner := ascend.NewOwner(nil)
		defer owner.Close()
		test(t, owner)
	})
}

// startHang begins a call that runs until release, and returns once it does run.
func startHang(ctx context.Context, owner *ascend.Owner) (result <-chan error, release func()) {
	released, done := make(chan struct{}), make(chan error, 1)
	go func() {
		_, err := ascend.Call(ctx, owner, "probe", func(ascend.Driver) (int, error) { <-released; return 1, nil })
		done <- err
	}()
	synctest.Wait()
	return done, func() { close(released); synctest.Wait() }
}

func mustNotRun(t *testing.T) func(ascend.Driver) error {
	return func(ascend.Driver) error { t.Error("the call was made"); return nil }
}

func succeed(ascend.Driver) error { return nil }

func TestOwnerMakesEveryCallAloneOnOneThread(t *testing.T) {
	owner := ascend.NewOwner(nil)
	defer owner.Close()
	threads := map[int]int{} // unguarded, so the race detector sees an overlap
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() {
			for range 50 {
				if err := owner.Do(t.Context(), "count", func(ascend.Driver) error { threads[syscall.Gettid()]++; return nil }); err != nil {
					t.Error(err)
				}
			}
		})
	}
	callers.Wait()
	for _, calls := range threads {
		if calls != 400 {
			t.Errorf("calls by thread: %v", threads)
		}
	}
}

func TestOwnerReturnsResultsErrorsAndPanics(t *testing.T) {
	withOwner(t, func(t *testing.T, owner *ascend.Owner) {
		_, err := ascend.Call(t.Context(), owner, "list", ascend.Driver.List)
		if err == nil || !strings.HasPrefix(err.Error(), "list: panic: ") {
			t.Errorf("a call on a nil driver gave %v", err)
		}
		got, err := ascend.Call(t.Context(), owner, "read", func(ascend.Driver) (int, error) { return 7, ascend.StatusTimeout })
		if got != 0 || !errors.Is(err, ascend.StatusTimeout) {
			t.Errorf("a failed call gave %d, %v", got, err)
		}
		if got, err := ascend.Call(t.Context(), owner, "read", func(ascend.Driver) (int, error) { return 7, nil }); got != 7 || err != nil {
			t.Errorf("a good call gave %d, %v", got, err)
		}
	})
}

func TestOwnerIsStuckFromTheDeadlineUntilTheCallReturns(t *testing.T) {
	withOwner(t, func(t *testing.T, owner *ascend.Owner) {
		start := time.Now()
		distant, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		result, release := startHang(distant, owner)
		if _, _, stuck := owner.Stuck(); stuck {
			t.Error("stuck before the deadline")
		}
		if err := <-result; !errors.Is(err, ascend.ErrStuck) || !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("the hung call gave %v", err)
		}
		if err := owner.Do(t.Context(), "next", mustNotRun(t)); !errors.Is(err, ascend.ErrStuck) || !strings.Contains(err.Error(), "probe") {
			t.Errorf("the next call gave %v", err)
		}
		if what, since, stuck := owner.Stuck(); what != "probe" || !since.Equal(start) || !stuck || time.Since(start) != 10*time.Second {
			t.Errorf("Stuck() = %q, %t after %v", what, stuck, time.Since(start))
		}
		release()
		if _, _, stuck := owner.Stuck(); stuck {
			t.Error("still stuck")
		}
		if err := owner.Do(t.Context(), "next", succeed); err != nil {
			t.Error(err)
		}
	})
}

func TestOwnerTurnsWaitersAwayWhenAnAbandonedCallIsOverdue(t *testing.T) {
	withOwner(t, func(t *testing.T, owner *ascend.Owner) {
		start := time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		result, release := startHang(ctx, owner)
		defer release()
		cancel()
		if err := <-result; !errors.Is(err, context.Canceled) || errors.Is(err, ascend.ErrStuck) {
			t.Errorf("the cancelled call gave %v", err)
		}
		if err := owner.Do(t.Context(), "next", mustNotRun(t)); !errors.Is(err, ascend.ErrStuck) || time.Since(start) != time.Second {
			t.Errorf("the waiter got %v after %v", err, time.Since(start))
		}
	})
}

func TestOwnerNeverMakesACallWhoseCallerLeft(t *testing.T) {
	withOwner(t, func(t *testing.T, owner *ascend.Owner) {
		long, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		result := make(chan error)
		go func() {
			result <- owner.DoWithin(long, time.Minute, "slow", func(ascend.Driver) error { time.Sleep(30 * time.Second); return nil })
		}()
		synctest.Wait()
		if err := owner.Do(t.Context(), "waiter", mustNotRun(t)); !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, ascend.ErrStuck) {
			t.Errorf("behind a slow call, the waiter got %v", err)
		}
		if err := <-result; err != nil {
			t.Errorf("the slow call gave %v", err)
		}
		cancel()
		for range 100 {
			if err := owner.Do(long, "late", mustNotRun(t)); !errors.Is(err, context.Canceled) {
				t.Fatalf("a cancelled caller got %v", err)
			}
		}
	})
}

func TestOwnerClosesWithoutWaitingForAHungCall(t *testing.T) {
	withOwner(t, func(t *testing.T, owner *ascend.Owner) {
		result, release := startHang(t.Context(), owner)
		defer release()
		owner.Close()
		for _, err := range []error{<-result, owner.Do(t.Context(), "next", mustNotRun(t))} {
			if !errors.Is(err, ascend.ErrClosed) {
				t.Errorf("got %v", err)
			}
		}
	})
}

func TestOwnerTellsHowLongEachCallSpentInTheDriver(t *testing.T) {
	withOwner(t, func(t *testing.T, owner *ascend.Owner) {
		took := map[string]time.Duration{}
		owner.Observe(func(what string, d time.Duration) { took[what] = d })
		_, release := startHang(t.Context(), owner)
		queued := make(chan error)
		go func() { queued <- owner.Do(t.Context(), "queued", succeed) }()
		time.Sleep(3 * time.Second)
		release()
		if err := <-queued; err != nil || len(took) != 2 || took["probe"] != 3*time.Second || took["queued"] != 0 {
			t.Errorf("got %v and the error %v", took, err)
		}
	})
}

func BenchmarkOwnerHandOff(b *testing.B) {
	owner := ascend.NewOwner(nil)
	defer owner.Close()
	for b.Loop() {
		if err := owner.Do(b.Context(), "nothing", succeed); err != nil {
			b.Fatal(err)
		}
	}
}
