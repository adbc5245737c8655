package framework

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/berth/berth/framework/internal/sock"
)

const (
	// Retries start at firstRetry and slow down to maxRetry, which still meets
	// the 200 ms that a restarted kubelet allows. A kubelet that answers and
	// refuses logs every attempt, so those slow down further.
	firstRetry      = 500 * time.Microsecond
	maxRetry        = 100 * time.Millisecond
	maxRefusedRetry = 5 * time.Second

	// settle lets the kubelet finish with a closed stream. It cleans up by
	// resource name, and would take a quicker successor for the old plugin.
	settle = 2 * time.Millisecond

	// maxFlaps streams in a row may end within a second before we slow down.
	maxFlaps = 200

	// maxFailedSends registrations in a row that end in a failed send end Run.
	maxFailedSends = 15
)

var errSend = errors.New("sending the device list failed")

// resource keeps one resource registered. Its list outlives registrations.
type resource struct {
	plugin    *plugin
	name      ResourceName
	stem      string
	log       logrus.FieldLogger
	cancel    context.CancelFunc
	withdrawn bool // guarded by plugin.mu
	closed    chan struct{}

	list       atomic.Pointer[list]
	changed    signal
	reregister signal

	// These belong to the goroutine of serve.
	claim     claim
	serial    uint32 // random at first, since a kubelet may remember an earlier process's socket
	complaint string
}

func newResource(p *plugin, l *list, cancel context.CancelFunc) *resource {
	r := &resource{
		plugin: p, name: l.Name, stem: l.stem(), log: p.Log.WithField("resource", l.Name),
		cancel: cancel, closed: make(chan struct{}),
		claim: claim{dir: p.PluginDir, name: l.Name}, serial: rand.Uint32(),
	}
	r.list.Store(l)
	return r
}

func (r *resource) withdraw() {
	r.withdrawn = true
	r.cancel()
}

// serve makes one registration after another until ctx ends.
func (r *resource) serve(ctx context.Context) error {
	defer r.claim.release()
	r.plugin.Observer.Registration(r.name, Unregistered)
	defer r.plugin.Observer.Registration(r.name, Withdrawn)
	retry, failedSends, flaps := firstRetry, 0, 0
	for ctx.Err() == nil {
		newKubelet := r.plugin.folder.kubelet.next()
		began, streamed, limit := time.Now(), false, maxRetry
		kubelet, err := r.connect(ctx)
		if err == nil {
			streamed, err = r.register(ctx, kubelet)
			if sock.Identify(r.path(sock.Kubelet)) == kubelet.ID {
				limit = maxRefusedRetry
			}
		}
		if ctx.Err() != nil {
			break
		}

		pause := min(retry, limit)
		switch {
		case errors.Is(err, errDeadFolder):
			return err
		case streamed:
			if failedSends++; !errors.Is(err, errSend) {
				failedSends = 0
			} else if failedSends == maxFailedSends {
				return fmt.Errorf("%d times in a row: %w", failedSends, err)
			}
			r.log.WithField("cause", err).Info("Registering again")
			r.complaint, retry, pause = "", firstRetry, settle
			if flaps++; time.Since(began) > time.Second {
				flaps = 0
			} else if flaps > maxFlaps {
				pause = maxRetry
			}
		default:
			r.complain("Cannot register yet; retrying", err, retry >= maxRetry)
			retry = pause * 3 / 2
		}
		if sleep(ctx, pause, newKubelet) {
			retry, flaps = firstRetry, 0
		}
	}
	r.log.Info("Stopped serving")
	return nil
}

// complain logs a lasting problem once, however often it is met.
func (r *resource) complain(message string, err error, lasting bool) {
	if lasting && err.Error() != r.complaint {
		r.complaint = err.Error()
		r.log.WithError(err).Warn(message)
	}
}

func (r *resource) path(name string) string { return filepath.Join(r.plugin.PluginDir, name) }

// rival returns the socket of an older plugin that serves the resource, or "".
func (r *resource) rival() (string, error) {
	if path := r.path(r.stem + ".sock"); sock.Answers(path) {
		return path, nil
	}
	return "", nil
}

