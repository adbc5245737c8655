package framework

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/peer"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/berth/berth/framework/internal/sock"
)

const (
	maxConnections = 64
	maxStreams     = 64 // per connection
	keepaliveTime  = 5 * time.Minute

	// lull is the silence after which the last answer has been delivered and
	// no call for another container of the same pod is to be expected.
	lull = 50 * time.Millisecond

	// hangUpTime is how long the kubelet gets to close its connection once we
	// have ended its stream.
	hangUpTime = 100 * time.Millisecond
)

// server is the gRPC service of one registration.
type server struct {
	pluginapi.UnimplementedDevicePluginServer
	*resource
	grpc     *grpc.Server
	listener *limiter
	serving  sync.WaitGroup
	end      context.CancelCauseFunc // ends the registration

	registered atomic.Bool          // Register has returned
	introduced atomic.Bool          // some connection is known to be the kubelet's
	kubelet    atomic.Pointer[conn] // the connection of the kubelet's stream
	streaming  chan struct{}        // closed when that stream opens
	stopping   chan struct{}        // closed to end all streams

	calls    atomic.Int32              // calls of the Strategy in progress
	lastCall atomic.Pointer[time.Time] // when the latest one ended
}

func startServer(r *resource, path string, end context.CancelCauseFunc) (*server, error) {
	listener, err := sock.Listen(path)
	if err != nil {
		return nil, fmt.Errorf("creating our socket: %w", err)
	}
	s := &server{
		resource: r, end: end, listener: &limiter{Listener: listener, open: map[*conn]struct{}{}},
		streaming: make(chan struct{}), stopping: make(chan struct{}),
		grpc: grpc.NewServer(
			grpc.MaxRecvMsgSize(maxMessage),
			grpc.MaxConcurrentStreams(maxStreams),
			grpc.KeepaliveParams(keepalive.ServerParameters{Time: keepaliveTime, Timeout: keepaliveTime}),
			grpc.WaitForHandlers(true),
			// A fixed window spares each call the ping that measures bandwidth.
			grpc.StaticStreamWindowSize(1<<16),
			grpc.StaticConnWindowSize(1<<20),
		),
	}
	pluginapi.RegisterDevicePluginServer(s.grpc, s)
	s.serving.Go(func() {
		if err := s.grpc.Serve(s.listener); err != nil {
			end(fmt.Errorf("accepting connections: %w", err))
		}
	})
	return s, nil
}

// stop closes the server and removes its socket. A kubelet that is still there
// first gets the answers it is waiting for, since a broken Allocate fails a pod,
// and then the time to notice that we have left.
func (s *server) stop() {
	kubelet := s.kubelet.Load()
	if kubelet != nil && !isClosed(kubelet.closed) {
		for limit := time.Now().Add(s.plugin.CallTimeout + lull); s.busy() && time.Now().Before(limit); {
			time.Sleep(lull / 10)
		}
		close(s.stopping)
		sleep(context.Background(), hangUpTime, kubelet.closed)
	}
	_ = s.listener.Close()
	s.grpc.Stop()
	s.serving.Wait()
}

func (s *server) busy() bool {
	if s.calls.Load() > 0 {
		return true
	}
	last := s.lastCall.Load()
	return last != nil && time.Since(*last) < lull
}

func (s *server) options() *pluginapi.DevicePluginOptions {
	_, prefers := s.plugin.strategy.(Preferrer)
	_, preStarts := s.plugin.strategy.(PreStarter)
	return &pluginapi.DevicePluginOptions{GetPreferredAllocationAvailable: prefers, PreStartRequired: preStarts}
}

// GetDevicePluginOptions also tells us which connection is the kubelet's: the
// one that asks while Register is in progress.
func (s *server) GetDevicePluginOptions(ctx context.Context, _ *pluginapi.Empty) (*pluginapi.DevicePluginOptions, error) {
	if !s.registered.Load() {
		connOf(ctx).introduced.Store(true)
		s.introduced.Store(true)
	}
	return s.options(), nil
}

// ListAndWatch serves any client, but only the kubelet's stream decides the
// fate of the registration. If nobody asked for the options, as old kubelets do
// not, the first stream is taken to be the kubelet's.
func (s *server) ListAndWatch(_ *pluginapi.Empty, stream pluginapi.DevicePlugin_ListAndWatchServer) error {
	c := connOf(stream.Context())
	if likely := c.introduced.Load() || !s.introduced.Load(); !likely || !s.kubelet.CompareAndSwap(nil, c) {
		return s.follow(stream.Context(), func(l *list) error { return stream.Send(l.message) })
	}

	close(s.streaming)
	defer s.end(errors.New("the kubelet closed the stream"))
	observer, _ := s.plugin.strategy.(SendObserver)
	return s.follow(stream.Context(), func(l *list) error {
		stalled := time.AfterFunc(s.plugin.timing.send, func() {
			s.end(fmt.Errorf("%w: the kubelet read nothing for %v", errSend, s.plugin.timing.send))
		})
		err := stream.Send(l.message)
		stalled.Stop()
		if err != nil {
			s.end(fmt.Errorf("%w: %w", errSend, err))
		} else if observer != nil {
			_ = protect(s.log, func() error { observer.Sent(l.Resource); return nil }) // protect logs a panic.
		}
		return err
	})
}

// follow sends the current list, and then the newest one whenever it differs.
func (s *server) follow(ctx context.Context, send func(*list) error) error {
	var sent *list
	for {
		changed := s.changed.next()
		if l := s.list.Load(); sent == nil || !l.looksLike(sent) {
			if err := send(l); err != nil {
				return err
			}
			sent = l
		}
		select {
		case <-changed:
		case <-s.stopping:
			return nil
		case <-ctx.Done():
			return nil
		}
	}
}

// limiter is a listener that closes connections past maxConnections at once,
// so that their clients fail instead of hanging.
type limiter struct {
	net.Listener
	mu   sync.Mutex
	open map[*conn]struct{} // nil once closed
}

func (l *limiter) Accept() (net.Conn, error) {
	for {
		raw, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		c := &conn{Conn: raw, limiter: l, closed: make(chan struct{})}
		l.mu.Lock()
		admit := l.open != nil && len(l.open) < maxConnections
		if admit {
			l.open[c] = struct{}{}
		}
		l.mu.Unlock()
		if admit {
			return c, nil
		}
		_ = raw.Close()
	}
}

// Close also closes the connections, because gRPC's Stop would wait two minutes
// for a client that has connected and says nothing.
func (l *limiter) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	for c := range l.open {
		_ = c.Conn.Close()
	}
	l.open = nil
	return l.Listener.Close()
}

// conn is an accepted connection.
type conn struct {
	net.Conn
	limiter    *limiter
	introduced atomic.Bool // it asked for the options during Register
	closed     chan struct{}
	once       sync.Once
}

func (c *conn) Close() error {
	c.once.Do(func() {
		c.limiter.mu.Lock()
		defer c.limiter.mu.Unlock()
		delete(c.limiter.open, c)
		close(c.closed)
	})
	return c.Conn.Close()
}

// connAddr carries a connection to the handlers, to which gRPC shows only its
// address.
type connAddr struct {
	net.Addr
	conn *conn
}

func (c *conn) RemoteAddr() net.Addr { return connAddr{c.Conn.RemoteAddr(), c} }

func connOf(ctx context.Context) *conn {
	p, _ := peer.FromContext(ctx)
	return p.Addr.(connAddr).conn
}
