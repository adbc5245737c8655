//go:build e2e

// Package e2e tests the plugin's image under a real kubelet, in the one-node
// cluster of test/lab. Run it with "make e2e".
//
// The tests stay outside the lab and reach into it, so that they and the
// simulated hardware outlive a reboot. They share the node and run one by one.
package e2e

import (
	"bytes"
	"cmp"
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
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

const (
	labScript = "../lab/cluster.sh"
	nodeName  = "lab-node"
	// apiServer is an address in the lab's network.
	apiServer = "https://127.0.0.1"
	pluginDir = "/var/lib/kubelet/device-plugins"

	// patience bounds every wait. It is long because the machine may be busy.
	patience = 90 * time.Second
	poll     = 100 * time.Millisecond
)

var errNotFound = errors.New("not found")

// lab is one test's handle on the cluster. Its methods fail the test.
type lab struct {
	t      *testing.T
	dir    string
	client *http.Client
}

func openLab(t *testing.T) *lab {
	l := &lab{t: t, dir: os.Getenv("LAB_DIR")}
	if l.dir == "" {
		t.Fatal(`LAB_DIR names no lab; run "make e2e"`)
	}
	l.client = &http.Client{Transport: l.transport(""), Timeout: patience}
	return l
}

func (l *lab) must(err error) {
	l.t.Helper()
	if err != nil {
		l.t.Fatal(err)
	}
}

// await repeats check until it returns nil.
func (l *lab) await(what string, check func() error) {
	l.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(poll) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			l.t.Fatalf("waiting for %s: %v", what, err)
		}
	}
}

// expect fails the test, which goes on, unless got and want print alike.
func (l *lab) expect(what string, got, want any) {
	l.t.Helper()
	if err := same(got, want); err != nil {
		l.t.Errorf("%s: %v", what, err)
	}
}

// expectMatch fails the test, which goes on, unless text matches all the patterns.
func (l *lab) expectMatch(text string, patterns ...string) {
	l.t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile(pattern).MatchString(text) {
			l.t.Errorf("nothing matches %q in:\n%s", pattern, text)
		}
	}
}

func same(got, want any) error {
	if got, want := fmt.Sprint(got), fmt.Sprint(want); got != want {
		return fmt.Errorf("got %q, want %q", got, want)
	}
	return nil
}

// script runs a command of the lab's script, and returns what it printed.
func (l *lab) script(input string, args ...string) string {
	l.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 2*patience)
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, labScript, args...)
	cmd.Stdin, cmd.Stderr, cmd.WaitDelay = strings.NewReader(input), &stderr, time.Second
	output, err := cmd.Output()
	if err != nil {
		l.t.Fatalf("%q: %v\n%s%s", args, err, output, &stderr)
	}
	return strings.TrimSpace(string(output))
}

// run runs a program on the node.
func (l *lab) run(args ...string) string {
	l.t.Helper()
	return l.script("", append([]string{"exec"}, args...)...)
}

func (l *lab) apply(manifest string) {
	l.t.Helper()
	l.script(manifest, "exec", "kubectl", "apply", "--validate=false", "-f", "-")
}

// proc is a path in the /proc folder of the node's first process.
func (l *lab) proc(name string) (string, error) {
	text, err := os.ReadFile(filepath.Join(l.dir, "init.pid"))
	if err != nil {
		return "", fmt.Errorf("the lab is not up: %w", err)
	}
	pid, _, _ := strings.Cut(string(text), " ")
	return filepath.Join("/proc", pid, name), nil
}

// file is where this process finds a file of the node. No part of path may be an
// absolute symlink, which would lead back to the host.
func (l *lab) file(path string) string {
	l.t.Helper()
	root, err := l.proc("root")
	l.must(err)
	return filepath.Join(root, path)
}

// disk is file for paths under /var/lib, and stays valid across a reboot.
func (l *lab) disk(path string) string { return filepath.Join(l.dir, "disk", path) }

func (l *lab) writeFile(path, text string) {
	l.t.Helper()
	l.must(os.MkdirAll(l.file(filepath.Dir(path)), 0o755))
	l.must(os.WriteFile(l.file(path), []byte(text), 0o644))
}

// inNetwork calls open on a thread in the node's network, where its sockets stay.
func (l *lab) inNetwork(open func() error) error {
	path, err := l.proc("ns/net")
	if err != nil {
		return err
	}
	network, err := os.Open(path)
	if err != nil {
		return err
	}
	defer network.Close()
	result := make(chan error)
	go func() {
		runtime.LockOSThread() // Never unlocked, so the thread ends with the goroutine.
		err := unix.Setns(int(network.Fd()), unix.CLONE_NEWNET)
		if err == nil {
			err = open()
		}
		result <- err
	}()
	return <-result
}

// transport reaches the API server as a user, or if that is empty as its administrator.
func (l *lab) transport(user string) http.RoundTripper {
	l.t.Helper()
	config, err := clientcmd.BuildConfigFromFlags(apiServer, filepath.Join(l.dir, "conf/admin.kubeconfig"))
	l.must(err)
	config.Impersonate.UserName = user
	config.Dial = func(ctx context.Context, network, address string) (conn net.Conn, err error) {
		err = l.inNetwork(func() (err error) {
			conn, err = new(net.Dialer).DialContext(ctx, network, address)
			return err
		})
		return conn, err
	}
	transport, err := rest.TransportFor(config)
	l.must(err)
	return transport
}

// request calls the API server, with body as JSON unless it is nil. A PATCH is a merge.
func (l *lab) request(method, path string, body any) ([]byte, error) {
	var payload bytes.Buffer
	if body != nil {
		if err := json.NewEncoder(&payload).Encode(body); err != nil {
			return nil, err
		}
	}
	request, err := http.NewRequest(method, apiServer+path, &payload)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", cmp.Or(map[string]string{http.MethodPatch: "application/merge-patch+json"}[method], "application/json"))
	response, err := l.client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	switch {
	case response.StatusCode == http.StatusNotFound:
		return nil, fmt.Errorf("%s: %w", path, errNotFound)
	case response.StatusCode >= http.StatusMultipleChoices:
		return nil, fmt.Errorf("%s %s: %s", method, path, answer)
	}
	return answer, err
}

func (l *lab) send(method, path string, body any) {
	l.t.Helper()
	_, err := l.request(method, path, body)
	l.must(err)
}

// remove deletes an object if it exists.
func (l *lab) remove(path string) {
	l.t.Helper()
	if _, err := l.request(http.MethodDelete, path, nil); !errors.Is(err, errNotFound) {
		l.must(err)
	}
}

func (l *lab) annotate(path string, annotations map[string]string) {
	l.t.Helper()
	l.send(http.MethodPatch, path, map[string]any{"metadata": map[string]any{"annotations": annotations}})
}

// get reads an object, which is zero if it does not exist.
func get[T any](l *lab, path string) (object T) {
	l.t.Helper()
	answer, err := l.request(http.MethodGet, path, nil)
	if !errors.Is(err, errNotFound) {
		l.must(err)
		l.must(json.Unmarshal(answer, &object))
	}
	return object
}
