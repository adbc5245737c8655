package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/berth/berth/framework/outbox"
)

// ErrPodGone says that a pod does not exist, or that another now has its name.
var ErrPodGone = errors.New("the pod is gone")

// Pods returns this node's pods as last seen, oldest first. They are current if
// a watch is delivering their changes and writes are not known to be failing;
// otherwise a pod's absence means nothing. Even a current view lags a little, and
// an edge proxy can lose its link unnoticed, so it is never proof on its own.
func (l *Link) Pods() (pods []Pod, current bool) {
	p := l.pods
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, cached := range p.cache {
		pods = append(pods, cached.Pod)
	}
	return oldestFirst(pods), p.current()
}

// ListPods asks the server for this node's pods, and returns them oldest first.
// It waits out throttling, for at most 10 s. An answer from an edge proxy's cache
// is an error, and its pods go to [Link.Pods].
func (l *Link) ListPods(ctx context.Context) ([]Pod, error) {
	listed, err := call[list[podObject]](ctx, l.pods.follower.request().MaxRetries(10), nil)
	if err == nil && listed.Metadata.ResourceVersion == "" {
		err = errCachedList
		if _, current := l.Pods(); current {
			l.pods.follower.refresh() // The watch may have fallen silent.
		} else {
			l.pods.merge(listed.Items)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("listing the node's pods: %w", err)
	}
	var pods []Pod
	for _, o := range listed.Items {
		if o.Spec.NodeName == l.pods.node {
			pods = append(pods, o.trim())
		}
	}
	return oldestFirst(pods), nil
}

// PatchPod sets annotations with one write. It waits out throttling, for at most
// 10 s. On success [Link.Pods] shows them at once. The error may wrap [ErrPodGone].
func (l *Link) PatchPod(ctx context.Context, pod PodRef, annotations map[string]string) error {
	return l.pods.patch(ctx, pod, annotations)
}

// AnnotatePod keeps annotations on a pod, in the background, for as long as the
// pod exists. They replace those of an earlier call, which then stay as they
// are. Repeating a call costs nothing.
func (l *Link) AnnotatePod(pod PodRef, annotations map[string]string) {
	p := l.pods
	p.mu.Lock()
	defer p.mu.Unlock()
	if old, ok := p.wanted[pod]; ok && maps.Equal(old.annotations, annotations) {
		return
	}
	p.version++
	p.wanted[pod] = &wantedAnnotations{annotations: annotations}
	p.out.Put(pod, p.version, annotations)
}

func oldestFirst(pods []Pod) []Pod {
	slices.SortFunc(pods, func(a, b Pod) int { return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.UID, b.UID)) })
	return pods
}

type pods struct {
	api      *api
	node     string
	changed  func()
	follower *follower[podObject]
	out      *outbox.Acked[PodRef, map[string]string]

	mu           sync.Mutex
	cache        map[PodUID]cachedPod
	live, cutOff bool
	wanted       map[PodRef]*wantedAnnotations
	version      outbox.Version
}

type cachedPod struct {
	Pod
	version string
}

type wantedAnnotations struct {
	annotations map[string]string
	// answered is set once they need no further try. Only then, or when the pod is
	// seen to be deleted, is its absence from the cache a reason to forget them.
	answered bool
}

func newPods(l *Link, cfg Config) *pods {
	p := &pods{
		api: l.api, node: cfg.Node, changed: cfg.Changed,
		cache: map[PodUID]cachedPod{}, wanted: map[PodRef]*wantedAnnotations{},
	}
	// The pace only matters if something keeps undoing an annotation.
	pace := outbox.Pace{Interval: 100 * time.Millisecond, Burst: 200}
	p.out = outbox.NewAcked(&l.outbox, pace, outbox.Retry{Refused: 10 * time.Minute}, p.send)
	p.follower = &follower[podObject]{
		api: l.api, task: "reading the node's pods",
		from: target{resource: "pods"}, selector: fields.OneTermEqualSelector("spec.nodeName", cfg.Node),
		replace: p.replace, apply: p.apply, cached: p.merge, live: p.setLive,
		interval: every(cmp.Or(cfg.Poll, repairPoll)), again: make(chan struct{}, 1),
	}
	l.followers = append(l.followers, p.follower)
	return p
}

func (p *pods) current() bool { return p.live && !p.cutOff }

// update runs edit under the lock, and passes on any news.
func (p *pods) update(edit func() (news bool)) {
	p.mu.Lock()
	was := p.current()
	news := edit()
	news = news || was != p.current()
	p.mu.Unlock()
	if news {
		p.changed()
	}
}

