// Package kubelettest is a stand-in for the kubelet's side of the device plugin
// and pod-resources APIs. It speaks over real sockets and has the real
// kubelet's awkward habits, so that a plugin that works here works on a node.
//
// It does not import "testing", so commands may link it. It runs no containers,
// has no Topology Manager, and does not forget a resource five minutes after
// its plugin has left.
package kubelettest

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/internal/sock"
)

// Version selects how a second registration of a resource is treated.
type Version int

const (
	// V134 accepts it and leaves the old stream open. When either stream ends,
	// the newer connection is closed and the resource has no devices.
	V134 Version = iota

	// V137 lets plugins on different sockets coexist. It refuses a socket that
	// is still connected, and from then on until a restart refuses that socket
	// for good and never notices that the resource's plugins have left.
	V137
)

// Config holds the settings of a Kubelet. Only PluginDir is required.
type Config struct {
	// PluginDir is the folder for kubelet.sock and the checkpoint. It is created
	// if missing, and every socket in it is deleted. Keep it short: a socket's
	// path is limited to 108 bytes.
	PluginDir string

	// PodResourcesSocket is where to serve the pod-resources API, if anywhere.
	// Its folder is created if missing.
	PodResourcesSocket string

	// RateLimit throttles that API to 100 calls a second in bursts of 10.
	RateLimit bool

	Version Version

	// Seed decides what the real kubelet leaves to chance: which devices it
	// picks and in which order it names them.
	Seed uint64
}

// Kubelet is a running or stopped stand-in. It is safe for concurrent use.
type Kubelet struct {
	cfg       Config
	lifecycle sync.Mutex         // held while servers start and stop
	made      map[string]sock.ID // our latest sockets; guarded by lifecycle
	admitting chan struct{}      // holds a token while a pod is being admitted

	mu            sync.Mutex
	changed       chan struct{} // closed and replaced at every change
	life          *life         // nil while stopped
	registrations []Registration
	lists         int
	faults        Faults
	pods          []*pod
	random        *rand.Rand
}

// life is what the kubelet forgets when it restarts.
type life struct {
	ctx          context.Context
	cancel       context.CancelFunc
	accepting    time.Time
	registry     *server
	podResources *server // guarded by Kubelet.lifecycle
	streams      sync.WaitGroup
	resources    map[framework.ResourceName]*resource
}

// Faults are ways in which a kubelet misbehaves. They outlast restarts.
type Faults struct {
	// RefuseRegister makes Register fail.
	RefuseRegister bool

	// NoStream makes Register succeed without ever opening the stream.
	NoStream bool

	// PauseReads stops the reading of lists, until the plugin's sends block.
	PauseReads bool

	// NoPodResources removes the pod-resources socket and its connections.
	NoPodResources bool

	// HidePods makes the pod-resources API list nothing, like a restarted
	// kubelet that has not reached the API server.
	HidePods bool
}

// Start starts a kubelet with no pods. It refuses a folder or socket on which a
// kubelet answers, and a folder that holds a real kubelet's checkpoint. Call
// Stop when done.
func Start(cfg Config) (*Kubelet, error) {
	if cfg.PluginDir == "" {
		return nil, errors.New("the kubelet stand-in needs a plugin folder")
	}
	if err := checkOurs(cfg.PluginDir); err != nil {
		return nil, err
	}
	k := &Kubelet{
		cfg: cfg, made: map[string]sock.ID{}, admitting: make(chan struct{}, 1), changed: make(chan struct{}),
		random: rand.New(rand.NewPCG(cfg.Seed, 0)),
	}
	if err := k.Restart(); err != nil {
		return nil, err
	}
	return k, nil
}

// Stop ends all streams and servers, and leaves their sockets as dead files.
// Pods keep running. Stopping a stopped kubelet does nothing.
func (k *Kubelet) Stop() {
	k.lifecycle.Lock()
	defer k.lifecycle.Unlock()
	k.stop()
}

func (k *Kubelet) stop() {
	k.mu.Lock()
	l := k.life
	k.life = nil
	k.notify()
	k.mu.Unlock()
	if l != nil {
		l.cancel()
		l.registry.stop()
		l.podResources.stop()
		l.streams.Wait()
	}
}

