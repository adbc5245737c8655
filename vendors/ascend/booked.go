package ascend

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/mindcluster"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/podresources"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/ledger"
	"github.com/berth/berth/vendors/ascend/internal/node"
	"github.com/berth/berth/vendors/ascend/internal/volcano"
)

// The kubelet starts and deletes no pod while these run.
const (
	findLimit = 8 * time.Second
	// findWholeNodeLimit is shorter, since such a pod can be served unseen.
	findWholeNodeLimit = time.Second
	requestLimit       = 2 * time.Second
	// cacheLag is how long the cache gets to catch up before the API server is asked.
	cacheLag = 50 * time.Millisecond
)

// booked is the Strategy under Volcano. It wraps a direct one, and replaces the
// resource of its pool: there a container gets what the scheduler wrote on its pod.
type booked struct {
	*direct
	// turn is held for an allocation, and to tidy up between them.
	turn chan struct{}
}

func (b *booked) Watch(ctx context.Context, publish func([]framework.Resource)) error {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	if pool, ok := b.mode.pool.(tidier); ok {
		tasks.Go(func() { b.keepTidy(ctx, pool) })
	}
	return b.offer(ctx, publish, b.resources)
}

func (b *booked) keepTidy(ctx context.Context, pool tidier) {
	problem := onceLogger{log: b.log, what: "Tidying up after pods"}
	b.node.WatchChanges(ctx, func(*node.State) {
		b.turn <- struct{}{}
		defer func() { <-b.turn }()
		if s := b.node.State(); s.MayReclaim() {
			problem.note(pool.tidy(b.node.Grants(), s.Pods))
		}
	})
}

func (b *booked) resources(s *node.State) []framework.Resource {
	pooled, ids := b.mode.pool.offer(s)
	held := volcano.Held{}
	for _, grant := range s.Grants {
		if grant.Resource != pooled.Name {
			continue
		}
		if held[grant.ID] = nil; grant.Device != nil {
			held[grant.ID] = &grant.Device.Chip
		}
	}
	chips := make([]volcano.Chip, len(s.Chips))
	for i, chip := range s.Chips {
		chips[i] = volcano.Chip{ID: chip.Physical, Healthy: chip.Healthy, Size: b.mode.pool.size(chip)}
		if chip.Refusal != "" {
			chips[i].Reason = fmt.Sprintf("chip %s: %s", s.Names.Chip(chip.Physical), chip.Refusal)
		}
	}
	var resources []framework.Resource
	if pooled.Devices = volcano.List(ids, chips, held); len(pooled.Devices) > 0 {
		resources = append(resources, pooled)
	}
	// Preset vNPUs are not booked. The cores of a vNPU are in the pool, though.
	if ascend.Resource(pooled.Name) != ascend.CoreResource {
		resources = append(resources, slices.DeleteFunc(b.direct.resources(s), func(r framework.Resource) bool { return r.Name == pooled.Name })...)
	}
	return resources
}

func (b *booked) Allocate(ctx context.Context, r framework.Request) (framework.Allocation, error) {
	if !b.mode.Placeholders(r.Resource) {
		return b.direct.Allocate(ctx, r)
	}
	select {
	case b.turn <- struct{}{}:
		defer func() { <-b.turn }()
	case <-ctx.Done():
		return framework.Allocation{}, ctx.Err()
	}

	// A pod that takes every chip needs no booking, and may come from any scheduler.
	wholeNode, limit := b.takesEveryChip(r), findLimit
	if wholeNode {
		limit = findWholeNodeLimit
	}
	pod, kubelet, err := b.findPod(ctx, r, limit, cacheLag)
	if _, hasBooking := pod.Annotations[string(r.Resource)]; wholeNode && !hasBooking {
		allocation, err := b.direct.Allocate(ctx, r)
		_ = b.node.Flush(ctx) // A restart finds the same mapping without it.
		return allocation, err
	}
	if err != nil {
		return framework.Allocation{}, err
	}
	o, err := b.newOrder(r, pod, kubelet)
	if err != nil {
		// A refusal is final, so it must not rest on a cache that lags.
		if pod, kubelet, failed := b.findPod(ctx, r, requestLimit, 0); failed == nil {
			o, err = b.newOrder(r, pod, kubelet)
		}
	}
	if err != nil {
		return framework.Allocation{}, err
	}
	allocation, err := b.mode.pool.fill(ctx, o)
	if err != nil {
		return framework.Allocation{}, err
	}
	return allocation, b.record(ctx, o)
}

func (b *booked) takesEveryChip(r framework.Request) bool {
	if _, whole := b.mode.pool.(chipPool); !whole {
		return false
	}
	_, all := b.mode.pool.offer(b.node.State())
	slices.Sort(all)
	return slices.Equal(all, r.IDs)
}

