package dcmitest

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
)

// Server answers the libraries from a simulated node. Each process that loads
// them gets a snapshot and subscriptions of its own, which end with it.
//
// A method of the binding counts as one call in the simulator, or as two where
// the binding has a second way to ask: for an IP address, or a failed ChipInfo.
type Server struct {
	stop     context.CancelFunc
	stopped  chan struct{}
	overlaps atomic.Int64

	mu        sync.Mutex
	overrides map[string][]reply
}

// Serve listens on a new Unix socket and answers until Close.
func Serve(socket string, node *sim.Driver) (*Server, error) {
	listener, err := net.Listen("unix", socket)
	if err != nil {
		return nil, fmt.Errorf("serve the simulated driver: %w", err)
	}
	ctx, stop := context.WithCancel(context.Background())
	s := &Server{stop: stop, stopped: make(chan struct{}), overrides: map[string][]reply{}}
	profile := node.Profile()
	var group sync.WaitGroup
	group.Go(func() {
		<-ctx.Done()
		listener.Close()
	})
	go func() {
		defer close(s.stopped)
		defer group.Wait()
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			group.Go(func() { s.serve(ctx, &session{conn: conn, node: node.Attach(), profile: profile}) })
		}
	}()
	return s, nil
}

// Close removes the socket and ends all connections. It fails if a call still
// hangs in the simulator after 5 s.
func (s *Server) Close() error {
	s.stop()
	select {
	case <-s.stopped:
		return nil
	case <-time.After(5 * time.Second):
		return errors.New("a call still hangs in the simulator")
	}
}

// Overlaps is the number of calls that entered a library while another thread
// was inside it. The real driver forbids that. The stand-in makes such a call
// wait, and it is counted when its turn comes.
func (s *Server) Overlaps() int { return int(s.overlaps.Load()) }

// Override queues an answer for one call of a C function, in place of the
// simulator's, to test what no working driver would say. outputs are the
// function's values as the C source of the libraries takes them: numbers one to
// a word, a list after its count, and text one character to a word.
func (s *Server) Override(symbol string, status ascend.Status, outputs ...uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.overrides[symbol] = append(s.overrides[symbol], reply{status, outputs})
}

func (s *Server) override(symbol string) (r reply, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if ok = len(s.overrides[symbol]) > 0; ok {
		r, s.overrides[symbol] = s.overrides[symbol][0], s.overrides[symbol][1:]
	}
	return r, ok
}

// request is struct request of shim/wire.h.
type request struct {
	Symbol     [48]byte
	Overlapped int32
	Args       [5]int32
	Text       [32]byte
}

type reply struct {
	status ascend.Status
	words  []uint32
}

func (s *Server) serve(ctx context.Context, c *session) {
	defer c.node.Close()
	defer c.conn.Close()
	defer context.AfterFunc(ctx, func() { c.conn.Close() })()
	for {
		var req request
		if binary.Read(c.conn, binary.LittleEndian, &req) != nil {
			return
		}
		s.overlaps.Add(int64(req.Overlapped))
		symbol := cString(req.Symbol[:])
		c.turn.Lock()
		r, ok := s.override(symbol)
		if !ok {
			var err error
			if r.words, err = c.answer(symbol, req); err != nil && !errors.As(err, &r.status) {
				r.status = ascend.StatusInternal
			}
		}
		c.write(r)
		c.turn.Unlock()
	}
}

// write leaves a broken connection for the next read to find.
func (c *session) write(r reply) {
	_ = binary.Write(c.conn, binary.LittleEndian, append([]uint32{uint32(1 + len(r.words)), uint32(r.status)}, r.words...))
}

func (c *session) sendEvent(words ...uint32) {
	c.turn.Lock()
	defer c.turn.Unlock()
	c.write(reply{words: words})
}

func cString(field []byte) string {
	text, _, _ := bytes.Cut(field, []byte{0})
	return string(text)
}
