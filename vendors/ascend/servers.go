package ascend

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"golang.org/x/net/netutil"

	"github.com/berth/berth/vendors/ascend/internal/status"
)

const (
	// reopenEvery is the longest time between tries of a socket or port, and
	// between looks at whether the socket's file is still there.
	reopenEvery    = 5 * time.Second
	requestTimeout = 10 * time.Second
	maxClients     = 128
	maxSocketPath  = 107
)

// servers are the status socket and the TCP ports. The chips matter more, so one
// that cannot be opened is reported and tried again.
type servers struct {
	*monitor
	ctx   context.Context
	stop  context.CancelFunc
	tasks sync.WaitGroup
}

// endpoint is one server. Its topic is that of its failure.
type endpoint struct {
	topic, name string
	handler     http.Handler
	listen      func() (net.Listener, error)
	// file is a socket's, which may be deleted with the kubelet's folder.
	file string
}

func newServers(ctx context.Context, m *monitor) *servers {
	s := &servers{monitor: m}
	s.ctx, s.stop = context.WithCancel(ctx)
	return s
}

func (s *servers) close() {
	s.stop()
	s.tasks.Wait()
}

func (s *servers) openPorts() {
	if address := s.opts.MetricsAddress; address != "" {
		s.open(endpoint{topic: "NoMetricsPort", name: "metrics", handler: s.metrics.Handler(), listen: func() (net.Listener, error) {
			return net.Listen("tcp", address)
		}})
	}
	if s.opts.HealthzAddress != "" {
		s.open(endpoint{topic: "NoHealthzPort", name: "liveness probes", handler: status.Healthz(s.Live), listen: s.listenHealthz})
	}
}

func (s *servers) listenHealthz() (net.Listener, error) {
	listener, err := net.Listen("tcp", s.opts.HealthzAddress)
	if err != nil || s.opts.CertFile == "" {
		return listener, err
	}
	// The files are read for each caller, so that they can be renewed.
	return tls.NewListener(listener, &tls.Config{MinVersion: tls.VersionTLS12, GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
		pair, err := tls.LoadX509KeyPair(s.opts.CertFile, s.opts.KeyFile)
		s.trouble("NoHealthzCertificate", err)
		return &pair, err
	}}), nil
}

func (s *servers) openSocket() {
	path := status.SocketPath(s.opts.StateDir)
	s.open(endpoint{
		topic: "NoStatusSocket", name: "status", handler: status.Handler(s.monitor, s.simulator, s.opts.Log), file: path,
		listen: func() (net.Listener, error) { return listenPrivately(path) },
	})
}

// listenPrivately makes a socket that has mode 0600 from its first moment. It
// replaces one that refuses connections, and nothing else.
func listenPrivately(path string) (net.Listener, error) {
	if len(path) > maxSocketPath {
		return nil, fmt.Errorf("%s is longer than the %d bytes that a socket's path may have", path, maxSocketPath)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	if conn, err := net.Dial("unix", path); err == nil {
		_ = conn.Close()
	} else if info, _ := os.Lstat(path); errors.Is(err, syscall.ECONNREFUSED) && info != nil && info.Mode().Type() == fs.ModeSocket {
		_ = os.Remove(path) // Listen reports the consequence.
	}
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		controlErr := raw.Control(func(fd uintptr) { err = syscall.Fchmod(int(fd), 0o600) })
		return errors.Join(controlErr, err)
	}}
	return config.Listen(context.Background(), "unix", path)
}

// open returns after the first try, so that whoever sees the plugin registered
// can also ask it.
func (s *servers) open(e endpoint) {
	if s.ctx.Err() != nil {
		return
	}
	listener, err := e.listen()
	s.tasks.Go(func() {
		for pause := 100 * time.Millisecond; ; pause = min(2*pause, reopenEvery) {
			if err == nil {
				s.trouble(e.topic, nil)
				s.serve(e, listener)
			} else {
				s.trouble(e.topic, fmt.Errorf("cannot serve %s for now: %w", e.name, err))
			}
			select {
			case <-s.ctx.Done():
				return
			case <-time.After(pause):
				listener, err = e.listen()
			}
		}
	})
}

// serve returns when the servers stop or the listener is of no more use.
func (s *servers) serve(e endpoint, listener net.Listener) {
	server := &http.Server{
		Handler: e.handler, ReadTimeout: requestTimeout, WriteTimeout: requestTimeout, MaxHeaderBytes: 8 << 10,
		ErrorLog: log.New(io.Discard, "", 0), // Or any port scanner could fill the log.
	}
	var look <-chan time.Time
	ours, _ := os.Stat(e.file)
	if e.file != "" {
		look = time.Tick(min(reopenEvery, s.opts.Period))
	} else {
		s.opts.Log.WithField("address", listener.Addr().String()).Infof("Serving %s", e.name)
	}
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		_ = server.Serve(netutil.LimitListener(listener, maxClients))
	}()
	for serving := true; serving; {
		select {
		case <-s.ctx.Done():
			serving = false
		case <-ended:
			serving = false
		case <-look:
		}
		if socket, ok := listener.(*net.UnixListener); ok {
			if present, _ := os.Stat(e.file); !os.SameFile(ours, present) {
				socket.SetUnlinkOnClose(false) // It may be another instance's by now.
				serving = false
			}
		}
	}
	_ = server.Close()
	<-ended
}
