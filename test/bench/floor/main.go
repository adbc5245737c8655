// Command floor is a device plugin that does nothing, to show what gRPC and the
// machine cost. It has eight fixed devices and gives empty answers.
//
// Its argument is the plugin folder. Each byte on its standard input flips the
// health of a device, and the end of that input ends it.
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/fsnotify/fsnotify"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
)

const (
	resource = "huawei.com/Ascend910"
	socket   = "floor.sock"
	retry    = 200 * time.Microsecond
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: floor PLUGIN_DIR")
	}
	watcher, err := fsnotify.NewWatcher()
	if err == nil {
		err = watcher.Add(os.Args[1])
	}
	p := &plugin{dir: os.Args[1], flips: make(chan struct{})}
	go func() {
		for one := make([]byte, 1); ; p.flips <- struct{}{} {
			if _, err := os.Stdin.Read(one); err != nil {
				os.Exit(0)
			}
		}
	}()
	for err == nil {
		err = p.serve(watcher.Events)
	}
	log.Fatal(err)
}

type plugin struct {
	api.UnimplementedDevicePluginServer
	dir   string
	flips chan struct{}
}

// serve lasts until the socket is deleted or the kubelet hangs up.
func (p *plugin) serve(events <-chan fsnotify.Event) error {
	path := filepath.Join(p.dir, socket)
	listener, err := net.Listen("unix", path)
	if err != nil {
		return err
	}
	defer listener.Close()
	ctx, end := context.WithCancel(context.Background())
	defer end()
	server := grpc.NewServer()
	api.RegisterDevicePluginServer(server, p)
	go func() { _ = server.Serve(hangUps{listener, end}) }()
	defer server.Stop()

	for registered := false; ; {
		if _, err := os.Stat(path); err != nil {
			return nil
		}
		var again <-chan time.Time
		if registered = registered || p.register(ctx) == nil; !registered {
			again = time.After(retry)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-events:
		case <-again:
		}
	}
}

func (p *plugin) register(ctx context.Context) error {
	// A plain connection fails at once, where gRPC's would back off.
	raw, err := net.Dial("unix", filepath.Join(p.dir, "kubelet.sock"))
	if err != nil {
		return err
	}
	defer raw.Close()
	// A kubelet that accepts has finished deleting sockets.
	if _, err := os.Stat(filepath.Join(p.dir, socket)); err != nil {
		return err
	}
	conn, err := grpc.NewClient("passthrough:///kubelet", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return raw, nil }))
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	_, err = api.NewRegistrationClient(conn).Register(ctx, &api.RegisterRequest{Version: api.Version, Endpoint: socket, ResourceName: resource})
	return err
}

// hangUps is a listener that calls closed when one of its connections ends.
type hangUps struct {
	net.Listener
	closed func()
}

func (l hangUps) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return watchedConn{conn, l.closed}, err
}

type watchedConn struct {
	net.Conn
	closed func()
}

func (c watchedConn) Close() error {
	c.closed()
	return c.Conn.Close()
}

func (*plugin) GetDevicePluginOptions(context.Context, *api.Empty) (*api.DevicePluginOptions, error) {
	return &api.DevicePluginOptions{GetPreferredAllocationAvailable: true}, nil
}

func (p *plugin) ListAndWatch(_ *api.Empty, stream api.DevicePlugin_ListAndWatchServer) error {
	for faulty := false; ; faulty = !faulty {
		list := &api.ListAndWatchResponse{}
		for i := range 8 {
			list.Devices = append(list.Devices, &api.Device{ID: fmt.Sprint("Ascend910-", i), Health: api.Healthy})
		}
		if faulty {
			list.Devices[7].Health = api.Unhealthy
		}
		if err := stream.Send(list); err != nil {
			return err
		}
		select {
		case <-stream.Context().Done():
			return nil
		case <-p.flips:
		}
	}
}

func (*plugin) Allocate(context.Context, *api.AllocateRequest) (*api.AllocateResponse, error) {
	return &api.AllocateResponse{ContainerResponses: []*api.ContainerAllocateResponse{{}}}, nil
}

func (*plugin) GetPreferredAllocation(context.Context, *api.PreferredAllocationRequest) (*api.PreferredAllocationResponse, error) {
	return &api.PreferredAllocationResponse{ContainerResponses: []*api.ContainerPreferredAllocationResponse{{}}}, nil
}
