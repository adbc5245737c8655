//go:build cgo

package dcmi_test

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"testing"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/dcmi"
	"github.com/berth/berth/ascend/dcmi/dcmitest"
	"github.com/berth/berth/ascend/sim"
)

const patience = time.Minute

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func errOf[T any](_ T, err error) error { return err }

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

func is(t *testing.T, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func next[T any](t testing.TB, values <-chan T) T {
	t.Helper()
	select {
	case value := <-values:
		return value
	case <-time.After(patience):
		t.Fatal("nothing arrived")
		panic("unreachable")
	}
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("never saw %s", what)
		}
	}
}

// tempDir is private whatever the umask, and short enough for a socket.
func tempDir(t testing.TB) string {
	dir := must(os.MkdirTemp("", "dcmi"))
	t.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}

// built holds the libraries, compiled once.
var built string //nolint:gochecknoglobals // set by TestMain alone

func TestMain(m *testing.M) {
	if dir := os.Getenv(childEnv); dir != "" {
		child(dir)
	}
	built = must(os.MkdirTemp("", "dcmi"))
	defer os.RemoveAll(built)
	check(dcmitest.Build(built, ""))
	m.Run()
}

// install copies the libraries to dir. The loader takes a copy for another
// library, so each test starts as a new process would.
func install(dir string) string {
	check(os.MkdirAll(dir, 0o755))
	for _, name := range []string{"libdcmi.so", "liblingqu-dcmi.so"} {
		check(os.WriteFile(filepath.Join(dir, name), must(os.ReadFile(filepath.Join(built, name))), 0o755))
	}
	return dir
}

// rig is the binding, on the C libraries, on a simulated node.
type rig struct {
	*dcmi.Driver
	dir    string
	node   *sim.Driver
	server *dcmitest.Server
	chips  []ascend.Address
}

// load stops short of Init.
func load(t testing.TB, profile string, omit ...string) *rig {
	r := &rig{dir: tempDir(t), node: must(sim.New(profile))}
	if len(omit) > 0 {
		check(dcmitest.Build(r.dir, "", omit...))
	} else {
		install(r.dir)
	}
	socket := filepath.Join(r.dir, "socket")
	t.Setenv(dcmitest.SocketEnv, socket)
	r.server = must(dcmitest.Serve(socket, r.node))
	r.Driver = must(dcmi.Open(r.dir, r.dir))
	t.Cleanup(func() {
		if err := errors.Join(r.Close(), r.server.Close()); err != nil {
			t.Error(err)
		}
	})
	for _, chip := range r.node.Profile().Chips {
		r.chips = append(r.chips, chip.Address)
	}
	return r
}

func start(t testing.TB, profile string, omit ...string) *rig {
	r := load(t, profile, omit...)
	check(r.Init())
	return r
}
