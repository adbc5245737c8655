package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
)

const (
	res910 framework.ResourceName = "huawei.com/Ascend910"
	// patience bounds every wait. A passing test needs a fraction of it.
	patience = time.Minute
	// binaryEnv tells the tests where TestMain has put the command.
	binaryEnv = "BERTH_TEST_BINARY"
)

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "plugin")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)
	binary := filepath.Join(dir, "device-plugin")
	output, err := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s -X main.version=v1.2.3", "-o", binary, ".").CombinedOutput()
	if err := errors.Join(err, os.Setenv(binaryEnv, binary)); err != nil {
		panic(fmt.Sprintf("building the command: %v\n%s", err, output))
	}
	m.Run()
}

// host is a node in a temporary folder, with a kubelet that has no pod-resources API.
type host struct {
	*testing.T
	root    string
	kubelet *kubelettest.Kubelet
	ctx     context.Context
	// env is all the environment that the command gets.
	env []string
}

func newHost(t *testing.T) *host {
	t.Helper()
	t.Parallel()
	root, err := os.MkdirTemp("", "host") // Sockets need a short path.
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	h := &host{T: t, root: root, ctx: ctx}
	h.must(err)
	h.kubelet, err = kubelettest.Start(kubelettest.Config{PluginDir: h.path("plugins")})
	h.must(err)
	h.write("host/dev/davinci_manager", "")
	t.Cleanup(func() {
		cancel()
		h.kubelet.Stop()
		h.must(os.RemoveAll(root))
	})
	return h
}

func (h *host) path(name string) string { return filepath.Join(h.root, name) }

func (h *host) write(name, text string) {
	h.Helper()
	h.must(errors.Join(os.MkdirAll(filepath.Dir(h.path(name)), 0o755), os.WriteFile(h.path(name), []byte(text), 0o644)))
}

func (h *host) must(err error) {
	h.Helper()
	if err != nil {
		h.Fatal(err)
	}
}

func (h *host) contains(text string, wants ...string) {
	h.Helper()
	for _, want := range wants {
		if !strings.Contains(text, want) {
			h.Errorf("%q is missing from:\n%s", want, text)
		}
	}
}

func (h *host) eventually(what string, ok func() bool) {
	h.Helper()
	for tick := time.Tick(10 * time.Millisecond); !ok(); <-tick {
		if h.ctx.Err() != nil {
			h.Fatalf("gave up waiting for %s", what)
		}
	}
}

// command keeps the process inside the host's folder.
func (h *host) command(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(h.ctx, os.Getenv(binaryEnv), slices.Concat([]string{
		"--plugin-dir=" + h.path("plugins"), "--pod-resources-socket=" + h.path("absent.sock"),
		"--config-dir=" + h.path("config"), "--host-root=" + h.path("host"), "--cdi-dir=" + h.path("cdi"),
	}, args)...)
	cmd.Env = append([]string{"TMPDIR=" + h.root}, h.env...)
	return cmd
}

// exits runs the command to its end. It returns the standard output after a
// success, and else the standard error.
func (h *host) exits(code int, args ...string) string {
	h.Helper()
	var stdout, stderr strings.Builder
	cmd := h.command(args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != code {
		h.Fatalf("%.200q: %v, want the exit code %d\n%s%s", args, err, code, &stdout, &stderr)
	}
	if code == 0 {
		return stdout.String()
	}
	return stderr.String()
}

// process is a running plugin.
type process struct {
	*host
	cmd    *exec.Cmd
	mu     sync.Mutex
	stderr bytes.Buffer
}

// launch starts a plugin that must exit cleanly at the end of the test.
func (h *host) launch(args ...string) *process {
	h.Helper()
	p := &process{host: h, cmd: h.command(args...)}
	p.cmd.Stderr = p
	h.must(p.cmd.Start())
	h.Cleanup(func() {
		if p.cmd.ProcessState == nil {
			p.stop(syscall.SIGTERM)
		}
		if h.Failed() {
			h.Logf("the plugin's log:\n%s", p.log())
		}
	})
	return p
}

// start launches a plugin on a simulated 910B, and waits until it has registered.
func (h *host) start(args ...string) *process {
	h.Helper()
	p := h.launch(append([]string{"--simulate=910B"}, args...)...)
	p.awaitLog("Registered with the kubelet")
	h.awaitHealthy(-1)
	return p
}

func (p *process) Write(line []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stderr.Write(line)
}

func (p *process) log() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stderr.String()
}

func (p *process) awaitLog(text string) {
	p.Helper()
	p.eventually("the log to say "+text, func() bool { return strings.Contains(p.log(), text) })
}

func (p *process) stop(signal syscall.Signal) {
	p.Helper()
	if err := errors.Join(p.cmd.Process.Signal(signal), p.cmd.Wait()); err != nil && signal != syscall.SIGKILL {
		p.Errorf("after the signal %q: %v", signal, err)
	}
}

// awaitHealthy waits for a list with that many healthy chips, or for any with -1.
func (h *host) awaitHealthy(count int) {
	h.Helper()
	_, err := h.kubelet.AwaitList(h.ctx, res910, func(l kubelettest.List) bool { return count < 0 || len(l.Healthy()) == count })
	h.must(err)
}

// report spells out the part of the promised JSON that the tests read.
type report struct {
	Phase       string
	Live, Ready bool
	Chips       []struct {
		Name, State, Reason, Why string
		Healthy                  bool
	}
	Problems []struct{ Topic, Text string }
}

func (h *host) status() (r report) {
	h.Helper()
	h.must(json.Unmarshal([]byte(h.exits(0, "status", "-o", "json")), &r))
	return r
}

func (h *host) awaitPhase(phase string) {
	h.Helper()
	h.eventually("the phase "+phase, func() bool { return h.command("status").Run() == nil && h.status().Phase == phase })
}

// takePort holds an ephemeral port until the listener is closed.
func (h *host) takePort() (net.Listener, string) {
	h.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	h.must(err)
	h.Cleanup(func() { _ = listener.Close() })
	return listener, fmt.Sprint(listener.Addr().(*net.TCPAddr).Port)
}

// freePort may be taken again by another test, which the plugin then waits out.
func (h *host) freePort() string {
	listener, port := h.takePort()
	h.must(listener.Close())
	return port
}

func (h *host) fetch(client *http.Client, method, url string) (int, string) {
	h.Helper()
	request, err := http.NewRequestWithContext(h.ctx, method, url, nil)
	h.must(err)
	response, err := client.Do(request)
	h.must(err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	h.must(err)
	return response.StatusCode, string(body)
}

func (p *process) metricsURL() string {
	p.awaitLog("Serving metrics")
	return "http://" + regexp.MustCompile(`Serving metrics" address="(.*)"`).FindStringSubmatch(p.log())[1]
}
