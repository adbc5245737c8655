package kubelettest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/berth/berth/framework"
)

// Pod is as much of a pod as device allocation looks at.
type Pod struct {
	// Namespace defaults to "default", and UID to one made from both names.
	Namespace, Name, UID string

	// Containers are admitted in this order, except that Init and Sidecar
	// containers go before all App containers.
	Containers []Container
}

// Container is a container of a Pod.
type Container struct {
	Name     string
	Kind     Kind
	Requests []Request
}

// Kind is the role of a container in its pod.
type Kind int

const (
	// App is an ordinary container.
	App Kind = iota

	// Init is a plain init container. It has finished by the time that Admit
	// returns. Later containers reuse its devices, and the pod keeps the rest.
	Init

	// Sidecar is an init container that keeps running, and keeps its devices.
	Sidecar
)

// Request is a container's demand for one resource.
type Request struct {
	Resource framework.ResourceName
	Count    int

	// IDs, if set, replace Count and the kubelet's choice: they are allocated
	// in this order and no preference is asked for. Each must be healthy and
	// free, or left by an Init container of the pod.
	IDs []framework.DeviceID
}

// NewPod returns a pod whose one container, "main", asks for count devices.
func NewPod(name string, resource framework.ResourceName, count int) Pod {
	return Pod{Name: name, Containers: []Container{{Name: "main", Requests: []Request{{Resource: resource, Count: count}}}}}
}

// Grant is what one container got of one resource.
type Grant struct {
	Container string
	Resource  framework.ResourceName

	// IDs are sorted as strings, which is not how the plugin got them.
	IDs []framework.DeviceID

	Allocation framework.Allocation
}

// Killed is a pod that did not survive [Kubelet.Readmit].
type Killed struct {
	Pod Pod
	Err error
}

// ErrNotStarted marks a failure of the plugin's PreStart. The pod stays
// admitted, and [Kubelet.StartContainer] tries again.
var ErrNotStarted = errors.New("the container was not started")

type pod struct {
	Pod
	grants  []grant
	running map[string]bool
	ended   bool // it stays in the checkpoint until the next admission
}

type grant struct {
	Grant
	numa     map[framework.DeviceID][]framework.NUMANode
	response *pluginapi.ContainerAllocateResponse
}

func (p Pod) withDefaults() Pod {
	p.Namespace = cmp.Or(p.Namespace, "default")
	p.UID = cmp.Or(p.UID, "uid-"+p.Namespace+"-"+p.Name)
	return p
}

// Admit allocates the pod's devices and starts its containers, one pod at a
// time and with no deadline but that of ctx. It returns the grants in the order
// of allocation. After an error, other than [ErrNotStarted], the pod has failed
// for good and holds nothing; the text is what its status would say.
func (k *Kubelet) Admit(ctx context.Context, spec Pod) ([]Grant, error) {
	p := &pod{Pod: spec.withDefaults(), running: map[string]bool{}}
	p.Containers = slices.Concat(
		slices.DeleteFunc(slices.Clone(spec.Containers), func(c Container) bool { return c.Kind == App }),
		slices.DeleteFunc(slices.Clone(spec.Containers), func(c Container) bool { return c.Kind != App }))
	grants, err := k.admit(ctx, p)
	if err != nil {
		return nil, err
	}
	for _, c := range p.Containers {
		if err := k.StartContainer(ctx, spec, c.Name); err != nil {
			return grants, err
		}
	}
	return grants, nil
}

func (k *Kubelet) admit(ctx context.Context, p *pod) ([]Grant, error) {
	select {
	case k.admitting <- struct{}{}:
		defer func() { <-k.admitting }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if err := k.add(p); err != nil {
		return nil, err
	}
	var grants []Grant
	reusable := map[framework.ResourceName][]framework.DeviceID{}
	for _, c := range p.Containers {
		for _, r := range c.Requests {
			if r.Count = cmp.Or(len(r.IDs), r.Count); r.Count <= 0 {
				continue
			}
			g, err := k.grant(ctx, p, c.Name, r, reusable[r.Resource])
			if err != nil {
				k.mu.Lock()
				p.ended = true
				k.mu.Unlock()
				return nil, fmt.Errorf("UnexpectedAdmissionError: Allocate failed due to %w, which is unexpected", err)
			}
			grants = append(grants, g)
			reusable[r.Resource] = without(reusable[r.Resource], g.IDs)
			if c.Kind == Init {
				reusable[r.Resource] = append(reusable[r.Resource], g.IDs...)
			}
		}
	}
	return grants, nil
}

func (k *Kubelet) add(p *pod) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.life == nil {
		return errors.New("the kubelet is stopped")
	}
	if _, err := k.find(p.Pod); err == nil {
		return fmt.Errorf("pod %s is already on the node", p.UID)
	}
	k.pods = append(slices.DeleteFunc(k.pods, func(o *pod) bool { return o.ended }), p)
	return nil
}

