package framework

import "context"

// Strategy is the vendor's half of a device plugin. It may also implement
// [Preferrer], [PreStarter] and [SendObserver].
type Strategy interface {
	// Watch calls publish with every resource and all its devices, as soon as
	// it knows them and again on each change, until ctx ends. Run calls it
	// once. publish never blocks, copies what it keeps, and may be called from
	// any goroutine. A resource that is left out stops being served.
	//
	// Publish true health from the first call on: the kubelet acts on a list
	// at once. Returning before ctx ends, with or without an error, ends Run
	// with an error.
	Watch(ctx context.Context, publish func([]Resource)) error

	// Allocate prepares one container. The framework has checked that the IDs
	// are published ones, distinct and at least one, and has sorted them as
	// strings. It has not checked their health.
	//
	// Calls may be concurrent, and may name an ID again, because the kubelet
	// passes an init container's devices on to later containers. Nothing says
	// when devices are free again. ctx has a deadline. An error, a panic or an
	// overrun fails the pod for good, and the error's text becomes the pod's
	// status message, so write it for the pod's owner.
	Allocate(ctx context.Context, r Request) (Allocation, error)
}

// Preferrer is a Strategy that tells the kubelet which devices go well
// together.
type Preferrer interface {
	// Prefer picks r.Size of r.Available, including all of r.MustInclude. It
	// is called just before Allocate and must change nothing. The answer is
	// advice: after an error, a panic, an overrun or an answer that breaks
	// these rules the kubelet chooses by itself, and the pod does not fail.
	// Return nil for no preference.
	Prefer(ctx context.Context, r PreferenceRequest) ([]DeviceID, error)
}

// PreStarter is a Strategy that has work to do before a container starts.
type PreStarter interface {
	// PreStart precedes every attempt to create a container that holds the
	// devices, restarts included. ctx has a deadline. After an error the
	// kubelet tries again later.
	PreStart(ctx context.Context, r Request) error
}

// SendObserver is a Strategy that needs to know what the kubelet has been told,
// for example to take a device out of service only once it is withdrawn.
type SendObserver interface {
	// Sent reports that r has been written to the kubelet's stream. Lists that
	// were overtaken before they could be sent are not reported, and each new
	// stream reports the current list again. Calls for one resource come in
	// order. Sent must neither block nor modify r.
	Sent(r Resource)
}

// ResourceName is an extended resource that pods ask for, such as
// "example.com/accel".
type ResourceName string

// DeviceID names a device within its resource. The kubelet stores it, so it
// must mean the same device after a restart of the plugin.
type DeviceID string

// NUMANode is the number of a NUMA node of the host.
type NUMANode int

// Resource is one extended resource with all its devices.
type Resource struct {
	Name ResourceName

	// Socket is the stem of the resource's socket files. The default is the
	// part of Name after the slash. The framework does not register while
	// another plugin answers on "<Socket>.sock", so a plugin that replaces an
	// older one sets that plugin's stem here.
	Socket string

	// Devices are sent to the kubelet in this order.
	Devices []Device
}

// Device is one allocatable unit of a resource.
type Device struct {
	ID DeviceID

	// Healthy devices are offered to new pods. Turning one unhealthy leaves
	// its pod running, but can kill that pod at the next kubelet restart.
	Healthy bool

	// Reason says why the device is not healthy. It is logged; the kubelet's
	// API has no place for it.
	Reason string

	// NUMANodes are hints for the kubelet's Topology Manager. Under a strict
	// policy they decide whether a pod is admitted.
	NUMANodes []NUMANode
}

// Request names the devices of one container.
type Request struct {
	Resource ResourceName
	IDs      []DeviceID
}

// PreferenceRequest asks for the best devices for one container. Both lists
// hold published IDs only and are sorted as strings.
type PreferenceRequest struct {
	Resource ResourceName

	// Available are the devices to choose from, MustInclude among them.
	Available []DeviceID

	// MustInclude are devices that the container inherits from an init
	// container.
	MustInclude []DeviceID

	// Size is the container's full count, from 1 to len(Available).
	Size int
}

// Allocation is what a container is given. The kubelet stores it and uses it
// again whenever the container restarts, so everything that it names must
// outlive the plugin.
type Allocation struct {
	// Env is added to the container's environment. The pod's spec overrides it.
	Env map[string]string

	DeviceNodes []DeviceNode
	Mounts      []Mount

	// Annotations go to the container runtime, not on the pod.
	Annotations map[string]string

	CDIDevices []CDIName
}

// DeviceNode is a device file of the host that a container may open.
type DeviceNode struct {
	HostPath string

	// ContainerPath is where the container sees it. The default is HostPath.
	ContainerPath string

	// Permissions are cgroup device rights, some of "rwm". The default is "rw".
	Permissions string
}

// Mount is a file or folder of the host that is bound into a container. The
// runtime creates a missing HostPath as an empty folder.
type Mount struct {
	HostPath string

	// ContainerPath is where the container sees it. The default is HostPath.
	ContainerPath string

	ReadOnly bool
}

// CDIName is a fully qualified CDI device, such as "example.com/accel=0".
type CDIName string