// connect returns a connection to the kubelet if it is our turn to register.
// It comes before our socket is made, because a kubelet that accepts has
// finished deleting sockets.
func (r *resource) connect(ctx context.Context) (*sock.Client, error) {
	cfg := r.plugin.Config
	cfg.Log = r.log
	if err := outwait(ctx, cfg, r.rival); err != nil {
		return nil, err
	}
	if _, err := sock.Trusted(cfg.PluginDir); err != nil {
		return nil, err
	}
	r.plugin.folder.rewatch()
	lockErr := r.claim.lock()
	if errors.Is(lockErr, errTaken) || errors.Is(lockErr, errDeadFolder) {
		return nil, lockErr
	}
	if err := r.claim.sweep(); err != nil {
		return nil, err
	}
	kubelet, err := sock.Dial(r.path(sock.Kubelet))
	if err != nil {
		return nil, fmt.Errorf("connecting to the kubelet: %w", err)
	}
	if lockErr != nil {
		r.log.WithError(lockErr).Warn("Serving without the lock that keeps a second instance out")
	}
	return kubelet, nil
}

// register runs one registration on a socket of its own, from Register to the
// close of the server. It returns whether the kubelet opened its stream, and
// why the registration ended.
func (r *resource) register(ctx context.Context, kubelet *sock.Client) (streamed bool, err error) {
	defer kubelet.Close()
	r.serial++
	path := socketPath(r.plugin.PluginDir, r.stem, r.name, r.serial)
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	reregister := r.reregister.next()
	s, err := startServer(r, path, end)
	if err != nil {
		return false, err
	}
	var guard sync.WaitGroup
	guard.Go(func() { end(r.guard(ctx, path, kubelet.ID, reregister)) })
	defer guard.Wait()
	defer s.stop()

	deadline := time.AfterFunc(r.plugin.timing.register, func() {
		end(fmt.Errorf("the kubelet opened no stream within %v", r.plugin.timing.register))
	})
	defer deadline.Stop()
	_, err = pluginapi.NewRegistrationClient(kubelet).Register(ctx, &pluginapi.RegisterRequest{
		Version:      pluginapi.Version,
		Endpoint:     filepath.Base(path),
		ResourceName: string(r.name),
		Options:      s.options(),
	})
	s.registered.Store(true)
	kubelet.Close()
	if err != nil {
		end(fmt.Errorf("calling Register: %w", err))
	}
	select {
	case <-s.streaming:
		deadline.Stop()
		r.log.WithField("socket", path).Info("Registered with the kubelet")
		r.plugin.Observer.Registration(r.name, Registered)
		<-ctx.Done()
		r.plugin.Observer.Registration(r.name, Unregistered)
	case <-ctx.Done():
	}
	return isClosed(s.streaming), context.Cause(ctx)
}

// guard returns when the registration on path should be given up, and says why.
func (r *resource) guard(ctx context.Context, path string, kubelet sock.ID, reregister <-chan struct{}) error {
	kubeletPath := r.path(sock.Kubelet)
	for wait := r.plugin.timing.poll; ctx.Err() == nil; {
		event := r.plugin.folder.sockets.next()
		if rival, _ := r.rival(); rival != "" {
			// Staying would be worse: at its exit the kubelet would drop the
			// resource and yet leave our stream open.
			return errors.New("an older plugin has come back")
		}
		var cause error
		switch {
		case sock.Identify(kubeletPath) != kubelet:
			cause = errors.New("the kubelet has restarted")
		case sock.Identify(path) == sock.ID{}:
			cause = errors.New("our socket was deleted")
		case reregister == nil:
			cause = errors.New("a new registration was asked for")
		}
		// An open stream works without any file, so keep it until there is a
		// kubelet to register with.
		if cause != nil && sock.Answers(kubeletPath) {
			return cause
		}
		select {
		case <-ctx.Done():
		case <-reregister:
			reregister = nil
		case <-event:
			wait = rivalPoll // A socket exists before it answers, so look once more.
		case <-time.After(wait):
			wait = r.plugin.timing.poll
		}
	}
	return nil
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
