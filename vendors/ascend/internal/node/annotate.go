package node

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/mindcluster"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/ledger"
	"github.com/berth/berth/vendors/ascend/internal/volcano"
)

// annotatePods records on each pod what it was given.
func (n *Node) annotatePods(s *State) {
	for _, pod := range s.Pods {
		if pod.Terminal() || pod.Deleting || pod.UID == n.owners.admitting || !n.asks(pod) {
			continue
		}
		var grants []ledger.Grant
		for _, grant := range s.Grants {
			if grant.Owner.Is(ledger.OwnerOf(pod)) {
				grants = append(grants, grant)
			}
		}
		if len(grants) == 0 || slices.ContainsFunc(grants, unnamed) {
			continue
		}
		// What only an init container had is no part of a rank table, unless the
		// scheduler counts on it.
		if !n.config.Mode.Placeholders(grants[0].Resource) && slices.ContainsFunc(grants, func(g ledger.Grant) bool { return g.Shown }) {
			grants = slices.DeleteFunc(grants, func(g ledger.Grant) bool { return !g.Shown })
		}
		n.link.AnnotatePod(pod.PodRef, n.annotations(s, pod, grants, nil))
	}
}

// unnamed reports whether the device is unknown, or only its chip and size are.
func unnamed(g ledger.Grant) bool { return g.Device == nil || g.Device.Virtual() && g.Device.VNPU == 0 }

// Annotate writes the annotations of a pod whose grants were just entered, and
// returns them. booked includes the devices that its later containers will get.
// After a failure they are written in the background.
func (n *Node) Annotate(ctx context.Context, pod cluster.Pod, grants []ledger.Grant, booked []ascend.Device) (map[string]string, error) {
	defer n.update(func() { n.owners.admitting = "" })
	annotations := n.annotations(n.State(), pod, grants, booked)
	if len(annotations) == 0 {
		return nil, nil
	}
	return annotations, n.link.PatchPod(ctx, pod.PodRef, annotations)
}

// annotations returns those that a pod with the grants lacks or has wrong.
func (n *Node) annotations(s *State, pod cluster.Pod, grants []ledger.Grant, booked []ascend.Device) map[string]string {
	resource := grants[0].Resource
	placeholders := n.config.Mode.Placeholders(resource)
	devices := slices.Clone(booked)
	var ids, given []ascend.DeviceName
	for _, grant := range grants {
		ids = append(ids, ascend.DeviceName(grant.ID))
		if !slices.Contains(devices, *grant.Device) {
			devices = append(devices, *grant.Device)
		}
	}
	var chips []ascend.PhysicalID
	for _, device := range devices {
		chips, given = append(chips, device.Chip), append(given, s.realName(device))
	}

	want := map[string]string{}
	static := !placeholders && devices[0].Virtual()
	right := true
	if !static {
		text := mindcluster.JoinNames(ids)
		want[mindcluster.KubeletDevicesAnnotation] = text
		right = pod.Annotations[mindcluster.RealDevicesAnnotation] == text
		if placeholders {
			// The scheduler may have written it, in its own order and for all containers.
			recorded := volcano.Given(s.Inventory, s.Names, pod)
			text = mindcluster.JoinNames(given)
			right = !slices.ContainsFunc(devices, func(d ascend.Device) bool { return !slices.Contains(recorded, d) }) &&
				(booked == nil || len(recorded) == len(devices))
			if physical := s.respelt(pod, recorded); right && physical != "" {
				want[mindcluster.RealDevicesAnnotation] = physical
			}
		}
		if !right {
			want[mindcluster.RealDevicesAnnotation] = text
		}
	}
	if _, placed := pod.Annotations[mindcluster.PredicateTimeAnnotation]; placed && placeholders {
		want[mindcluster.PredicateTimeAnnotation] = mindcluster.PredicateTimeServed
	}
	// A running job's rank table must not change, so this is written once, and again
	// only to add rank levels that were not known then.
	self, known := n.link.Node()
	ranked := s.Inventory.Family != ascend.FamilyA5 || s.ranked
	present := pod.Annotations[s.Names.PodConfiguration]
	if known && ranked && (!right || present == "" || len(s.Ranks.Levels) > 0) {
		described := mindcluster.Pod{Name: pod.Name, UID: string(pod.UID), HostIP: self.InternalIP, Chips: chips, StaticVNPU: static, NodeLabels: self.Labels}
		text, ok := s.hardware().PodConfiguration(described)
		if ok && (!right || present == "" || strings.Count(text, `"level":`) > strings.Count(present, `"level":`)) {
			want[s.Names.PodConfiguration] = text
		}
	}
	maps.DeleteFunc(want, func(key, value string) bool { return pod.Annotations[key] == value })
	return want
}

// respelt returns a new record of the pod's devices if the present one has an A5's
// logic IDs, which the scheduler would take from the physical names.
func (s *State) respelt(pod cluster.Pod, recorded []ascend.Device) string {
	written, _ := volcano.ParseReal(s.Names, pod.Annotations[mindcluster.RealDevicesAnnotation])
	if !slices.ContainsFunc(recorded, func(d ascend.Device) bool { return !slices.Contains(written, d) }) {
		return ""
	}
	var names []ascend.DeviceName
	for _, device := range recorded {
		names = append(names, s.Names.Device(device))
	}
	return mindcluster.JoinNames(names)
}

// realName names a device for the scheduler, which counts a chip's vNPU groups.
func (s *State) realName(device ascend.Device) ascend.DeviceName {
	name := s.Names.Device(device)
	chip, _ := s.Chip(device.Chip)
	for _, vnpu := range chip.VNPUs {
		if vnpu.ID == device.VNPU {
			return mindcluster.InGroup(name, vnpu.Group)
		}
	}
	return name
}
