package framework

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/sirupsen/logrus"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
)

// maxErrorText bounds, in characters, what ends up in a pod's status.
const maxErrorText = 1024

var (
	errPanic   = errors.New("the device plugin hit a bug")
	errInvalid = errors.New("invalid request")
)

// protect turns a panic of f into an error, and logs its stack.
func protect(log logrus.FieldLogger, f func() error) (err error) {
	defer func() {
		if v := recover(); v != nil {
			err = fmt.Errorf("%w: %v", errPanic, v)
			log.WithField("stack", string(debug.Stack())).Errorf("The strategy panicked: %v", v)
		}
	}()
	return f()
}

// call runs f, which calls the Strategy, and abandons it at the deadline. The
// caller may read what f wrote only if call returns nil.
func (s *server) call(ctx context.Context, f func(context.Context) error) error {
	s.calls.Add(1)
	defer func() {
		s.lastCall.Store(new(time.Now()))
		s.calls.Add(-1)
	}()
	ctx, cancel := context.WithTimeout(ctx, s.plugin.CallTimeout)
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- protect(s.log, func() error { return f(ctx) }) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		if errors.Is(ctx.Err(), context.Canceled) {
			return errors.New("the caller hung up")
		}
		return fmt.Errorf("the device plugin did not answer within %v: %w", s.plugin.CallTimeout, ctx.Err())
	}
}

func (s *server) observe(method Method, began time.Time, err *error) {
	s.plugin.Observer.Call(s.name, method, time.Since(began), *err)
}

// refuse logs a failed call and words it for the kubelet.
func (s *server) refuse(method string, err error) error {
	code := codes.Unknown
	switch {
	case errors.Is(err, errInvalid):
		code = codes.InvalidArgument
	case errors.Is(err, errPanic):
		code = codes.Internal
	case errors.Is(err, context.DeadlineExceeded):
		code = codes.DeadlineExceeded
	}
	text := fmt.Sprintf("%.*s", maxErrorText, strings.ToValidUTF8(err.Error(), "?"))
	s.log.WithField(logrus.ErrorKey, text).Warnf("%s failed", method)
	return status.Error(code, text)
}

// request checks the IDs of one container.
func (l *list) request(raw []string) (Request, error) {
	if len(raw) == 0 {
		return Request{}, fmt.Errorf("%w: it names no device of %s", errInvalid, l.Name)
	}
	if len(raw) > len(l.Devices) {
		return Request{}, fmt.Errorf("%w: it names %d devices of %s, and this node has %d", errInvalid, len(raw), l.Name, len(l.Devices))
	}
	ids := sortedIDs(raw)
	for i, id := range ids {
		if !l.has(id) {
			return Request{}, fmt.Errorf("%w: this node has no device %.80q of %s", errInvalid, id, l.Name)
		}
		if i > 0 && id == ids[i-1] {
			return Request{}, fmt.Errorf("%w: it names device %.80q of %s twice", errInvalid, id, l.Name)
		}
	}
	return Request{Resource: l.Name, IDs: ids}, nil
}

func sortedIDs(raw []string) []DeviceID {
	ids := make([]DeviceID, len(raw))
	for i, id := range raw {
		ids[i] = DeviceID(id)
	}
	slices.Sort(ids)
	return ids
}

// Allocate checks every container before it prepares any.
func (s *server) Allocate(ctx context.Context, req *pluginapi.AllocateRequest) (_ *pluginapi.AllocateResponse, err error) {
	defer s.observe(MethodAllocate, time.Now(), &err)
	if len(req.ContainerRequests) == 0 {
		return nil, s.refuse("Allocate", fmt.Errorf("%w: it names no container", errInvalid))
	}
	l := s.list.Load()
	var requests []Request
	for _, c := range req.ContainerRequests {
		r, err := l.request(c.DevicesIds)
		if err != nil {
			return nil, s.refuse("Allocate", err)
		}
		requests = append(requests, r)
	}
	var allocations []Allocation
	err = s.call(ctx, func(ctx context.Context) error {
		for _, r := range requests {
			if err := ctx.Err(); err != nil {
				return err
			}
			a, err := s.plugin.strategy.Allocate(ctx, r)
			if err != nil {
				return err
			}
			allocations = append(allocations, a)
		}
		return nil
	})
	if err != nil {
		return nil, s.refuse("Allocate", err)
	}
	resp := &pluginapi.AllocateResponse{}
	for _, a := range allocations {
		resp.ContainerResponses = append(resp.ContainerResponses, a.toWire())
	}
	return resp, nil
}