// grant serves one request. It holds no lock while it calls the plugin, which
// may ask the pod-resources API meanwhile.
func (k *Kubelet) grant(ctx context.Context, p *pod, container string, r Request, reusable []framework.DeviceID) (Grant, error) {
	k.mu.Lock()
	e, list := k.resource(r.Resource).current, k.resource(r.Resource).list
	err := k.checkHealthy(r.Resource, nil)
	var free []framework.DeviceID
	if err == nil {
		free = k.shuffled(without(list.Healthy(), k.held(r.Resource)))
		reusable = k.shuffled(reusable)
	}
	k.mu.Unlock()
	if err != nil {
		return Grant{}, err
	}
	if e == nil {
		return Grant{}, fmt.Errorf("unknown Device Plugin %s", r.Resource)
	}

	ids, err := choose(ctx, e, r, reusable, free)
	if err != nil {
		return Grant{}, err
	}
	if len(r.IDs) == 0 {
		k.mu.Lock()
		ids = k.shuffled(ids)
		k.mu.Unlock()
	}
	resp, err := e.allocate(ctx, ids)
	if err != nil {
		return Grant{}, err
	}

	g := grant{
		Grant:    Grant{Container: container, Resource: r.Resource, IDs: slices.Sorted(slices.Values(ids))},
		numa:     map[framework.DeviceID][]framework.NUMANode{},
		response: resp,
	}
	for _, d := range list.Devices {
		if _, found := slices.BinarySearch(g.IDs, d.ID); found {
			g.numa[d.ID] = d.NUMANodes
		}
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	p.grants = append(p.grants, g)
	g.IDs, g.Allocation = slices.Clone(g.IDs), allocationOf(resp)
	return g.Grant, k.writeCheckpoint()
}

// choose takes an init container's devices first, then preferred ones, then any.
func choose(ctx context.Context, e *endpoint, r Request, reusable, free []framework.DeviceID) ([]framework.DeviceID, error) {
	available := slices.Concat(free, reusable)
	switch {
	case len(r.IDs) > 0:
		if taken := without(r.IDs, available); len(taken) > 0 {
			return nil, fmt.Errorf("the forced devices %v of %s are not healthy and free", taken, r.Resource)
		}
		return r.IDs, nil
	case r.Count <= len(reusable):
		return reusable[:r.Count], nil
	case r.Count > len(available):
		return nil, fmt.Errorf("requested number of devices unavailable for %s. Requested: %d, Available: %d",
			r.Resource, r.Count-len(reusable), len(free))
	case !e.options.GetPreferredAllocationAvailable:
		return slices.Concat(reusable, free)[:r.Count], nil
	}
	preferred, err := e.prefer(ctx, framework.PreferenceRequest{Available: available, MustInclude: reusable, Size: r.Count})
	if err != nil {
		return nil, fmt.Errorf("device plugin GetPreferredAllocation rpc failed with err: %w", err)
	}
	others := without(free, preferred)
	return slices.Concat(reusable, without(free, others), others)[:r.Count], nil
}

// StartContainer starts a container of an admitted pod, or starts it again,
// with the plugin's PreStart if it has one. Allocate is not repeated.
func (k *Kubelet) StartContainer(ctx context.Context, spec Pod, container string) error {
	if err := k.StopContainer(spec, container); err != nil {
		return err
	}
	k.mu.Lock()
	p, err := k.find(spec)
	var grants []grant
	if err == nil {
		grants = p.grants
	}
	k.mu.Unlock()
	if err != nil {
		return err
	}
	for _, g := range grants {
		if g.Container == container {
			if err := k.preStart(ctx, g.Grant); err != nil {
				return fmt.Errorf("%w: PreStart of %s: %w", ErrNotStarted, container, err)
			}
		}
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	p.running[container] = slices.ContainsFunc(p.Containers, func(c Container) bool { return c.Name == container && c.Kind != Init })
	return nil
}

func (k *Kubelet) preStart(ctx context.Context, g Grant) error {
	e, err := k.endpoint(g.Resource)
	if err != nil {
		// With the plugin away, the options that it last reported decide.
		for _, r := range slices.Backward(k.Registrations()) {
			if r.Resource == g.Resource && r.Err == nil {
				if !r.PreStarts {
					return nil
				}
				break
			}
		}
		return err
	}
	if !e.options.PreStartRequired {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, pluginapi.KubeletPreStartContainerRPCTimeoutInSecs*time.Second)
	defer cancel()
	_, err = e.PreStartContainer(ctx, &pluginapi.PreStartContainerRequest{DevicesIds: convert[string](g.IDs)})
	return err
}

// StopContainer leaves a container as in crash back-off: it holds its devices
// but does not run.
func (k *Kubelet) StopContainer(spec Pod, container string) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	p, err := k.find(spec)
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(p.Containers, func(c Container) bool { return c.Name == container }) {
		return fmt.Errorf("pod %s has no container %q", p.UID, container)
	}
	p.running[container] = false
	return nil
}

// Remove ends the pod with the UID of spec and frees its devices. The plugin is
// not told, and the checkpoint keeps the pod until another has been admitted.
func (k *Kubelet) Remove(spec Pod) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	p, err := k.find(spec)
	if err == nil {
		p.ended = true
	}
	return err
}

