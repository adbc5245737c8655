package conformance_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/conformance"
	"github.com/berth/berth/framework/internal/sock"
)

// defect is what is wrong with a bare plugin.
type defect string

const (
	sound              defect = ""
	crashesAtStart     defect = "crashes at the start"
	neverRegisters     defect = "never registers"
	wrongVersion       defect = "speaks another version"
	sendsNoList        defect = "sends no list"
	repeatsID          defect = "repeats an ID"
	emptyID            defect = "has an empty ID"
	misspellsHealth    defect = "misspells the health"
	oneDeviceOnly      defect = "serves one device only"
	relativeNode       defect = "gives a relative node"
	badPermissions     defect = "gives bad permissions"
	relativeMount      defect = "gives a relative mount"
	badEnv             defect = "gives a bad variable"
	badCDI             defect = "gives a bad CDI name"
	preStartsOnce      defect = "cannot restart a container"
	allocatesOnce      defect = "allocates a device once"
	grantsUnknown      defect = "grants unknown devices"
	hangsOnEmpty       defect = "hangs on an empty request"
	preferenceFails    defect = "fails a preference"
	prefersTooFew      defect = "prefers too few"
	prefersTaken       defect = "prefers a taken device"
	ignoresMustInclude defect = "ignores inherited devices"
	refusesWhenBusy    defect = "refuses calls while it allocates"
	missesFaults       defect = "misses faults"
	neverRecovers      defect = "never recovers"
	sendsUnderLock     defect = "sends under its lock"
	dropsThirdChange   defect = "drops the third unread change"
	missesRestart      defect = "misses a kubelet restart"
	slowReturn         defect = "returns slowly"
	startsUnhealthy    defect = "starts a stream unhealthy"
	forgetsFault       defect = "forgets a fault"
	registersOverOld   defect = "registers over its old stream"
	quitsWithSocket    defect = "quits when its socket goes"
	missesClosedStream defect = "misses a closed stream"
	countsIDs          defect = "makes new IDs"
	takesNoTurn        defect = "does not wait its turn"
	waitsForEver       defect = "never takes over"
	leaksGoroutines    defect = "leaks goroutines"
	leavesSocket       defect = "leaves its socket"
	stopsWithError     defect = "stops with an error"
	ignoresStop        defect = "does not stop"
	keepsStream        defect = "leaves its stream open"
)

// bare is a plugin written straight on gRPC, and the hardware that its
// instances share.
type bare struct {
	defect   defect
	testOver context.Context

	faulty     atomic.Bool
	running    atomic.Int32
	starts     atomic.Int32
	sockets    atomic.Int32
	allocating atomic.Bool
	refused    atomic.Bool
	preStarted atomic.Bool
	allocated  sync.Map
	lock       sync.Mutex
}

func (b *bare) plugin() conformance.Plugin {
	return conformance.Plugin{
		Start: b.start,
		RaiseFault: func(context.Context, framework.ResourceName, framework.DeviceID) error {
			b.faulty.Store(b.defect != missesFaults)
			return nil
		},
		ClearFault: func(context.Context, framework.ResourceName, framework.DeviceID) error {
			b.faulty.Store(b.defect == neverRecovers)
			return nil
		},
	}
}

