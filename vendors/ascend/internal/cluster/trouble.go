package cluster

import (
	"context"
	"errors"
	"sync"

	"github.com/sirupsen/logrus"
)

// trouble logs an outage when it begins and ends, and a refusal when it begins,
// however often the requests are repeated.
type trouble struct {
	log logrus.FieldLogger

	mu sync.Mutex
	// away has the tasks that are waiting for the server to return.
	away map[string]bool
	// logged has the status code of each task's last reported failure.
	logged map[string]int32
}

// note takes an outcome of a task that is repeated until it succeeds.
func (t *trouble) note(ctx context.Context, task string, err error) {
	if errors.Is(ctx.Err(), context.Canceled) {
		return
	}
	t.mu.Lock()
	was := len(t.away) > 0
	if unreachable(err) {
		t.away[task] = true
	} else {
		delete(t.away, task)
	}
	switch is := len(t.away) > 0; {
	case is && !was:
		t.log.WithError(err).Warnf("The API server is away (%s); devices are still served, and it will be told when it returns", task)
	case was && !is:
		t.log.Info("The API server is back")
	}
	t.mu.Unlock()
	if !unreachable(err) {
		t.noteOnce(ctx, task, err)
	}
}

// noteOnce takes an outcome of a task that may never be tried again, and so
// could not tell when an outage has ended.
func (t *trouble) noteOnce(ctx context.Context, task string, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch code, logged := t.logged[task]; {
	case err == nil:
		delete(t.logged, task)
	case errors.Is(ctx.Err(), context.Canceled), unreachable(err) && len(t.away) > 0:
	case !logged || code != statusCode(err):
		t.logged[task] = statusCode(err)
		t.log.WithError(err).Warnf("A request to the API server failed (%s)", task)
	}
}

func (t *trouble) isAway() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.away) > 0
}

// forget drops a task that has ended for good.
func (t *trouble) forget(task string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.away, task)
	delete(t.logged, task)
}