// Readmit admits all pods again, as a real kubelet does 0.2 to 0.7 seconds
// after a restart; here the caller picks the moment. A running container always
// passes. Any other, a finished Init container too, needs a current list in
// which its devices are healthy, or its whole pod is removed and returned.
func (k *Kubelet) Readmit() []Killed {
	k.admitting <- struct{}{}
	defer func() { <-k.admitting }()
	k.mu.Lock()
	defer k.mu.Unlock()
	var killed []Killed
	for _, p := range k.pods {
		for _, g := range p.grants {
			if p.ended || p.running[g.Container] {
				continue
			}
			if err := k.checkHealthy(g.Resource, g.IDs); err != nil {
				p.ended = true
				killed = append(killed, Killed{Pod: p.Pod, Err: fmt.Errorf("container %s: %w", g.Container, err)})
			}
		}
	}
	return killed
}

// The methods below are called with k.mu held.

func (k *Kubelet) find(spec Pod) (*pod, error) {
	uid := spec.withDefaults().UID
	for _, p := range k.pods {
		if p.UID == uid && !p.ended {
			return p, nil
		}
	}
	return nil, fmt.Errorf("pod %s is not on the node", uid)
}

func (k *Kubelet) checkHealthy(name framework.ResourceName, ids []framework.DeviceID) error {
	l := k.resource(name).list
	if l == nil || len(l.Healthy()) == 0 {
		return fmt.Errorf("no healthy devices present; cannot allocate unhealthy devices %s", name)
	}
	if len(without(ids, l.Healthy())) > 0 {
		return fmt.Errorf("previously allocated devices are no longer healthy; cannot allocate unhealthy devices %s", name)
	}
	return nil
}

func (k *Kubelet) held(name framework.ResourceName) []framework.DeviceID {
	var ids []framework.DeviceID
	for _, p := range k.pods {
		for _, g := range p.grants {
			if !p.ended && g.Resource == name {
				ids = append(ids, g.IDs...)
			}
		}
	}
	return ids
}

// shuffled returns the distinct ids in an order that depends on the seed only.
func (k *Kubelet) shuffled(ids []framework.DeviceID) []framework.DeviceID {
	ids = slices.Compact(slices.Sorted(slices.Values(ids)))
	k.random.Shuffle(len(ids), func(i, j int) { ids[i], ids[j] = ids[j], ids[i] })
	return ids
}

func without(ids, drop []framework.DeviceID) []framework.DeviceID {
	drop = slices.Sorted(slices.Values(drop))
	return slices.DeleteFunc(slices.Clone(ids), func(id framework.DeviceID) bool {
		_, found := slices.BinarySearch(drop, id)
		return found
	})
}
