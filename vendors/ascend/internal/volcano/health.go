package volcano

import (
	"slices"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
)

// Chip is a chip behind a pool of placeholder IDs.
type Chip struct {
	ID      ascend.PhysicalID
	Healthy bool
	// Reason is also set on a healthy chip that takes no new pods.
	Reason string
	// Size is the number of IDs that add up to the chip.
	Size int
}

// Held maps the IDs that pods hold to their chips; to nil where that is unknown.
type Held map[framework.DeviceID]*ascend.PhysicalID

// List gives the kubelet's list for placeholder IDs. A held ID has the health of
// the chip that its pod really got, and is listed even if ids lacks it, because
// otherwise the next kubelet restart would kill that pod. What remains of the
// unhealthy chips is taken from the free IDs, so that the count is right.
func List(ids []framework.DeviceID, chips []Chip, held Held) []framework.Device {
	reasons := map[framework.DeviceID]string{}
	taken := map[ascend.PhysicalID]int{}
	listed := map[framework.DeviceID]bool{}
	var free, strays []framework.DeviceID
	for _, id := range ids {
		listed[id] = true
		if _, isHeld := held[id]; !isHeld {
			free = append(free, id)
		}
	}
	slices.Sort(free)
	unknown := false
	for id, on := range held {
		if !listed[id] {
			strays = append(strays, id)
		}
		if on == nil {
			unknown = true
			continue
		}
		taken[*on]++
		if i := slices.IndexFunc(chips, func(c Chip) bool { return c.ID == *on }); i >= 0 && !chips[i].Healthy {
			reasons[id] = chips[i].Reason
		}
	}
	slices.Sort(strays)

	// One entry for each ID's worth of chip that no pod is known to hold.
	var loose []Chip
	for _, chip := range chips {
		chip.Healthy = chip.Healthy && (chip.Reason == "" || chip.Size == 1 || unknown)
		loose = append(loose, slices.Repeat([]Chip{chip}, max(0, chip.Size-taken[chip.ID]))...)
	}
	// Whole chips pair with the free IDs by position, as in MindCluster. Where
	// positions mean nothing, the faults come first so that none is left over.
	if unknown || len(loose) > len(free) || slices.ContainsFunc(chips, func(c Chip) bool { return c.Size > 1 }) {
		faulty := slices.DeleteFunc(slices.Clone(loose), func(c Chip) bool { return c.Healthy })
		loose = slices.Concat(faulty, slices.DeleteFunc(loose, func(c Chip) bool { return !c.Healthy }))
	}
	for i, id := range free {
		if i >= len(loose) {
			reasons[id] = "no chip is left for this ID"
		} else if !loose[i].Healthy {
			reasons[id] = loose[i].Reason
		}
	}

	devices := make([]framework.Device, 0, len(ids)+len(strays))
	for _, id := range slices.Concat(ids, strays) {
		reason, unhealthy := reasons[id]
		devices = append(devices, framework.Device{ID: id, Healthy: !unhealthy, Reason: reason})
	}
	return devices
}
