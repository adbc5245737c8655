// Package sock handles the Unix sockets that a kubelet and its plugins share.
package sock

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"syscall"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

const (
	// Kubelet is the name of the kubelet's socket in the plugin folder.
	Kubelet = "kubelet.sock"

	// MaxPath is the length of the longest socket path: 108 bytes with its NUL.
	MaxPath = 107
)

// ID tells a file from its successors at the same path. It includes the
// modification time because file systems reuse an inode number at once.
type ID struct {
	Dev, Ino uint64
	Modified int64
}

// Identify returns the ID of the file at path, or the zero ID if there is none.
func Identify(path string) ID {
	info, err := os.Stat(path)
	if err != nil {
		return ID{}
	}
	return idOf(info)
}

func idOf(info fs.FileInfo) ID {
	st := info.Sys().(*syscall.Stat_t)
	return ID{Dev: st.Dev, Ino: st.Ino, Modified: info.ModTime().UnixNano()}
}

// Trusted is like Identify, but fails unless the file belongs to root or to
// this process's user.
func Trusted(path string) (ID, error) {
	info, err := os.Stat(path)
	if err != nil {
		return ID{}, err
	}
	if uid := int(info.Sys().(*syscall.Stat_t).Uid); uid != 0 && uid != os.Geteuid() {
		return ID{}, fmt.Errorf("%s belongs to user %d, who is neither root nor this process's user", path, uid)
	}
	return idOf(info), nil
}

// connect needs no deadline: with a full backlog it fails with EAGAIN.
func connect(path string) (net.Conn, error) {
	return net.DialUnix("unix", nil, &net.UnixAddr{Name: path, Net: "unix"})
}

// Answers reports whether somebody listens at path. A socket that is too busy
// to accept, or that we may not open, counts as alive.
func Answers(path string) bool {
	conn, err := connect(path)
	if err == nil {
		_ = conn.Close()
	}
	return err == nil || errors.Is(err, syscall.EAGAIN) || errors.Is(err, fs.ErrPermission)
}

// RemoveStale removes path if it is a socket that refuses connections.
func RemoveStale(path string) {
	conn, err := connect(path)
	if err == nil {
		_ = conn.Close()
	}
	if info, statErr := os.Lstat(path); statErr == nil && info.Mode().Type() == fs.ModeSocket && errors.Is(err, syscall.ECONNREFUSED) {
		_ = os.Remove(path) // A leftover does no harm: its name is not used again.
	}
}

// Listen creates a socket that has mode 0600 from its first moment: Linux gives
// the file the mode of the unbound socket. Closing the listener removes the file.
func Listen(path string) (net.Listener, error) {
	lc := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		var chmodErr error
		err := raw.Control(func(fd uintptr) { chmodErr = syscall.Fchmod(int(fd), 0o600) })
		return errors.Join(err, chmodErr)
	}}
	return lc.Listen(context.Background(), "unix", path)
}

// Client is a gRPC client with exactly one connection. It never redials, so
// every answer comes from the process that listened on the file ID, and no
// caller ever waits for gRPC's backoff.
type Client struct {
	*grpc.ClientConn
	ID  ID
	raw net.Conn
}

// Dial connects to the socket at path, which must be [Trusted].
func Dial(path string, opts ...grpc.DialOption) (*Client, error) {
	id, err := Trusted(path)
	if err != nil {
		return nil, err
	}
	raw, err := connect(path)
	if err != nil {
		return nil, err
	}
	if Identify(path) != id {
		_ = raw.Close()
		return nil, fmt.Errorf("%s was replaced while connecting", path)
	}
	unused := make(chan net.Conn, 1)
	unused <- raw
	conn, err := grpc.NewClient("passthrough:///localhost", append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithIdleTimeout(0),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			select {
			case c := <-unused:
				return c, nil
			default:
				return nil, fmt.Errorf("the connection to %s has ended", path)
			}
		}),
	}, opts...)...)
	if err != nil {
		_ = raw.Close()
		return nil, err
	}
	return &Client{ClientConn: conn, ID: id, raw: raw}, nil
}

// Close ends the connection and the calls on it. It may be called again.
func (c *Client) Close() {
	_ = c.raw.Close() // First, or gRPC waits to say goodbye to a peer that may not be reading.
	_ = c.ClientConn.Close()
}