// findPod tells which pod the kubelet is admitting. It asks the API server once
// the cache has had lag to catch up.
func (b *booked) findPod(ctx context.Context, r framework.Request, limit, lag time.Duration) (volcano.Candidate, podresources.Instance, error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	why := errors.New("the kubelet or the API server does not answer")
	for began := time.Now(); ctx.Err() == nil; {
		ask := time.Since(began) >= lag
		var fresh []cluster.Pod
		var listErr error
		if ask {
			listCtx, cancel := context.WithTimeout(ctx, requestLimit)
			fresh, listErr = b.node.Link().ListPods(listCtx)
			cancel()
		}
		e := b.node.RefreshOwners(ctx, fresh)
		if (e.Listing != nil || e.NoSocket) && (e.PodsCurrent || ask) {
			admission := volcano.Admission{
				Request: r, Listing: e.Listing, Pods: e.Pods, Grants: b.node.Grants(),
				Fresh: ask && listErr == nil, Final: ask,
			}
			switch found := admission.Candidates(); {
			case len(found) == 1 && e.Listing == nil:
				return found[0], "", nil
			case len(found) == 1:
				return found[0], e.Listing.Kubelet, nil
			case len(found) > 1:
				why = fmt.Errorf("it could be %s or %s", ledger.OwnerOf(found[0].Pod), ledger.OwnerOf(found[1].Pod))
			case listErr != nil:
				why = listErr
			default:
				why = fmt.Errorf("no pod on this node is waiting for %d of %s", len(r.IDs), r.Resource)
			}
		}
		select {
		case <-ctx.Done():
		case <-time.After(min(time.Millisecond+time.Since(began), time.Second)):
		}
	}
	return volcano.Candidate{}, "", fmt.Errorf("cannot tell which pod is being admitted, and so which chips Volcano chose: %w", why)
}

// order is one container's part of a booking.
type order struct {
	*booked
	state *node.State
	pod   volcano.Candidate
	// booking and grants are the whole pod's, and devices the container's.
	booking volcano.Booking
	grants  []ledger.Grant
	devices []ascend.Device
}

// newOrder checks the pod's booking against its spec, the chips and their holders.
func (b *booked) newOrder(r framework.Request, pod volcano.Candidate, kubelet podresources.Instance) (*order, error) {
	o := &order{booked: b, state: b.node.State(), pod: pod}
	text, ok := pod.Annotations[string(r.Resource)]
	if !ok {
		return nil, fmt.Errorf("this node gives out the chips that Volcano names in the annotation %s, and the pod has none: is its schedulerName right?", r.Resource)
	}
	var err error
	if o.booking, err = b.mode.pool.book(o.state, pod.Pod, text); err != nil {
		return nil, fmt.Errorf("annotation %s: %w", r.Resource, err)
	}
	if booked, asked := len(o.booking.Devices)*o.booking.Size, volcano.Demand(pod.Pod, r.Resource); booked != asked {
		return nil, fmt.Errorf("annotation %s is %.200q, which makes %d, but the pod asks for %d", r.Resource, text, booked, asked)
	}

	before := volcano.Pairs{}
	for _, grant := range pod.Held {
		if grant.Device == nil {
			continue
		}
		before[grant.ID] = *grant.Device
		// An earlier container may have had the vNPU created.
		if wanted := &o.booking.Devices[0]; wanted.Virtual() && grant.Device.Chip == wanted.Chip && grant.Device.Template == wanted.Template {
			*wanted = *grant.Device
		}
	}
	var pairs volcano.Pairs
	if o.devices, pairs, err = o.booking.Assign(r.IDs, before, pod.Running); err != nil {
		return nil, fmt.Errorf("annotation %s: %w", r.Resource, err)
	}
	for _, id := range slices.Sorted(maps.Keys(pairs)) {
		o.grants = append(o.grants, ledger.Grant{
			Key: ledger.Key{Resource: r.Resource, ID: id}, Device: new(pairs[id]),
			Owner: ledger.OwnerOf(pod.Pod), At: time.Now(), ListedBy: kubelet,
		})
	}
	if err = b.node.Check(o.grants, o.vet); err != nil && b.mode.dynamic {
		err = fmt.Errorf("%s: %w", wordNoChip, err)
	}
	return o, err
}

// vet makes sure that the booked chips have room beside what other pods hold.
func (o *order) vet(others []ledger.Grant) error {
	for _, device := range o.booking.Devices {
		chip, _ := o.state.Chip(device.Chip)
		room := o.mode.pool.size(chip) - o.booking.Size
		for _, other := range others {
			if other.Device == nil {
				return fmt.Errorf("cannot tell which chips %s holds, so none can be given out safely", other.Owner)
			}
			if other.Device.Chip != device.Chip {
				continue
			}
			if room--; room < 0 || other.Resource != o.grants[0].Resource {
				return fmt.Errorf("chip %s, which the pod's annotation names, is in use by %s", o.state.Names.Chip(device.Chip), other.Owner)
			}
		}
	}
	return nil
}

// enter makes the order binding.
func (o *order) enter() error { return o.node.Enter(o.grants, o.vet) }

// record saves the mapping and writes it on the pod, both before the container
// can start. Either is made up for in the background if it fails.
func (b *booked) record(ctx context.Context, o *order) error {
	var saving sync.WaitGroup
	defer saving.Wait()
	saving.Go(func() { _ = b.node.Flush(ctx) })

	patchCtx, cancel := context.WithTimeout(ctx, requestLimit)
	defer cancel()
	annotations, err := b.node.Annotate(patchCtx, o.pod.Pod, o.grants, o.booking.Devices)
	if err == nil {
		return nil
	}
	if errors.Is(err, cluster.ErrPodGone) {
		return fmt.Errorf("the chips were booked for %s, but %w", ledger.OwnerOf(o.pod.Pod), err)
	}
	for _, key := range []string{mindcluster.RealDevicesAnnotation, o.state.Names.PodConfiguration} {
		if annotations[key] != "" && o.pod.Reads(key) {
			return fmt.Errorf("the pod reads its annotation %s, which could not be written: %w", key, err)
		}
	}
	b.log.WithError(err).Warnf("The annotations of %s will be written later", ledger.OwnerOf(o.pod.Pod))
	return nil
}
