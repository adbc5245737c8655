package cluster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/ascend/mindcluster"
	"github.com/berth/berth/framework/outbox"
)

// PublishDeviceInfo keeps the result of build in the device-info ConfigMap, in
// the background. It calls build before it returns. build must first apply the
// edits, which are mostly empty and are never given twice, to the node's state.
// No result is written over an edit that its build was not given.
//
// The Memo belongs with the state that build left: save the two together. A call
// with an unchanged result causes no request.
func (l *Link) PublishDeviceInfo(build func(Edits) mindcluster.DeviceInfo) Memo {
	d := l.deviceInfo
	d.mu.Lock()
	edits, memo, absorbed := d.edits, d.memo, d.found
	d.edits = Edits{}
	d.mu.Unlock()

	info := build(edits)
	content := info.Data(0, nil)

	d.mu.Lock()
	defer d.mu.Unlock()
	if absorbed == d.found {
		d.memo.Separated = common(d.memo.Separated, info.Escalations.Separated)
	}
	if d.wanted == nil || absorbed != d.wanted.absorbed || !maps.Equal(content, d.wanted.content) {
		d.wanted = &wantedInfo{info, content, absorbed}
		d.version++
		d.out.Put(d.target, d.version, d.wanted)
	}
	memo.Separated = common(memo.Separated, info.Escalations.Separated)
	return memo
}

// AwaitDeviceInfo returns nil once the server has accepted what was last
// published before the call, or something later. It fails at once if nothing has
// been published, and when the server refuses the write. It may depend on a
// further PublishDeviceInfo, so do not call it from the goroutine that does that.
func (l *Link) AwaitDeviceInfo(ctx context.Context) error {
	d := l.deviceInfo
	d.mu.Lock()
	version := d.version
	d.mu.Unlock()
	if err := d.out.Wait(ctx, d.target, version); err != nil {
		return fmt.Errorf("waiting for ConfigMap %s to be written: %w", d.target.name, err)
	}
	return nil
}

var errUnabsorbed = errors.New("the state was computed before the latest edit was known")

type wantedInfo struct {
	mindcluster.DeviceInfo
	content map[string]string
	// absorbed is deviceInfo.found at the time of the build.
	absorbed int
}

type deviceInfo struct {
	link    *Link
	api     *api
	target  target
	changed func()
	out     *outbox.Acked[target, *wantedInfo]

	// turn is held to use the fields below it. It spans a write, so that a watch
	// cannot show a write before its outcome is known.
	turn chan struct{}
	// object is the base for the next write, or nil if it has to be read.
	object *configMap
	// written is set from this process's first successful write on.
	written bool
	// certain is set while object cannot differ from the server's copy by any
	// write of ours, so that a write that would change nothing can be skipped.
	certain bool
	cutOff  bool
	rewrite *time.Timer
	recheck recheck

	mu      sync.Mutex
	wanted  *wantedInfo
	version outbox.Version
	memo    Memo
	// edits wait for the next build. found counts all that there have been.
	edits Edits
	found int
}

func newDeviceInfo(l *Link, cfg Config) *deviceInfo {
	d := &deviceInfo{
		link: l, api: l.api, target: target{"configmaps", mindcluster.Namespace, mindcluster.DeviceInfoPrefix + cfg.Node},
		changed: cfg.Changed, turn: make(chan struct{}, 1), memo: cfg.Memo,
	}
	d.out = outbox.NewAcked(&l.outbox, outbox.Pace{Interval: time.Second}, outbox.Retry{Refused: time.Minute}, d.send)
	followOne(l, cfg, d.target, every(repairPoll), d.see)
	return d
}

func (d *deviceInfo) lock() (unlock func()) {
	d.turn <- struct{}{}
	return func() { <-d.turn }
}

// see takes what a watch or a poll found.
func (d *deviceInfo) see(o *configMap, asked time.Time) {
	defer d.lock()()
	if o != nil && d.object != nil {
		switch version, have := o.Metadata.ResourceVersion, d.object.Metadata.ResourceVersion; {
		case version == have:
			return
		case older(version, have):
			if d.recheck.due(version, asked) {
				d.certain = false
				d.out.Resend(d.target)
			}
			return
		}
	}
	if o == nil && d.object == nil {
		return // A write is already due, or being tried again.
	}
	d.object, d.recheck.held = o, time.Now()
	d.digest()
	d.out.Resend(d.target)
}

