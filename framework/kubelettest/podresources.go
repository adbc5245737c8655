package kubelettest

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	podapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/internal/sock"
)

const (
	callsPerSecond = 100
	burst          = 10
)

// switchPodResources is called with k.lifecycle held.
func (k *Kubelet) switchPodResources(l *life, on bool) error {
	path := k.cfg.PodResourcesSocket
	if path == "" || on && l.podResources != nil {
		return nil
	}
	l.podResources.stop()
	l.podResources = nil
	if sock.Identify(path) == k.made[path] {
		_ = os.Remove(path) // If it stays, listen says so.
	}
	sock.RemoveStale(path)
	if !on {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return err
	}
	listener, err := k.listen(path)
	if err != nil {
		return err
	}
	// Real restarts are too far apart to share a tick of the file clock. Ours are not.
	if err := os.Chtimes(path, time.Time{}, time.Now()); err != nil {
		_ = listener.Close()
		return err
	}
	k.made[path] = sock.Identify(path)
	l.podResources = serve(listener, func(s *grpc.Server) {
		podapi.RegisterPodResourcesListerServer(s, &lister{k: k})
	})
	return nil
}

// lister is the pod-resources service. As before Kubernetes 1.34, it has no Get.
type lister struct {
	podapi.UnimplementedPodResourcesListerServer
	k *Kubelet

	tokens   float64 // guarded by k.mu
	refilled time.Time
}

func (s *lister) throttle() error {
	now := time.Now()
	s.tokens, s.refilled = min(burst, s.tokens+now.Sub(s.refilled).Seconds()*callsPerSecond), now
	if !s.k.cfg.RateLimit {
		return nil
	}
	if s.tokens < 1 {
		return status.Error(codes.ResourceExhausted, "rejected by rate limit")
	}
	s.tokens--
	return nil
}

func (s *lister) List(context.Context, *podapi.ListPodResourcesRequest) (*podapi.ListPodResourcesResponse, error) {
	s.k.mu.Lock()
	defer s.k.mu.Unlock()
	if err := s.throttle(); err != nil {
		return nil, err
	}
	resp := &podapi.ListPodResourcesResponse{}
	for _, p := range slices.Backward(s.k.pods) { // No order is promised, so avoid the natural one.
		if p.ended || s.k.faults.HidePods {
			continue
		}
		listed := &podapi.PodResources{Namespace: p.Namespace, Name: p.Name}
		for _, c := range p.Containers {
			if c.Kind == Init {
				continue
			}
			container := &podapi.ContainerResources{Name: c.Name}
			for _, g := range p.grants {
				for _, id := range slices.Backward(g.IDs) {
					if g.Container == c.Name {
						container.Devices = append(container.Devices, entries(g.Resource, id, g.numa[id])...)
					}
				}
			}
			listed.Containers = append(listed.Containers, container)
		}
		resp.PodResources = append(resp.PodResources, listed)
	}
	return resp, nil
}

func (s *lister) GetAllocatableResources(context.Context, *podapi.AllocatableResourcesRequest) (*podapi.AllocatableResourcesResponse, error) {
	s.k.mu.Lock()
	err := s.throttle()
	s.k.mu.Unlock()
	if err != nil {
		return nil, err
	}
	resp := &podapi.AllocatableResourcesResponse{}
	for name, l := range s.k.Lists() {
		for _, d := range l.Devices {
			if d.Healthy {
				resp.Devices = append(resp.Devices, entries(name, d.ID, d.NUMANodes)...)
			}
		}
	}
	return resp, nil
}

// entries describes one device, once for each of its NUMA nodes.
func entries(name framework.ResourceName, id framework.DeviceID, nodes []framework.NUMANode) []*podapi.ContainerDevices {
	all := make([]*podapi.ContainerDevices, max(1, len(nodes)))
	for i := range all {
		all[i] = &podapi.ContainerDevices{ResourceName: string(name), DeviceIds: []string{string(id)}}
		if len(nodes) > 0 {
			all[i].Topology = &podapi.TopologyInfo{Nodes: []*podapi.NUMANode{{ID: int64(nodes[i])}}}
		}
	}
	return all
}
