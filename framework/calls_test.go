package framework_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
)

func TestAllocateFillsInDefaultsAndLogsNothing(t *testing.T) {
	n := newNode(t)
	r := devices(accel, 11)
	r.Devices[2].Healthy = false
	v := newVendor(r)
	v.allocate = func(ctx context.Context, r framework.Request) (framework.Allocation, error) {
		_, bounded := ctx.Deadline()
		return framework.Allocation{
			Env:         map[string]string{"GOT": fmt.Sprint(r, bounded)},
			DeviceNodes: []framework.DeviceNode{{HostPath: "/dev/a"}, {HostPath: "/dev/b", ContainerPath: "/dev/c", Permissions: "r"}},
			Mounts:      []framework.Mount{{HostPath: "/lib", ReadOnly: true}, {HostPath: "/x", ContainerPath: "/y"}},
			Annotations: map[string]string{"k": "v"},
			CDIDevices:  []framework.CDIName{"example.com/accel=0"},
		}, nil
	}
	plugin := n.run(v)
	n.await(accel, 10)
	plugin.awaitLog("Registered")
	plugin.awaitLog("unhealthy")
	plugin.logs.Reset()

	got, err := n.Allocate(n.ctx, accel, "d2", "d10", "d0")
	check(t, err)
	want := framework.Allocation{
		Env: map[string]string{"GOT": "{example.com/accel [d0 d10 d2]} true"},
		DeviceNodes: []framework.DeviceNode{
			{HostPath: "/dev/a", ContainerPath: "/dev/a", Permissions: "rw"}, {HostPath: "/dev/b", ContainerPath: "/dev/c", Permissions: "r"},
		},
		Mounts:      []framework.Mount{{HostPath: "/lib", ContainerPath: "/lib", ReadOnly: true}, {HostPath: "/x", ContainerPath: "/y"}},
		Annotations: map[string]string{"k": "v"},
		CDIDevices:  []framework.CDIName{"example.com/accel=0"},
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
	if e := plugin.logs.LastEntry(); e != nil {
		t.Errorf("logged %q", e.Message)
	}
	if r := n.Registrations()[0]; r.Prefers || r.PreStarts {
		t.Errorf("a plain Strategy offers %+v", r)
	}
}

func TestEveryContainerIsCheckedBeforeAnyIsPrepared(t *testing.T) {
	n := newNode(t)
	var calls atomic.Int32
	v := newVendor(devices(accel, 2))
	v.allocate = func(context.Context, framework.Request) (framework.Allocation, error) {
		calls.Add(1)
		return framework.Allocation{}, nil
	}
	n.run(v)
	n.await(accel, 2)
	client, err := n.Client(accel)
	check(t, err)
	allocate := func(containers ...[]string) (*pluginapi.AllocateResponse, error) {
		req := &pluginapi.AllocateRequest{}
		for _, c := range containers {
			req.ContainerRequests = append(req.ContainerRequests, &pluginapi.ContainerAllocateRequest{DevicesIds: c})
		}
		return client.Allocate(n.ctx, req)
	}

	for want, bad := range map[string][]string{
		"names no device":        {},
		`no device "d9"`:         {"d0", "d9"},
		`no device ""`:           {""},
		`no device "xxxxxxxxxxx`: {strings.Repeat("x", 1<<20)},
		"twice":                  {"d1", "d1"},
		"names 3 devices":        {"d0", "d1", "d2"},
	} {
		_, err := allocate([]string{"d0"}, bad)
		wantError(t, err, want)
		if status.Code(err) != codes.InvalidArgument || len(err.Error()) > 300 {
			t.Errorf("got %.400v", err)
		}
	}
	if _, err := allocate(); status.Code(err) != codes.InvalidArgument {
		t.Errorf("no container: got %v", err)
	}
	if _, err := allocate([]string{strings.Repeat("x", 4<<20)}); status.Code(err) != codes.ResourceExhausted {
		t.Errorf("over 4 MiB: got %.400v", err)
	}
	if calls.Load() != 0 {
		t.Error("the Strategy saw an invalid request")
	}
	if resp, err := allocate([]string{"d1", "d0"}, []string{"d0"}); len(resp.GetContainerResponses()) != 2 {
		t.Errorf("two good containers: got %v, %v", resp, err)
	}
}

func TestBadStrategyFailsOnlyThatCall(t *testing.T) {
	n := newNode(t)
	n.cfg.CallTimeout = 500 * time.Millisecond
	v := newVendor(devices(accel, 5))
	v.allocate = func(_ context.Context, r framework.Request) (framework.Allocation, error) {
		switch r.IDs[0] {
		case "d1":
			return framework.Allocation{}, errors.New("chip 1 is resetting")
		case "d2":
			panic("oops")
		case "d3":
			<-n.ctx.Done()
		case "d4":
			return framework.Allocation{}, errors.New(strings.Repeat("long\xff", 1<<16))
		}
		return framework.Allocation{}, nil
	}
	plugin := n.run(v)
	n.await(accel, 5)
	for id, want := range map[framework.DeviceID]string{
		"d1": "Unknown desc = chip 1 is resetting",
		"d2": "Internal desc = the device plugin hit a bug: oops",
		"d3": "DeadlineExceeded desc = the device plugin did not answer within 500ms",
		"d4": "long?long?",
	} {
		_, err := n.Allocate(n.ctx, accel, id)
		wantError(t, err, want)
		if len(err.Error()) > 1100 {
			t.Errorf("the message has %d bytes", len(err.Error()))
		}
		_, err = n.Allocate(n.ctx, accel, "d0")
		check(t, err)
	}
	if !plugin.logged("calls_test.go") {
		t.Error("the panic's stack was not logged")
	}
	check(t, plugin.stop())
}

func TestShutdownAnswersTheCallInProgress(t *testing.T) {
	n := newNode(t)
	entered := make(chan struct{})
	v := newVendor(devices(accel, 1))
	v.allocate = func(ctx context.Context, _ framework.Request) (framework.Allocation, error) {
		close(entered)
		time.Sleep(quiet) // slow work
		return framework.Allocation{}, ctx.Err()
	}
	plugin := n.run(v)
	n.await(accel, 1)
	stopped := make(chan error, 1)
	go func() { <-entered; stopped <- plugin.stop() }()
	_, err := n.Allocate(n.ctx, accel, "d0")
	check(t, errors.Join(err, <-stopped))
}

type preferrer struct {
	*vendor
	prefer func(framework.PreferenceRequest) (ids, error)
}

func (p preferrer) Prefer(_ context.Context, r framework.PreferenceRequest) (ids, error) {
	return p.prefer(r)
}

func TestPreferenceIsCheckedAndNeverFailsAPod(t *testing.T) {
	type request = framework.PreferenceRequest
	answer := func(a ...framework.DeviceID) func(request) (ids, error) {
		return func(request) (ids, error) { return a, nil }
	}
	for name, c := range map[string]struct {
		prefer func(request) (ids, error)
		want   ids
	}{
		"good":            {answer("d2", "d1"), ids{"d2", "d1"}},
		"none":            {answer(), nil},
		"short":           {answer("d1"), nil},
		"long":            {answer("d0", "d1", "d2"), nil},
		"repeated":        {answer("d1", "d1"), nil},
		"not available":   {answer("d1", "d3"), nil},
		"drops inherited": {answer("d0", "d2"), nil},
		"alters request":  {func(r request) (ids, error) { r.Available[0] = "a"; return ids{"a", "d1"}, nil }, nil},
		"error":           {func(request) (ids, error) { return ids{"d0", "d1"}, errors.New("no") }, nil},
		"panic":           {func(request) (ids, error) { panic("oops") }, nil},
		"overrun":         {func(request) (ids, error) { <-t.Context().Done(); return ids{"d0", "d1"}, nil }, nil},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.cfg.CallTimeout = 500 * time.Millisecond
			n.run(preferrer{newVendor(devices(accel, 4)), c.prefer})
			n.await(accel, 4)
			got, err := n.Prefer(n.ctx, request{Resource: accel, Available: ids{"d2", "d0", "d1"}, MustInclude: ids{"d1"}, Size: 2})
			if err != nil || !slices.Equal(got, c.want) {
				t.Errorf("got %v, %v; want %v", got, err, c.want)
			}
			_, err = n.Admit(n.ctx, kubelettest.NewPod("p", accel, 2))
			check(t, err)
		})
	}
}

