package kubelettest

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/api/validate/content"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/internal/sock"
)

const (
	dialTimeout = 10 * time.Second
	maxMessage  = 4 << 20
)

// Registration records one call of Register.
type Registration struct {
	Resource framework.ResourceName

	// Socket is the path of the plugin's socket.
	Socket string

	// At is when the call arrived.
	At time.Time

	// Prefers and PreStarts are the options that the plugin reported.
	Prefers, PreStarts bool

	// Overlapped is set if an earlier connection for the resource was still
	// open, which a correct plugin never allows.
	Overlapped bool

	// Err is why the call was refused, or nil.
	Err error

	// StreamErr is why its stream ended, or nil while that is open or if there
	// was none. It is io.EOF if the plugin ended the stream cleanly.
	StreamErr error
}

// List is one message of a plugin's stream.
type List struct {
	// Devices have no Reason, which the API does not carry.
	Devices []framework.Device

	// At is when the list arrived.
	At time.Time

	// Serial counts the lists that this Kubelet has read, of all resources and
	// across restarts, from 1.
	Serial int

	// Registration is the index in [Kubelet.Registrations] of the one that sent it.
	Registration int
}

// Healthy returns the IDs of the healthy devices, in the order of the list.
func (l List) Healthy() []framework.DeviceID {
	var ids []framework.DeviceID
	for _, d := range l.Devices {
		if d.Healthy {
			ids = append(ids, d.ID)
		}
	}
	return ids
}

// resource is what a running kubelet knows about one resource.
type resource struct {
	open    []*endpoint
	current *endpoint       // gets the calls; nil if there is no plugin
	list    *List           // nil until one arrives, and after the plugin has left
	wedged  map[string]bool // sockets that V137 has refused
}

// endpoint is a connection to a plugin.
type endpoint struct {
	pluginapi.DevicePluginClient
	conn         *sock.Client
	socket       string
	options      *pluginapi.DevicePluginOptions
	registration int
	hangUp       context.CancelFunc
	gone         chan struct{}
}

// Registrations returns every finished call of Register since Start, oldest
// first, refused ones included.
func (k *Kubelet) Registrations() []Registration {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Clone(k.registrations)
}

// Overlaps returns how many registrations were [Registration.Overlapped].
func (k *Kubelet) Overlaps() int {
	return len(slices.DeleteFunc(k.Registrations(), func(r Registration) bool { return !r.Overlapped }))
}

// AwaitRegistrations blocks until Register has been called n times in all.
func (k *Kubelet) AwaitRegistrations(ctx context.Context, n int) ([]Registration, error) {
	err := k.await(ctx, func() bool { return len(k.registrations) >= n })
	all := k.Registrations()
	if err != nil {
		return all, fmt.Errorf("waiting for %d registrations, with %d so far: %w", n, len(all), err)
	}
	return all, nil
}

// Lists returns the current list of each resource that has one. A resource
// loses its list when the kubelet stops or sees its plugin leave.
func (k *Kubelet) Lists() map[framework.ResourceName]List {
	k.mu.Lock()
	defer k.mu.Unlock()
	lists := map[framework.ResourceName]List{}
	if k.life != nil {
		for name, r := range k.life.resources {
			if r.list != nil {
				lists[name] = r.list.clone()
			}
		}
	}
	return lists
}

// AwaitList blocks until the resource's current list satisfies ok, and returns
// it. A nil ok accepts any list. A list that is overtaken at once may be missed.
// ok may call the Kubelet's methods.
func (k *Kubelet) AwaitList(ctx context.Context, name framework.ResourceName, ok func(List) bool) (List, error) {
	var seen *List
	for {
		err := k.await(ctx, func() bool {
			l := k.resource(name).list
			if l == nil || l == seen {
				return false
			}
			seen = l
			return true
		})
		switch {
		case err != nil && seen == nil:
			return List{}, fmt.Errorf("waiting for any list of %s: %w", name, err)
		case err != nil:
			return List{}, fmt.Errorf("waiting for a list of %s; the last had %d devices, of which %.300s were healthy: %w",
				name, len(seen.Devices), fmt.Sprint(seen.Healthy()), err)
		}
		if l := seen.clone(); ok == nil || ok(l) {
			return l, nil
		}
	}
}

// AwaitGone blocks until no plugin is connected for the resource.
func (k *Kubelet) AwaitGone(ctx context.Context, name framework.ResourceName) error {
	if err := k.await(ctx, func() bool { return len(k.resource(name).open) == 0 }); err != nil {
		return fmt.Errorf("waiting for the plugin of %s to leave: %w", name, err)
	}
	return nil
}

// CloseStream closes the connection to the resource's plugin, and does not dial
// again. When it returns, the kubelet has dealt with the end of the stream.
func (k *Kubelet) CloseStream(name framework.ResourceName) error {
	e, err := k.endpoint(name)
	if err != nil {
		return err
	}
	e.hangUp()
	<-e.gone
	return nil
}

func (l *List) clone() List {
	c := *l
	c.Devices = slices.Clone(l.Devices)
	return c
}

// resource returns an empty resource for an unknown name. The caller holds k.mu.
func (k *Kubelet) resource(name framework.ResourceName) *resource {
	if k.life != nil && k.life.resources[name] != nil {
		return k.life.resources[name]
	}
	return &resource{}
}

func (k *Kubelet) endpoint(name framework.ResourceName) (*endpoint, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if e := k.resource(name).current; e != nil {
		return e, nil
	}
	return nil, fmt.Errorf("no plugin is registered for %s", name)
}

// registry is the Registration service of one life.
type registry struct {
	pluginapi.UnimplementedRegistrationServer
	k    *Kubelet
	life *life
}