// Restart stops the kubelet if it runs, deletes every socket in the plugin
// folder and starts again. kubelet.sock exists for a millisecond before it
// accepts. Pods and their devices are remembered; plugins and lists are not.
// See [Kubelet.Readmit] for what a real kubelet does next.
func (k *Kubelet) Restart() error {
	k.lifecycle.Lock()
	defer k.lifecycle.Unlock()
	k.stop()
	if err := k.start(); err != nil {
		k.stop()
		return fmt.Errorf("starting the kubelet stand-in: %w", err)
	}
	return nil
}

func (k *Kubelet) start() error {
	path := filepath.Join(k.cfg.PluginDir, sock.Kubelet)
	for _, p := range []string{path, k.cfg.PodResourcesSocket} {
		if len(p) > sock.MaxPath {
			return fmt.Errorf("%s is too long: a socket's path is limited to 108 bytes", p)
		}
		// Our own closed socket still answers while a child process is being forked.
		if sock.Identify(p) != k.made[p] && sock.Answers(p) {
			return fmt.Errorf("a kubelet already answers on %s", p)
		}
	}
	if err := wipe(k.cfg.PluginDir); err != nil {
		return err
	}
	listener, err := k.listen(path)
	if err != nil {
		return err
	}
	l := &life{accepting: time.Now(), resources: map[framework.ResourceName]*resource{}}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	k.mu.Lock()
	k.life = l
	off := k.faults.NoPodResources
	k.mu.Unlock()
	err = k.switchPodResources(l, !off)
	l.registry = serve(listener, func(s *grpc.Server) {
		pluginapi.RegisterRegistrationServer(s, &registry{k: k, life: l})
	})
	return err
}

// AcceptingSince returns when kubelet.sock began to accept connections, from
// which to measure a plugin's return. It is zero while the kubelet is stopped.
func (k *Kubelet) AcceptingSince() time.Time {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.life == nil {
		return time.Time{}
	}
	return k.life.accepting
}

// SetFaults replaces the faults in force; the zero Faults ends them all. It
// fails only if the pod-resources socket cannot be created again.
func (k *Kubelet) SetFaults(f Faults) error {
	k.lifecycle.Lock()
	defer k.lifecycle.Unlock()
	k.mu.Lock()
	k.faults = f
	l := k.life
	k.notify()
	k.mu.Unlock()
	if l == nil {
		return nil
	}
	return k.switchPodResources(l, !f.NoPodResources)
}

// notify wakes every await. The caller holds k.mu.
func (k *Kubelet) notify() {
	close(k.changed)
	k.changed = make(chan struct{})
}

// await blocks until done, which is called with k.mu held, returns true.
func (k *Kubelet) await(ctx context.Context, done func() bool) error {
	for {
		k.mu.Lock()
		ok, changed := done(), k.changed
		k.mu.Unlock()
		if ok {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func wipe(dir string) error {
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, e := range entries {
		if e.Type() != fs.ModeSocket {
			continue
		}
		if err := os.Remove(filepath.Join(dir, e.Name())); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// listen creates a socket that refuses connections for a moment, and whose
// file stays when it is closed.
func (k *Kubelet) listen(path string) (net.Listener, error) {
	fd, err := syscall.Socket(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("creating %s: %w", path, err)
	}
	file := os.NewFile(uintptr(fd), path)
	defer file.Close()
	if err := syscall.Bind(fd, &syscall.SockaddrUnix{Name: path}); err != nil {
		return nil, fmt.Errorf("binding %s: %w", path, err)
	}
	k.made[path] = sock.Identify(path)
	time.Sleep(time.Millisecond)
	if err := syscall.Listen(fd, syscall.SOMAXCONN); err != nil {
		return nil, fmt.Errorf("listening on %s: %w", path, err)
	}
	return net.FileListener(file)
}

// server is a gRPC server with the goroutine that runs it.
type server struct {
	grpc    *grpc.Server
	serving sync.WaitGroup
}

func serve(listener net.Listener, register func(*grpc.Server)) *server {
	// Stop waits for the handshake of a client that connects and says nothing.
	s := &server{grpc: grpc.NewServer(grpc.WaitForHandlers(true), grpc.ConnectionTimeout(5*time.Second))}
	register(s.grpc)
	s.serving.Go(func() { _ = s.grpc.Serve(listener) }) // Clients see a failure as a dead socket.
	return s
}

func (s *server) stop() {
	if s != nil {
		s.grpc.Stop()
		s.serving.Wait()
	}
}
