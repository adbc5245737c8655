package volcano

import (
	"cmp"
	"math"
	"slices"
	"strconv"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/mindcluster"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/podresources"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/ledger"
)

// Admission is an Allocate call, which names no pod, with the clues to its pod.
type Admission struct {
	framework.Request
	// Listing is nil if the kubelet has no pod-resources socket.
	Listing *podresources.Snapshot
	Pods    []cluster.Pod
	// Fresh says that Pods were just read from the API server, and Final that it
	// was asked, so that there is nothing better to wait for.
	Fresh, Final bool
	Grants       []ledger.Grant
}

// Candidate is a pod that the call may be for.
type Candidate struct {
	cluster.Pod
	// Held are its grants of the resource so far.
	Held []ledger.Grant
	// Running are its IDs that belong to containers that keep running.
	Running []framework.DeviceID
}

// Candidates returns the pods that the call may be for. Any number but one
// calls for a fresher view.
//
// The kubelet admits one pod at a time, and lists it but none of those queued
// behind it. So the pod is the listed one that has a container of this size
// still to serve.
func (a Admission) Candidates() []Candidate {
	if a.Listing == nil {
		return a.guess()
	}
	var waiting, started []Candidate
	for _, listed := range a.Listing.Pods {
		served := map[string]bool{}
		var running []framework.DeviceID
		for _, container := range listed.Containers {
			ids := container.Devices[a.Resource]
			served[container.Name], running = len(ids) > 0, append(running, ids...)
		}
		pod, cached := ledger.Owner{Namespace: listed.Namespace, Name: listed.Name}.In(a.Pods)
		if !cached && !a.Final && len(running) == 0 {
			return nil
		}
		c := a.candidate(pod)
		c.Running = running
		switch {
		case !cached || pod.Terminal() || !a.fits(c, served):
		case !a.Fresh && len(c.Held) == 0 && pod.Annotations[mindcluster.KubeletDevicesAnnotation] != "":
			// It has been served and holds nothing, so a namesake has replaced it.
		case !pod.Started:
			waiting = append(waiting, c)
		default:
			started = append(started, c)
		}
	}
	// A pod that has started is allocated again only if the kubelet has lost its
	// checkpoint. In a cache it is more likely the namesake of a new pod.
	if len(waiting) == 0 && a.Fresh {
		return started
	}
	return waiting
}

func (a Admission) candidate(pod cluster.Pod) Candidate {
	c := Candidate{Pod: pod}
	for _, grant := range a.Grants {
		if grant.Resource == a.Resource && grant.Owner.Is(ledger.OwnerOf(pod)) {
			c.Held = append(c.Held, grant)
		}
	}
	return c
}

// fits reports whether the pod has a container of the call's size, and either
// lacks devices or has had these IDs before.
func (a Admission) fits(c Candidate, served map[string]bool) bool {
	sized, unserved := false, len(c.Held) < Demand(c.Pod, a.Resource)
	for _, container := range c.Containers {
		size := container.Limits[ascend.Resource(a.Resource)]
		sized = sized || size == len(a.IDs)
		unserved = unserved || served != nil && size > 0 && container.Kind != cluster.InitContainer && !served[container.Name]
	}
	return sized && (unserved || slices.ContainsFunc(c.Held, func(g ledger.Grant) bool { return slices.Contains(a.IDs, g.ID) }))
}

// guess does without the kubelet's word: a pod whose admission has begun comes
// first, then the one that Volcano placed first.
func (a Admission) guess() []Candidate {
	var candidates []Candidate
	for _, pod := range a.Pods {
		c := a.candidate(pod)
		_, booked := pod.Annotations[string(a.Resource)]
		marked := pod.Annotations[mindcluster.PredicateTimeAnnotation] == mindcluster.PredicateTimeServed
		if !booked || pod.Terminal() || pod.Deleting || pod.Started || marked && len(c.Held) == 0 || !a.fits(c, nil) {
			continue
		}
		for _, grant := range c.Held {
			c.Running = append(c.Running, grant.ID)
		}
		if slices.ContainsFunc(c.Running, func(id framework.DeviceID) bool { return slices.Contains(a.IDs, id) }) {
			// IDs come again, so an init container may have had the others too.
			c.Running = nil
			return []Candidate{c}
		}
		candidates = append(candidates, c)
	}
	slices.SortStableFunc(candidates, func(x, y Candidate) int {
		return cmp.Or(cmp.Compare(len(y.Held), len(x.Held)), cmp.Compare(placedAt(x.Pod), placedAt(y.Pod)))
	})
	return candidates[:min(1, len(candidates))]
}

func placedAt(pod cluster.Pod) uint64 {
	at, err := strconv.ParseUint(pod.Annotations[mindcluster.PredicateTimeAnnotation], 10, 64)
	if err != nil {
		return math.MaxUint64
	}
	return at
}

// Demand is how many IDs of a resource the pod ends up with: the most that its
// containers use at any one time.
func Demand(pod cluster.Pod, resource framework.ResourceName) int {
	running, peak := 0, 0
	for _, container := range pod.Containers {
		size := container.Limits[ascend.Resource(resource)]
		peak = max(peak, running+size)
		if container.Kind != cluster.InitContainer {
			running += size
		}
	}
	return peak
}