func (g *registry) Register(ctx context.Context, req *pluginapi.RegisterRequest) (*pluginapi.Empty, error) {
	k := g.k
	record := Registration{
		Resource: framework.ResourceName(req.ResourceName),
		Socket:   filepath.Join(k.cfg.PluginDir, req.Endpoint),
		At:       time.Now(),
	}
	k.mu.Lock()
	r := g.life.resources[record.Resource]
	if r == nil {
		r = &resource{wedged: map[string]bool{}}
		g.life.resources[record.Resource] = r
	}
	record.Overlapped = len(r.open) > 0
	record.Err = g.check(req, r, record.Socket)
	k.mu.Unlock()

	var e *endpoint
	if record.Err == nil {
		e, record.Err = dialBack(ctx, record.Socket)
	}

	k.mu.Lock()
	defer k.mu.Unlock()
	defer k.notify()
	if record.Err == nil {
		record.Overlapped = record.Overlapped || len(r.open) > 0
		record.Prefers, record.PreStarts = e.options.GetPreferredAllocationAvailable, e.options.PreStartRequired
		if k.faults.NoStream {
			e.conn.Close()
		} else {
			var streamCtx context.Context
			streamCtx, e.hangUp = context.WithCancel(g.life.ctx)
			e.registration = len(k.registrations)
			r.open, r.current = append(r.open, e), e
			g.life.streams.Go(func() { k.disconnect(r, e, k.read(streamCtx, r, e)) })
		}
	}
	k.registrations = append(k.registrations, record)
	return &pluginapi.Empty{}, record.Err
}

// check is called with k.mu held.
func (g *registry) check(req *pluginapi.RegisterRequest, r *resource, socket string) error {
	name := req.ResourceName
	switch {
	case g.k.faults.RefuseRegister:
		return errors.New("the kubelet stand-in was told to refuse")
	case req.Version != pluginapi.Version:
		return fmt.Errorf("requested API version %q is not supported by kubelet", req.Version)
	case !strings.Contains(name, "/") || strings.Contains(name, "kubernetes.io/") ||
		strings.HasPrefix(name, "requests.") || len(content.IsLabelKey("requests."+name)) > 0:
		return fmt.Errorf("the ResourceName %q is invalid", name)
	case !filepath.IsLocal(req.Endpoint):
		return fmt.Errorf("the endpoint %q is not in the plugin folder", req.Endpoint)
	case g.k.cfg.Version == V137 && (r.wedged[socket] || slices.ContainsFunc(r.open, func(e *endpoint) bool { return e.socket == socket })):
		r.wedged[socket] = true
		return fmt.Errorf("device plugin already connected: %s", socket)
	}
	return nil
}

func dialBack(ctx context.Context, socket string) (*endpoint, error) {
	dialing, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	for {
		conn, err := sock.Dial(socket, grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessage)),
			// Fixed windows make a plugin's sends block after the same amount on every run.
			grpc.WithStaticStreamWindowSize(1<<16), grpc.WithStaticConnWindowSize(1<<16))
		if err == nil {
			e := &endpoint{DevicePluginClient: pluginapi.NewDevicePluginClient(conn), conn: conn, socket: socket, gone: make(chan struct{})}
			if e.options, err = e.GetDevicePluginOptions(ctx, &pluginapi.Empty{}); err != nil {
				conn.Close()
				return nil, fmt.Errorf("failed to get device plugin options: %w", err)
			}
			return e, nil
		}
		select {
		case <-time.After(time.Second): // gRPC's first backoff
		case <-dialing.Done():
			return nil, fmt.Errorf("failed to dial device plugin: %w", dialing.Err())
		}
	}
}

// read takes in lists until the stream ends.
func (k *Kubelet) read(ctx context.Context, r *resource, e *endpoint) error {
	stream, err := e.ListAndWatch(ctx, &pluginapi.Empty{})
	if err != nil {
		return err
	}
	for {
		resp, err := stream.Recv()
		if err != nil {
			return err
		}
		l := &List{At: time.Now(), Registration: e.registration}
		for _, d := range resp.Devices {
			device := framework.Device{ID: framework.DeviceID(d.ID), Healthy: d.Health == pluginapi.Healthy}
			for _, n := range d.GetTopology().GetNodes() {
				device.NUMANodes = append(device.NUMANodes, framework.NUMANode(n.ID))
			}
			l.Devices = append(l.Devices, device)
		}
		err = k.await(ctx, func() bool {
			if k.faults.PauseReads {
				l.At = time.Time{} // It arrives when reading resumes.
				return false
			}
			if l.At.IsZero() {
				l.At = time.Now()
			}
			k.lists++
			l.Serial, r.list = k.lists, l
			_ = k.writeCheckpoint() // As on a node, a list counts even if it cannot be stored.
			k.notify()
			return true
		})
		if err != nil {
			return err
		}
	}
}

// disconnect deals with the end of e's stream.
func (k *Kubelet) disconnect(r *resource, e *endpoint, cause error) {
	k.mu.Lock()
	k.registrations[e.registration].StreamErr = cause
	r.open = slices.DeleteFunc(r.open, func(o *endpoint) bool { return o == e })
	switch {
	case k.cfg.Version == V134:
		// It goes by the resource's name, and so may hit a successor.
		if r.current != nil {
			r.current.hangUp()
		}
		r.current, r.list = nil, nil
	case len(r.open) > 0:
		r.current = r.open[len(r.open)-1]
	case len(r.wedged) > 0:
		r.current = nil
	default:
		r.current, r.list = nil, nil
	}
	k.notify()
	k.mu.Unlock()
	e.hangUp()
	e.conn.Close()
	close(e.gone)
}