// digest looks for edits in object. It needs the names of the first build.
func (d *deviceInfo) digest() {
	d.mu.Lock()
	if d.object == nil || d.wanted == nil {
		d.mu.Unlock()
		return
	}
	r := reading{uid: string(d.object.Metadata.UID), version: d.object.Metadata.ResourceVersion}
	r.updateTime, _ = mindcluster.UpdateTime(d.object.Data)
	if d.memo.knows(r) {
		d.mu.Unlock()
		return
	}
	var problem error
	r.Escalations, problem = mindcluster.ParseEscalations(d.wanted.Family, d.wanted.Names, d.object.Data)
	r.garbled = errors.Is(problem, mindcluster.ErrSeparatedUnreadable)
	var edits Edits
	if d.memo, edits = d.memo.advance(r, !d.written); !edits.empty() {
		d.edits = d.edits.then(edits)
		d.found++
	}
	added := without(r.Separated, union(d.memo.Separated, d.wanted.Escalations.Separated))
	d.mu.Unlock()

	log := d.api.log.WithField("configmap", d.target.name)
	if problem != nil {
		log.WithError(problem).Warn("Part of the ConfigMap cannot be read and will be restored; that part releases no chip")
	}
	if d.written && len(added) > 0 {
		log.Warnf("Chips %v are listed as separated but are not; the list will be restored", added)
	}
	d.changed()
}

func (d *deviceInfo) send(ctx context.Context, _ target, wanted *wantedInfo) (err error) {
	defer d.lock()()
	// Losing a race is no outage, so it is put right at once, with no backoff.
	absent, raced := false, true
	for try := 0; try < 3 && raced; try++ {
		if d.object == nil && !absent {
			if d.object, err = call[configMap](ctx, d.api.get(d.target), nil); err != nil && !apierrors.IsNotFound(err) {
				d.certain = false // Only a write can show that the outage is over.
				break
			}
		}
		updating := d.object != nil
		if err = d.write(ctx, wanted); errors.Is(err, errUnabsorbed) || errors.Is(err, outbox.ErrSkipped) {
			return err
		} else if err != nil {
			d.object, d.certain = nil, false
		}
		// An edge proxy goes on serving its copy of a deleted object, so only the
		// update's answer can be trusted on that.
		absent = updating && apierrors.IsNotFound(err)
		raced = absent || apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err)
	}
	d.api.trouble.note(ctx, "writing ConfigMap "+d.target.name, err)
	if cutOff := unreachable(err); cutOff != d.cutOff {
		d.cutOff = cutOff
		d.link.writesChanged(!cutOff)
	}
	if raced {
		return err
	}
	return forOutbox(err)
}

func (d *deviceInfo) write(ctx context.Context, wanted *wantedInfo) error {
	d.digest()
	d.mu.Lock()
	// From here on the write may take effect, even if no answer ever says so.
	absorbed, last := wanted.absorbed == d.found, d.memo.UpdateTime
	if absorbed {
		d.memo.Separated = common(d.memo.Separated, wanted.Escalations.Separated)
	}
	d.mu.Unlock()
	if !absorbed {
		return errUnabsorbed
	}

	next := configMap{Metadata: metav1.ObjectMeta{Namespace: d.target.namespace, Name: d.target.name}}
	request, damaged := d.api.post(d.target), false
	if d.object != nil {
		if d.certain && d.object.Metadata.Labels[mindcluster.ConsumerLabel] == "true" &&
			maps.Equal(d.object.Data, wanted.Data(last, d.object.Data)) {
			d.record(wanted, last)
			return outbox.ErrSkipped
		}
		stamp, intact := mindcluster.UpdateTime(d.object.Data)
		next, request, damaged, last = *d.object, d.api.put(d.target), !intact, max(last, stamp)
	}
	// Volcano ignores a state whose time is not greater than the last one's.
	stamp := max(time.Now().Unix(), last+1)
	next.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "ConfigMap"}
	next.Data = wanted.Data(stamp, next.Data)
	labels := map[string]string{}
	maps.Copy(labels, next.Metadata.Labels)
	labels[mindcluster.ConsumerLabel] = "true"
	next.Metadata.Labels = labels
	stored, err := call[configMap](ctx, withJSON(request), next)
	if err != nil {
		return err
	}
	d.object, d.written, d.certain = stored, true, true
	d.recheck.held = time.Now()
	d.record(wanted, stamp)

	d.stopRewrite()
	switch {
	case damaged:
		// ClusterD drops an update if the version before it had a wrong check code.
		d.certain = false
		d.out.Resend(d.target)
	case stamp-last <= 10:
		// Volcano takes a state only in part if it comes within 10 s of the last, and
		// would keep that view until the next change.
		d.rewrite = time.AfterFunc(5*time.Minute, func() {
			defer d.lock()()
			d.certain = false
			d.out.Resend(d.target)
		})
	}
	return nil
}

// record notes that object holds wanted.
func (d *deviceInfo) record(wanted *wantedInfo, stamp int64) {
	d.mu.Lock()
	d.memo = Memo{
		UID: string(d.object.Metadata.UID), ResourceVersion: d.object.Metadata.ResourceVersion, UpdateTime: stamp,
		Separated: common(wanted.Escalations.Separated, d.wanted.Escalations.Separated),
	}
	d.mu.Unlock()
	d.changed()
}

func (d *deviceInfo) stopRewrite() {
	if d.rewrite != nil {
		d.rewrite.Stop()
	}
}

func (d *deviceInfo) stop() {
	defer d.lock()()
	d.stopRewrite()
}