func tick(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

func (b *bare) start(ctx context.Context, dirs conformance.Dirs) error {
	defer b.running.Add(-1)
	second := b.running.Add(1) > 1
	switch {
	case b.defect == crashesAtStart:
		return errors.New("no driver")
	case b.defect == neverRegisters, second && b.defect == waitsForEver:
		<-ctx.Done()
	case second && b.defect != takesNoTurn:
		return errors.New("another instance runs")
	case b.defect == ignoresStop:
		ctx = b.testOver
	}
	prefix := "dev"
	if n := b.starts.Add(1); b.defect == countsIDs {
		prefix = fmt.Sprint("run", n, "dev")
	}
	for tick(ctx, 5*time.Millisecond) {
		if err := b.serve(ctx, dirs.PluginDir, prefix); err != nil {
			return err
		}
		if b.defect == slowReturn {
			tick(ctx, 100*time.Millisecond)
		}
		if b.defect == leaksGoroutines {
			go func() { <-ctx.Done() }()
		}
	}
	if b.defect == stopsWithError {
		return errors.New("the driver is busy")
	}
	return ctx.Err()
}

// serve makes one registration, and returns when it is over.
func (b *bare) serve(ctx context.Context, dir, prefix string) error {
	kubelet, err := sock.Dial(filepath.Join(dir, sock.Kubelet))
	if err != nil {
		return nil // The kubelet is down.
	}
	defer kubelet.Close()
	n := b.sockets.Add(1)
	path := filepath.Join(dir, fmt.Sprintf("bare%d.sock", n))
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		return err
	}
	listener.SetUnlinkOnClose(b.defect != leavesSocket)
	s := &service{bare: b, ids: []string{prefix + "0", prefix + "1", prefix + "2"}, again: n > 1}
	server := grpc.NewServer()
	pluginapi.RegisterDevicePluginServer(server, s)
	go func() { _ = server.Serve(listener) }()
	if b.defect == registersOverOld || b.defect == keepsStream {
		context.AfterFunc(b.testOver, server.Stop)
	} else {
		defer server.Stop()
	}

	request := &pluginapi.RegisterRequest{Version: pluginapi.Version, Endpoint: filepath.Base(path), ResourceName: "example.com/bare"}
	if b.defect == wrongVersion {
		request.Version = "v1alpha"
	}
	if _, err := pluginapi.NewRegistrationClient(kubelet).Register(ctx, request); err != nil {
		return nil
	}
	for tick(ctx, 5*time.Millisecond) {
		_, err := os.Stat(path)
		switch deleted := err != nil; {
		case b.defect == missesRestart:
		case deleted && b.defect == quitsWithSocket:
			return errors.New("my socket is gone")
		case deleted && b.defect == registersOverOld, s.ended.Load() && b.defect != missesClosedStream:
			return nil
		}
	}
	return nil
}

// service is one registration of a bare plugin.
type service struct {
	pluginapi.UnimplementedDevicePluginServer
	*bare
	ids   []string
	again bool // it is not the first
	ended atomic.Bool
}

func (s *service) GetDevicePluginOptions(context.Context, *pluginapi.Empty) (*pluginapi.DevicePluginOptions, error) {
	if s.defect == refusesWhenBusy && s.allocating.Load() {
		s.refused.Store(true)
		return nil, errors.New("busy")
	}
	return &pluginapi.DevicePluginOptions{GetPreferredAllocationAvailable: true, PreStartRequired: true}, nil
}

func (s *service) list(faulty bool) *pluginapi.ListAndWatchResponse {
	l := &pluginapi.ListAndWatchResponse{}
	for i, id := range s.ids {
		d := &pluginapi.Device{ID: id, Health: pluginapi.Healthy}
		switch {
		case s.defect == misspellsHealth:
			d.Health = "healthy"
		case i == 0 && faulty && (s.defect != forgetsFault || !s.again), s.defect == startsUnhealthy && s.again:
			d.Health = pluginapi.Unhealthy
		}
		l.Devices = append(l.Devices, d)
	}
	switch s.defect {
	case repeatsID:
		l.Devices[1].ID = s.ids[0]
	case emptyID:
		l.Devices[1].ID = ""
	case sendsUnderLock: // Long enough for the third unread list to block.
		l.Devices = append(l.Devices, &pluginapi.Device{ID: strings.Repeat("x", 300_000)})
	}
	return l
}

