package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
)

const (
	// repairPoll, with its jitter, sees a deletion in under a minute.
	repairPoll = 50 * time.Second
	configPoll = 5 * time.Minute
	watchLife  = time.Hour
	// recheckPause spaces the writes that one outdated copy can cause.
	recheckPause = 5 * time.Minute
	firstRetry   = 100 * time.Millisecond
	lastRetry    = 5 * time.Second
)

var (
	errWatchBroke = errors.New("the watch ended as soon as it began")
	errListAgain  = errors.New("the watch has to start from a new list")
	errCachedList = errors.New("a proxy answered the list from its cache")
)

type object interface {
	identity() (name, version string)
}

type list[T any] struct {
	Metadata metav1.ListMeta
	Items    []T
}

// follower keeps up with some objects by list and watch, or by polling while the
// role forbids that. It stands in for client-go's reflector, which does not tell
// whether its watch is live, renews it every few minutes and logs every retry.
type follower[T object] struct {
	api *api
	// task names the work in the log.
	task     string
	from     target
	selector fields.Selector
	// replace and apply may get objects that the selector should have kept out.
	replace func([]T)
	apply   func(object T, deleted bool)
	// cached, if set, takes a list from a proxy's cache, which may be old and
	// partial. The list is then tried again, in the end once in each interval.
	cached func([]T)
	// live is told whether changes are arriving as they happen.
	live func(bool)
	// poll reads without a list, about once in each interval. If it is nil, the
	// list is tried again at that pace.
	poll     func(context.Context) error
	interval func() time.Duration
	// forbidden, if set, is told of the role's refusals in place of the log.
	forbidden func(error)
	// hasWatched has a refused watch tried again soon, since a server that is
	// starting forbids everything for a moment.
	hasWatched bool

	again chan struct{}
	// listed is when the latest list was asked for.
	listed time.Time
}

// recheck decides when a copy that is older than ours is worth a write. It comes
// from a proxy's cache or from a server restored from a backup, and only the
// answer to a write tells which.
type recheck struct {
	// held is when our copy arrived.
	held    time.Time
	version string
	last    time.Time
}

// due passes over what a watch delivered, and a read that our own write overtook.
func (r *recheck) due(version string, asked time.Time) bool {
	if !asked.After(r.held) || version == r.version && time.Since(r.last) < recheckPause {
		return false
	}
	r.version, r.last = version, time.Now()
	return true
}

// followOne has see called with each version of an object, and with nil when the
// object is not found. asked is when the read began, or zero for a watch.
func followOne[T object](l *Link, cfg Config, t target, interval func() time.Duration, see func(o *T, asked time.Time)) {
	var f *follower[T]
	f = &follower[T]{
		api: l.api, task: "reading " + t.resource + "/" + t.name,
		from: t.collection(), selector: fields.OneTermEqualSelector("metadata.name", t.name),
		replace: func(objects []T) {
			for _, o := range objects {
				if name, _ := o.identity(); name == t.name {
					see(&o, f.listed)
					return
				}
			}
			see(nil, f.listed)
		},
		apply: func(o T, deleted bool) {
			switch name, _ := o.identity(); {
			case name != t.name:
			case deleted:
				see(nil, time.Time{})
			default:
				see(&o, time.Time{})
			}
		},
		live: func(bool) {},
		poll: func(ctx context.Context) error {
			asked := time.Now()
			o, err := call[T](ctx, l.api.get(t), nil)
			if err != nil && !apierrors.IsNotFound(err) {
				return err
			}
			see(o, asked)
			return nil
		},
		interval: func() time.Duration { return cmp.Or(cfg.Poll, interval()) },
		again:    make(chan struct{}, 1),
	}
	l.followers = append(l.followers, f)
}

func every(interval time.Duration) func() time.Duration {
	return func() time.Duration { return interval }
}

func (f *follower[T]) refresh() {
	select {
	case f.again <- struct{}{}:
	default:
	}
}