func (p *pods) setLive(live bool) {
	p.update(func() bool {
		p.live = live
		return false
	})
}

// setCutOff also ends the trust in the open watch. The refresh that follows an
// outage restores it.
func (p *pods) setCutOff(cutOff bool) {
	p.update(func() bool {
		p.cutOff, p.live = cutOff, false
		return false
	})
}

func (p *pods) replace(objects []podObject) {
	p.update(func() (news bool) {
		gone := maps.Clone(p.cache)
		for _, o := range objects {
			if o.Spec.NodeName == p.node {
				news = p.store(o) || news
				delete(gone, PodUID(o.Metadata.UID))
			}
		}
		for uid := range gone {
			delete(p.cache, uid)
		}
		p.prune()
		return news || len(gone) > 0
	})
}

// merge drops no pod for being absent, and keeps the newer version of each.
func (p *pods) merge(objects []podObject) {
	for _, o := range objects {
		p.apply(o, false)
	}
}

func (p *pods) apply(o podObject, deleted bool) {
	p.update(func() bool {
		cached, known := p.cache[PodUID(o.Metadata.UID)]
		if deleted {
			delete(p.cache, cached.UID)
			p.forget(cached.PodRef)
			p.prune()
			return known
		}
		return o.Spec.NodeName == p.node && !older(o.Metadata.ResourceVersion, cached.version) && p.store(o)
	})
}

func (p *pods) store(o podObject) (news bool) {
	pod := o.trim()
	old, known := p.cache[pod.UID]
	if !known {
		// A watch may have missed the deletion of the pod that had this name.
		maps.DeleteFunc(p.cache, func(_ PodUID, other cachedPod) bool {
			return other.Namespace == pod.Namespace && other.Name == pod.Name
		})
	}
	p.cache[pod.UID] = cachedPod{pod, o.Metadata.ResourceVersion}
	if w := p.wanted[pod.PodRef]; w != nil && !maps.Equal(old.Annotations, pod.Annotations) && len(p.missing(pod.UID, w.annotations)) > 0 {
		w.answered = false
		p.out.Resend(pod.PodRef)
	}
	return !reflect.DeepEqual(old.Pod, pod)
}

func (p *pods) missing(uid PodUID, annotations map[string]string) map[string]string {
	missing := maps.Clone(annotations)
	maps.DeleteFunc(missing, func(key, value string) bool {
		have, ok := p.cache[uid].Annotations[key]
		return ok && have == value
	})
	return missing
}

func (p *pods) prune() {
	for pod, w := range p.wanted {
		if _, known := p.cache[pod.UID]; !known && w.answered {
			p.forget(pod)
		}
	}
}

func (p *pods) forget(pod PodRef) {
	delete(p.wanted, pod)
	p.out.Forget(pod)
}

func (p *pods) send(ctx context.Context, pod PodRef, annotations map[string]string) (err error) {
	p.mu.Lock()
	missing := p.missing(pod.UID, annotations)
	p.mu.Unlock()
	if len(missing) > 0 {
		if err = p.patch(ctx, pod, missing); errors.Is(err, ErrPodGone) {
			err = nil
		}
		p.api.trouble.noteOnce(ctx, "annotating pods", err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if w := p.wanted[pod]; w != nil && maps.Equal(w.annotations, annotations) {
		w.answered = !unreachable(err)
	}
	return forOutbox(err)
}

func (p *pods) patch(ctx context.Context, pod PodRef, annotations map[string]string) error {
	switch {
	case pod.UID == "":
		return fmt.Errorf("annotating pod %s/%s: its UID is not known", pod.Namespace, pod.Name)
	case len(annotations) == 0:
		return nil // A nil map would be sent as null, which deletes all annotations.
	}
	// A UID cannot be changed, so naming it makes it a precondition.
	body := map[string]any{"metadata": map[string]any{"uid": pod.UID, "annotations": annotations}}
	patched, err := call[podObject](ctx, p.api.patch(target{"pods", pod.Namespace, pod.Name}), body)
	if apierrors.IsNotFound(err) || apierrors.IsInvalid(err) && strings.Contains(err.Error(), "metadata.uid") ||
		apierrors.IsConflict(err) && strings.Contains(err.Error(), "UID in precondition") {
		err = ErrPodGone
	}
	if err != nil {
		return fmt.Errorf("annotating pod %s/%s: %w", pod.Namespace, pod.Name, err)
	}
	p.update(func() bool {
		cached, known := p.cache[pod.UID]
		return known && older(cached.version, patched.Metadata.ResourceVersion) && p.store(*patched)
	})
	return nil
}