func (s *service) ListAndWatch(_ *pluginapi.Empty, stream pluginapi.DevicePlugin_ListAndWatchServer) error {
	defer s.ended.Store(true)
	for sent, last := 0, false; tick(stream.Context(), 5*time.Millisecond); {
		faulty := s.faulty.Load()
		if s.defect == sendsNoList || sent > 0 && faulty == last {
			continue
		}
		if sent, last = sent+1, faulty; s.defect == dropsThirdChange && sent > 3 {
			continue
		}
		if s.defect == sendsUnderLock {
			s.lock.Lock()
		}
		_ = stream.Send(s.list(faulty)) // A failure ends the stream's context.
		if s.defect == sendsUnderLock {
			s.lock.Unlock()
		}
	}
	return nil
}

func (s *service) Allocate(ctx context.Context, r *pluginapi.AllocateRequest) (*pluginapi.AllocateResponse, error) {
	s.lock.Lock()
	defer s.lock.Unlock()
	s.allocating.Store(true)
	defer s.allocating.Store(false)
	ids := r.ContainerRequests[0].DevicesIds
	for _, id := range ids {
		if !slices.Contains(s.ids, id) && s.defect != grantsUnknown {
			return nil, errors.New("unknown device")
		}
		if _, again := s.allocated.LoadOrStore(id, true); again && s.defect == allocatesOnce {
			return nil, errors.New("already in use")
		}
	}
	c := &pluginapi.ContainerAllocateResponse{
		Envs:       map[string]string{"DEVICES": strings.Join(ids, ",")},
		Devices:    []*pluginapi.DeviceSpec{{HostPath: "/dev/bare", ContainerPath: "/dev/bare", Permissions: "mrw"}},
		Mounts:     []*pluginapi.Mount{{HostPath: "/opt/bare", ContainerPath: "/opt/bare"}},
		CdiDevices: []*pluginapi.CDIDevice{{Name: "example.com/bare=0"}},
	}
	switch s.defect {
	case oneDeviceOnly:
		if len(ids) > 1 {
			return nil, errors.New("one at most")
		}
	case hangsOnEmpty:
		if len(ids) == 0 {
			<-s.testOver.Done()
		}
	case refusesWhenBusy:
		for tick(ctx, time.Millisecond) && !s.refused.Load() {
			continue
		}
	case relativeNode:
		c.Devices[0].HostPath = "bare"
	case badPermissions:
		c.Devices[0].Permissions = "rwx"
	case relativeMount:
		c.Mounts[0].ContainerPath = ""
	case badEnv:
		c.Envs["A=B"] = ""
	case badCDI:
		c.CdiDevices[0].Name = "bare0"
	}
	return &pluginapi.AllocateResponse{ContainerResponses: []*pluginapi.ContainerAllocateResponse{c}}, nil
}

func (s *service) PreStartContainer(context.Context, *pluginapi.PreStartContainerRequest) (*pluginapi.PreStartContainerResponse, error) {
	if s.preStarted.Swap(true) && s.defect == preStartsOnce {
		return nil, errors.New("already prepared")
	}
	return &pluginapi.PreStartContainerResponse{}, nil
}

func (s *service) GetPreferredAllocation(_ context.Context, r *pluginapi.PreferredAllocationRequest) (*pluginapi.PreferredAllocationResponse, error) {
	c := r.ContainerRequests[0]
	others := slices.DeleteFunc(slices.Clone(c.AvailableDeviceIDs), func(id string) bool { return slices.Contains(c.MustIncludeDeviceIDs, id) })
	ids := slices.Concat(c.MustIncludeDeviceIDs, others)[:c.AllocationSize]
	switch s.defect {
	case preferenceFails:
		return nil, errors.New("no topology")
	case prefersTooFew:
		ids = ids[:1]
	case prefersTaken:
		ids = s.ids[:c.AllocationSize]
	case ignoresMustInclude:
		ids = c.AvailableDeviceIDs[:c.AllocationSize]
	}
	return &pluginapi.PreferredAllocationResponse{ContainerResponses: []*pluginapi.ContainerPreferredAllocationResponse{{DeviceIDs: ids}}}, nil
}