func TestPreferrerSeesOnlyWellFormedRequests(t *testing.T) {
	n := newNode(t)
	seen := make(chan framework.PreferenceRequest, 10)
	n.run(preferrer{newVendor(devices(accel, 4)), func(r framework.PreferenceRequest) (ids, error) { seen <- r; return nil, nil }})
	n.await(accel, 4)
	for _, r := range []framework.PreferenceRequest{
		{Available: ids{"d0"}, Size: 0},
		{Available: ids{"d0", "gone"}, Size: 2},
		{Available: ids{"d0", "d1"}, MustInclude: ids{"gone"}, Size: 1},
		{Available: ids{"d0", "d1"}, MustInclude: ids{"d0", "d1"}, Size: 1},
		{Available: ids{"d3", "gone", "d0", "d3"}, MustInclude: ids{"d1"}, Size: 2},
	} {
		r.Resource = accel
		_, err := n.Prefer(n.ctx, r)
		check(t, err)
	}
	want := framework.PreferenceRequest{Resource: accel, Available: ids{"d0", "d1", "d3"}, MustInclude: ids{"d1"}, Size: 2}
	if diff := cmp.Diff(want, <-seen); diff != "" {
		t.Error(diff)
	}
}

type preStarter struct {
	*vendor
	calls *atomic.Int32
}

func (p preStarter) PreStart(_ context.Context, r framework.Request) error {
	if p.calls.Add(1) == 1 {
		return fmt.Errorf("%v is not ready", r.IDs)
	}
	return nil
}

func TestPreStartPrecedesEveryStart(t *testing.T) {
	n := newNode(t)
	v := preStarter{newVendor(devices(accel, 2)), new(atomic.Int32)}
	n.run(v)
	n.await(accel, 2)
	pod := kubelettest.NewPod("p", accel, 2)
	_, err := n.Admit(n.ctx, pod)
	wantError(t, err, "[d0 d1] is not ready")
	if !errors.Is(err, kubelettest.ErrNotStarted) {
		t.Errorf("the pod failed: %v", err)
	}
	check(t, n.StartContainer(n.ctx, pod, "main"))
	if got := v.calls.Load(); got != 2 {
		t.Errorf("got %d calls, want 2", got)
	}
}
