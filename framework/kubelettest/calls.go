package kubelettest

import (
	"context"
	"fmt"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/berth/berth/framework"
)

// Client returns the kubelet's own connection to the resource's plugin, for
// requests that no kubelet would make. It lasts as long as that stream.
func (k *Kubelet) Client(name framework.ResourceName) (pluginapi.DevicePluginClient, error) {
	e, err := k.endpoint(name)
	if err != nil {
		return nil, err
	}
	return e.DevicePluginClient, nil
}

// Allocate calls the plugin's Allocate for one container, with the IDs exactly
// as given. It involves no pod and records nothing. The plugin's error is
// returned as it came, with its gRPC code.
func (k *Kubelet) Allocate(ctx context.Context, name framework.ResourceName, ids ...framework.DeviceID) (framework.Allocation, error) {
	e, err := k.endpoint(name)
	if err != nil {
		return framework.Allocation{}, err
	}
	resp, err := e.allocate(ctx, ids)
	if err != nil {
		return framework.Allocation{}, err
	}
	return allocationOf(resp), nil
}

// Prefer calls the plugin's GetPreferredAllocation for one container, with the
// request exactly as given, whether or not the plugin offers that call.
func (k *Kubelet) Prefer(ctx context.Context, r framework.PreferenceRequest) ([]framework.DeviceID, error) {
	e, err := k.endpoint(r.Resource)
	if err != nil {
		return nil, err
	}
	return e.prefer(ctx, r)
}

func (e *endpoint) allocate(ctx context.Context, ids []framework.DeviceID) (*pluginapi.ContainerAllocateResponse, error) {
	resp, err := e.Allocate(ctx, &pluginapi.AllocateRequest{
		ContainerRequests: []*pluginapi.ContainerAllocateRequest{{DevicesIds: convert[string](ids)}},
	})
	if err != nil {
		return nil, err
	}
	if n := len(resp.ContainerResponses); n != 1 {
		return nil, fmt.Errorf("the plugin answered for %d containers instead of one", n)
	}
	return resp.ContainerResponses[0], nil
}

func (e *endpoint) prefer(ctx context.Context, r framework.PreferenceRequest) ([]framework.DeviceID, error) {
	resp, err := e.GetPreferredAllocation(ctx, &pluginapi.PreferredAllocationRequest{
		ContainerRequests: []*pluginapi.ContainerPreferredAllocationRequest{{
			AvailableDeviceIDs:   convert[string](r.Available),
			MustIncludeDeviceIDs: convert[string](r.MustInclude),
			AllocationSize:       int32(r.Size),
		}},
	})
	if err != nil || len(resp.ContainerResponses) == 0 {
		return nil, err
	}
	return convert[framework.DeviceID](resp.ContainerResponses[0].DeviceIDs), nil
}

func allocationOf(w *pluginapi.ContainerAllocateResponse) framework.Allocation {
	a := framework.Allocation{Env: w.Envs, Annotations: w.Annotations}
	for _, d := range w.Devices {
		a.DeviceNodes = append(a.DeviceNodes, framework.DeviceNode{HostPath: d.HostPath, ContainerPath: d.ContainerPath, Permissions: d.Permissions})
	}
	for _, m := range w.Mounts {
		a.Mounts = append(a.Mounts, framework.Mount{HostPath: m.HostPath, ContainerPath: m.ContainerPath, ReadOnly: m.ReadOnly})
	}
	for _, d := range w.CdiDevices {
		a.CDIDevices = append(a.CDIDevices, framework.CDIName(d.Name))
	}
	return a
}

func convert[To, From ~string](from []From) []To {
	var to []To
	for _, s := range from {
		to = append(to, To(s))
	}
	return to
}