func (a Allocation) toWire() *pluginapi.ContainerAllocateResponse {
	w := &pluginapi.ContainerAllocateResponse{Envs: a.Env, Annotations: a.Annotations}
	for _, n := range a.DeviceNodes {
		w.Devices = append(w.Devices, &pluginapi.DeviceSpec{
			HostPath: n.HostPath, ContainerPath: cmp.Or(n.ContainerPath, n.HostPath), Permissions: cmp.Or(n.Permissions, "rw"),
		})
	}
	for _, m := range a.Mounts {
		w.Mounts = append(w.Mounts, &pluginapi.Mount{
			HostPath: m.HostPath, ContainerPath: cmp.Or(m.ContainerPath, m.HostPath), ReadOnly: m.ReadOnly,
		})
	}
	for _, name := range a.CDIDevices {
		w.CdiDevices = append(w.CdiDevices, &pluginapi.CDIDevice{Name: string(name)})
	}
	return w
}

func (s *server) PreStartContainer(ctx context.Context, req *pluginapi.PreStartContainerRequest) (_ *pluginapi.PreStartContainerResponse, err error) {
	defer s.observe(MethodPreStart, time.Now(), &err)
	if starter, ok := s.plugin.strategy.(PreStarter); ok {
		r, err := s.list.Load().request(req.DevicesIds)
		if err == nil {
			err = s.call(ctx, func(ctx context.Context) error { return starter.PreStart(ctx, r) })
		}
		if err != nil {
			return nil, s.refuse("PreStart", err)
		}
	}
	return &pluginapi.PreStartContainerResponse{}, nil
}

// GetPreferredAllocation never fails, because that would fail the pod. An empty
// answer leaves the choice to the kubelet.
func (s *server) GetPreferredAllocation(ctx context.Context, req *pluginapi.PreferredAllocationRequest) (*pluginapi.PreferredAllocationResponse, error) {
	resp := &pluginapi.PreferredAllocationResponse{}
	for _, c := range req.ContainerRequests {
		began := time.Now()
		ids, err := s.prefer(ctx, c)
		s.observe(MethodPrefer, began, &err)
		if err != nil {
			s.log.WithError(err).Warn("No preference; the kubelet chooses the devices")
		}
		resp.ContainerResponses = append(resp.ContainerResponses, &pluginapi.ContainerPreferredAllocationResponse{DeviceIDs: ids})
	}
	return resp, nil
}

func (s *server) prefer(ctx context.Context, c *pluginapi.ContainerPreferredAllocationRequest) ([]string, error) {
	preferrer, ok := s.plugin.strategy.(Preferrer)
	if !ok {
		return nil, nil
	}
	l := s.list.Load()
	unknown := func(id DeviceID) bool { return !l.has(id) }
	size := int(c.AllocationSize)
	must := slices.Compact(sortedIDs(c.MustIncludeDeviceIDs))
	available := slices.DeleteFunc(slices.Compact(sortedIDs(slices.Concat(c.AvailableDeviceIDs, c.MustIncludeDeviceIDs))), unknown)
	if size < max(1, len(must)) || size > len(available) || slices.ContainsFunc(must, unknown) {
		return nil, fmt.Errorf("cannot choose %d of %d published devices so as to include the %d given", size, len(available), len(must))
	}

	// The Strategy gets copies, so that it cannot alter what it is checked against.
	r := PreferenceRequest{Resource: l.Name, Available: slices.Clone(available), MustInclude: slices.Clone(must), Size: size}
	var chosen []DeviceID
	err := s.call(ctx, func(ctx context.Context) (err error) {
		chosen, err = preferrer.Prefer(ctx, r)
		return err
	})
	if err != nil || len(chosen) == 0 {
		return nil, err
	}
	distinct := slices.Compact(slices.Sorted(slices.Values(chosen)))
	if len(chosen) != size || len(distinct) != size || !subset(distinct, available) || !subset(must, distinct) {
		return nil, fmt.Errorf("the strategy chose %.200s, which is not %d distinct available devices with all inherited ones", fmt.Sprint(chosen), size)
	}
	ids := make([]string, size)
	for i, id := range chosen {
		ids[i] = string(id)
	}
	return ids, nil
}

func subset(ids, sorted []DeviceID) bool {
	return !slices.ContainsFunc(ids, func(id DeviceID) bool {
		_, found := slices.BinarySearch(sorted, id)
		return !found
	})
}
