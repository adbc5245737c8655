package volcano

import (
	"slices"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/mindcluster"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
)

// Named returns the devices that a pod's annotations name, whether as booked or
// as given. Annotations that cannot be read name none.
func Named(inv ascend.Inventory, names ascend.Names, pod cluster.Pod) []ascend.Device {
	return slices.Concat(booked(inv, names, pod, names.Resource), booked(inv, names, pod, ascend.CoreResource), Given(inv, names, pod))
}

func booked(inv ascend.Inventory, names ascend.Names, pod cluster.Pod, resource ascend.Resource) []ascend.Device {
	var booking Booking
	if text, ok := pod.Annotations[string(resource)]; ok && resource == ascend.CoreResource {
		booking, _ = ParseCores(inv, text)
	} else if ok {
		booking, _ = ParseChips(inv, names, text)
	}
	return booking.Devices
}

// Given returns the devices that a pod's annotations say it was given, or none.
func Given(inv ascend.Inventory, names ascend.Names, pod cluster.Pod) []ascend.Device {
	text, ok := pod.Annotations[mindcluster.RealDevicesAnnotation]
	if !ok {
		return nil
	}
	// On the A5, Volcano and MindCluster v26.0 write logic IDs here, and others
	// physical ones. The booking is the same chips, and always has logic IDs.
	if _, ok := pod.Annotations[string(names.Resource)]; ok && inv.Family.Traits().LogicNumbers {
		return booked(inv, names, pod, names.Resource)
	}
	devices, _ := ParseReal(names, text)
	return devices
}

// Rebuild pairs all the IDs of a pod that was admitted unseen with the devices
// that its annotations name. It reports false if the IDs speak for themselves; an
// annotation that cannot be read gives no pairs.
func Rebuild(inv ascend.Inventory, names ascend.Names, resource framework.ResourceName, ids []framework.DeviceID, pod cluster.Pod) (Pairs, bool) {
	_, hasBooking := pod.Annotations[string(resource)]
	_, hasRecord := pod.Annotations[mindcluster.RealDevicesAnnotation]
	devices := Given(inv, names, pod)
	// A variable of the pod's spec overrides the plugin's.
	overridden := slices.ContainsFunc(pod.Containers, func(c cluster.Container) bool {
		return c.AnnotationEnv["ASCEND_VISIBLE_DEVICES"] == string(names.Resource)
	})
	if booking := booked(inv, names, pod, ascend.Resource(resource)); len(devices) == 0 || overridden && len(booking) > 0 {
		devices = booking
	}
	if len(devices) == 0 {
		return nil, hasBooking || hasRecord
	}
	// A pod from before Volcano has the chips that its IDs name, and no record of
	// those that only an init container had.
	foreign := func(d ascend.Device) bool { return !slices.Contains(ids, framework.DeviceID(names.Device(d))) }
	if !hasBooking && !slices.ContainsFunc(devices, foreign) {
		return nil, false
	}
	size := (len(ids) + len(devices) - 1) / len(devices)
	if _, err := names.Parse(ascend.DeviceName(ids[0])); err == nil {
		size = 1 // The IDs are whole chips, not cores or shares.
	}
	return Booking{Size: size}.place(ids, devices, nil), true
}