func (f *follower[T]) run(ctx context.Context) {
	var (
		backoff       time.Duration
		nextWatch     time.Time
		toldForbidden bool
	)
	for ctx.Err() == nil {
		var err error
		polling := time.Now().Before(nextWatch)
		if !polling {
			began := time.Now()
			err = f.listAndWatch(ctx)
			f.live(false)
			if time.Since(began) > requestTimeout+lastRetry {
				backoff = 0
			}
			if polling = apierrors.IsForbidden(err) || apierrors.IsMethodNotSupported(err); polling {
				if f.forbidden != nil {
					f.forbidden(err)
				} else if !toldForbidden {
					f.api.log.Infof("The role allows no watch (%s); polling about every %s", f.task, f.interval())
				}
				toldForbidden = true
				if !f.hasWatched && f.poll != nil {
					nextWatch = time.Now().Add(watchLife)
				}
			}
			polling = polling || errors.Is(err, errCachedList)
		}
		if polling && f.poll != nil {
			err = f.poll(ctx)
		}
		if polling && f.forbidden != nil {
			f.api.trouble.note(ctx, f.task, nil)
		} else if !errors.Is(err, errListAgain) {
			f.api.trouble.note(ctx, f.task, err)
		}

		backoff = min(max(2*backoff, firstRetry), lastRetry)
		wait := backoff - rand.N(backoff/2)
		if polling && !unreachable(err) && (err == nil || backoff == lastRetry || !f.hasWatched) ||
			errors.Is(err, errCachedList) && backoff == lastRetry {
			interval := f.interval()
			wait = interval - interval/10 + rand.N(interval/5+1)
		}
		select {
		case <-ctx.Done():
		case <-f.again:
		case <-time.After(wait):
		}
	}
}

// listAndWatch always ends in an error.
func (f *follower[T]) listAndWatch(ctx context.Context) error {
	f.listed = time.Now()
	listed, err := call[list[T]](ctx, f.request(), nil)
	if err != nil {
		return err
	}
	// An edge proxy hides a refused list behind its cache, and its watch then stays
	// silent. A get still reaches the server.
	if listed.Metadata.ResourceVersion == "" && (f.poll != nil || f.cached != nil) {
		if f.cached != nil {
			f.cached(listed.Items)
		}
		return errCachedList
	}
	if f.poll == nil || len(listed.Items) > 0 || f.poll(ctx) != nil {
		f.replace(listed.Items)
	}
	for version := listed.Metadata.ResourceVersion; err == nil; {
		version, err = f.watch(ctx, version)
	}
	return err
}

func (f *follower[T]) request() *rest.Request {
	return f.api.get(f.from).Param("fieldSelector", f.selector.String())
}

// watch follows one stream. With a nil error, the next can resume where it ended.
func (f *follower[T]) watch(parent context.Context, version string) (string, error) {
	life := watchLife + rand.N(watchLife)
	ctx, cancel := context.WithTimeout(parent, life+requestTimeout)
	refreshed := make(chan bool, 1)
	go func() {
		select {
		case <-f.again:
			cancel()
			refreshed <- true
		case <-ctx.Done():
			refreshed <- false
		}
	}()
	began := time.Now()
	version, err := f.stream(ctx, cancel, life, version)
	cancel()
	switch {
	case <-refreshed:
		f.refresh() // again, so that the list does not wait out a backoff
		return "", errListAgain
	case err == nil && time.Since(began) < time.Second:
		return "", errWatchBroke
	}
	return version, cmp.Or(err, parent.Err())
}

func (f *follower[T]) stream(ctx context.Context, cancel func(), life time.Duration, version string) (string, error) {
	opening := time.AfterFunc(requestTimeout, cancel)
	body, err := f.request().
		Param("watch", "true").Param("allowWatchBookmarks", "true").Param("resourceVersion", version).
		Param("timeoutSeconds", strconv.Itoa(int(life.Seconds()))).Stream(ctx)
	opening.Stop()
	if apierrors.IsResourceExpired(err) || apierrors.IsGone(err) {
		return "", errListAgain
	} else if err != nil {
		return "", err
	}
	defer body.Close()
	f.hasWatched = true
	f.live(true)
	f.api.trouble.note(ctx, f.task, nil)

	for events := json.NewDecoder(body); ; {
		var event struct {
			Type   watch.EventType
			Object json.RawMessage
		}
		if events.Decode(&event) != nil {
			return version, nil // Load balancers cut streams. Opening the next one shows whether it was worse.
		}
		var o T
		if event.Type == watch.Error || json.Unmarshal(event.Object, &o) != nil {
			return "", errListAgain
		}
		if _, version = o.identity(); event.Type != watch.Bookmark {
			f.apply(o, event.Type == watch.Deleted)
		}
	}
}
