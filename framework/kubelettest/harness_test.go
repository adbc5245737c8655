package kubelettest_test

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/berth/berth/framework/internal/sock"
	"github.com/berth/berth/framework/kubelettest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const accel = "example.com/accel"

type node struct {
	*kubelettest.Kubelet
	t   *testing.T
	ctx context.Context
	cfg kubelettest.Config
}

func newNode(t *testing.T, cfg kubelettest.Config) *node {
	root, err := os.MkdirTemp("", "kt") // t.TempDir can be too long for sockets.
	check(t, err)
	cfg.PluginDir, cfg.PodResourcesSocket = filepath.Join(root, "plugins"), filepath.Join(root, "pods", "kubelet.sock")
	k, err := kubelettest.Start(cfg)
	check(t, err)
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	t.Cleanup(func() { cancel(); k.Stop(); _ = os.RemoveAll(root) })
	return &node{Kubelet: k, t: t, ctx: ctx, cfg: cfg}
}

func (n *node) path(name string) string { return filepath.Join(n.cfg.PluginDir, name) }

func (n *node) register(version, socket, resource string) error {
	conn, err := sock.Dial(n.path("kubelet.sock"))
	check(n.t, err)
	defer conn.Close()
	_, err = pluginapi.NewRegistrationClient(conn).Register(n.ctx,
		&pluginapi.RegisterRequest{Version: version, Endpoint: socket, ResourceName: resource})
	return err
}

// plugin is written on bare gRPC, so that it can break the rules. A device
// whose ID ends in "!" is listed, without that mark, as unhealthy.
type plugin struct {
	pluginapi.UnimplementedDevicePluginServer
	devices    []string
	prefer     func(*pluginapi.ContainerPreferredAllocationRequest) ([]string, error)
	onAllocate func(ids []string) error
	stop       func()
}

func (n *node) serve(socket string, p *plugin) {
	listener, err := net.Listen("unix", n.path(socket))
	check(n.t, err)
	server := grpc.NewServer()
	pluginapi.RegisterDevicePluginServer(server, p)
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) })
	p.stop = func() { server.Stop(); serving.Wait() }
	n.t.Cleanup(p.stop)
}

// start serves and registers p, and waits for its list.
func (n *node) start(socket string, p *plugin) *plugin {
	n.t.Helper()
	n.serve(socket, p)
	index := len(n.Registrations())
	check(n.t, n.register(pluginapi.Version, socket, accel))
	_, err := n.AwaitList(n.ctx, accel, func(l kubelettest.List) bool { return l.Registration == index })
	check(n.t, err)
	return p
}

func (p *plugin) GetDevicePluginOptions(context.Context, *pluginapi.Empty) (*pluginapi.DevicePluginOptions, error) {
	return &pluginapi.DevicePluginOptions{GetPreferredAllocationAvailable: p.prefer != nil}, nil
}

func (p *plugin) ListAndWatch(_ *pluginapi.Empty, stream pluginapi.DevicePlugin_ListAndWatchServer) error {
	list := &pluginapi.ListAndWatchResponse{}
	for _, id := range p.devices {
		d := &pluginapi.Device{ID: id, Health: pluginapi.Healthy}
		if id, bad := strings.CutSuffix(id, "!"); bad {
			d.ID, d.Health = id, "anything else"
		}
		list.Devices = append(list.Devices, d)
	}
	err := stream.Send(list)
	<-stream.Context().Done()
	return err
}

func (p *plugin) GetPreferredAllocation(_ context.Context, r *pluginapi.PreferredAllocationRequest) (*pluginapi.PreferredAllocationResponse, error) {
	ids, err := p.prefer(r.ContainerRequests[0])
	return &pluginapi.PreferredAllocationResponse{ContainerResponses: []*pluginapi.ContainerPreferredAllocationResponse{{DeviceIDs: ids}}}, err
}

func (p *plugin) Allocate(_ context.Context, r *pluginapi.AllocateRequest) (*pluginapi.AllocateResponse, error) {
	if len(r.ContainerRequests) != 1 {
		return nil, errors.New("a kubelet asks for one container at a time")
	}
	ids := r.ContainerRequests[0].DevicesIds
	if p.onAllocate != nil {
		if err := p.onAllocate(slices.Clone(ids)); err != nil {
			return nil, err
		}
	}
	return &pluginapi.AllocateResponse{ContainerResponses: []*pluginapi.ContainerAllocateResponse{{Envs: map[string]string{"IDS": strings.Join(ids, "")}}}}, nil
}

func eight() []string { return strings.Split("01234567", "") }

func container(name string, kind kubelettest.Kind, count int) kubelettest.Container {
	return kubelettest.Container{Name: name, Kind: kind, Requests: []kubelettest.Request{{Resource: accel, Count: count}}}
}

func (n *node) admit(name string, containers ...kubelettest.Container) []kubelettest.Grant {
	n.t.Helper()
	grants, err := n.Admit(n.ctx, kubelettest.Pod{Name: name, Containers: containers})
	check(n.t, err)
	return grants
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want one with %q", err, text)
	}
}
