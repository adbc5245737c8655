// Package podresources asks the kubelet which containers hold which devices.
//
// Neither of its two sources tells the whole truth. [Client.List] leaves out
// plain init containers and the container being allocated, and [ReadCheckpoint]
// keeps pods that have ended. An error from either means "unknown", never
// "nobody".
package podresources

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	podapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/internal/sock"
)

// DefaultSocket is where a standard kubelet serves the pod-resources API.
const DefaultSocket = "/var/lib/kubelet/pod-resources/kubelet.sock"

const (
	timeout   = 2 * time.Second
	maxAnswer = 16 << 20

	// throttlePause is the time in which the kubelet's limiter earns one call.
	throttlePause = 10 * time.Millisecond
)

// Snapshot is one answer of the kubelet.
type Snapshot struct {
	// Kubelet is the instance that answered. A kubelet that has restarted may
	// list no pods until it has reached the API server, so a pod's absence
	// proves its end only if the same instance listed it before.
	Kubelet Instance

	// Pods are all that the kubelet listed, with or without devices, sorted by
	// namespace and name. The pod being admitted is among them.
	Pods []Pod
}

// Instance identifies one run of the kubelet. It is opaque and never empty. It
// is the same for every Client, so it may be saved and compared later.
type Instance string

// Pod is a listed pod. The API does not give its UID.
type Pod struct {
	Namespace, Name string

	// Containers are its sidecars and app containers, in the kubelet's order.
	Containers []Container
}

// Container is a container of a listed pod.
type Container struct {
	Name string

	// Devices has its distinct IDs of each resource, sorted as strings. It is
	// nil if the container holds nothing, or nothing yet.
	Devices map[framework.ResourceName][]framework.DeviceID
}

// Client is a client of the kubelet's pod-resources API, version 1. It is safe
// for concurrent use.
type Client struct {
	socket string

	mu   sync.Mutex
	link *link
}

// link is a connection to one instance of the kubelet.
type link struct {
	*sock.Client
	instance Instance

	// pin keeps the socket's inode number from going to its successor, which
	// could otherwise look the same if made within one tick of the file clock.
	pin *os.File
}

// New returns a client of the given socket, or of [DefaultSocket] if it is "".
// The socket need not exist yet: List connects as needed.
func New(socket string) *Client {
	return &Client{socket: cmp.Or(socket, DefaultSocket)}
}

// Close drops the connection. A later List makes a new one.
func (c *Client) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.disconnect()
}

// List asks the kubelet for its pods. It takes at most 2 seconds, within which
// it retries while throttled. If there is no socket the error matches
// [io/fs.ErrNotExist], as it also does for a moment during a kubelet restart.
// The socket must belong to root or to this process's user.
func (c *Client) List(ctx context.Context) (Snapshot, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var broken *link
	for {
		l, err := c.connect(broken)
		if err != nil {
			return Snapshot{}, fmt.Errorf("connecting to the pod-resources API: %w", err)
		}
		resp, err := podapi.NewPodResourcesListerClient(l).List(ctx, &podapi.ListPodResourcesRequest{})
		switch s := status.Convert(err); {
		case err == nil:
			return Snapshot{Kubelet: l.instance, Pods: podsOf(resp)}, nil
		case ctx.Err() != nil:
			return Snapshot{}, fmt.Errorf("listing pod resources: %w", ctx.Err())
		case s.Code() == codes.ResourceExhausted && strings.Contains(s.Message(), "rate limit"):
			select {
			case <-time.After(throttlePause):
			case <-ctx.Done():
				return Snapshot{}, fmt.Errorf("listing pod resources: %w: %w", ctx.Err(), err)
			}
		case broken == nil && (s.Code() == codes.Unavailable || s.Code() == codes.Canceled):
			broken = l
		default:
			return Snapshot{}, fmt.Errorf("listing pod resources: %w", err)
		}
	}
}

// connect returns a link, other than broken, to the present socket.
func (c *Client) connect(broken *link) (*link, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.link != nil && c.link != broken && c.link.ID == sock.Identify(c.socket) {
		return c.link, nil
	}
	c.disconnect()

	// The boot ID is for hosts whose clock starts from the same time at every boot.
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	pin, err := os.OpenFile(c.socket, unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	conn, err := sock.Dial(c.socket, grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxAnswer)))
	if err != nil {
		_ = pin.Close()
		return nil, err
	}
	instance := fmt.Sprintf("%.36s/%x.%x.%x", boot, conn.ID.Dev, conn.ID.Ino, conn.ID.Modified)
	c.link = &link{Client: conn, instance: Instance(instance), pin: pin}
	return c.link, nil
}

func (c *Client) disconnect() {
	if c.link != nil {
		c.link.Close()
		_ = c.link.pin.Close()
		c.link = nil
	}
}

func podsOf(resp *podapi.ListPodResourcesResponse) []Pod {
	var pods []Pod
	for _, p := range resp.PodResources {
		pod := Pod{Namespace: p.Namespace, Name: p.Name}
		for _, c := range p.Containers {
			pod.Containers = append(pod.Containers, containerOf(c))
		}
		pods = append(pods, pod)
	}
	slices.SortStableFunc(pods, func(a, b Pod) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return pods
}

func containerOf(c *podapi.ContainerResources) Container {
	if len(c.Devices) == 0 {
		return Container{Name: c.Name}
	}
	raw := map[string][]string{}
	for _, d := range c.Devices {
		raw[d.ResourceName] = append(raw[d.ResourceName], d.DeviceIds...)
	}
	devices := make(map[framework.ResourceName][]framework.DeviceID, len(raw))
	for resource, ids := range raw {
		devices[framework.ResourceName(resource)] = distinct(ids)
	}
	return Container{Name: c.Name, Devices: devices}
}

// distinct sorts IDs and drops repeats: a device on several NUMA nodes is
// reported once for each.
func distinct(raw []string) []framework.DeviceID {
	ids := make([]framework.DeviceID, len(raw))
	for i, id := range raw {
		ids[i] = framework.DeviceID(id)
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}
