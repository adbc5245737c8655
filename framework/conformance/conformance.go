// Package conformance checks that a device plugin copes with what a kubelet
// does. It plays the kubelet with [kubelettest] and speaks to the plugin only
// over the sockets, so the plugin need not be built on Berth.
//
// A Go test calls [Run]. The command berth-conformance, which is built on
// [Check], does the same for a binary in any language.
package conformance

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
)

// Plugin describes the plugin under test. Only Start is required. The hooks are
// called one at a time, with a deadline that they must heed.
type Plugin struct {
	// Start runs one instance of the plugin until ctx ends, and returns nil or
	// the error of ctx once it has stopped. It is called several times, always
	// with the same Dirs, and once while another instance is still running.
	// Every instance must find the same devices, at least one of them healthy.
	Start func(ctx context.Context, dirs Dirs) error

	// Resources are those that the plugin must register, and that are checked.
	// The default is all that appear within Quiet of the first.
	Resources []framework.ResourceName

	// RaiseFault breaks the hardware behind a healthy device, the first of its
	// resource, and ClearFault mends it. Any healthy devices of that resource
	// may turn unhealthy or leave the list, and all must return. Set both hooks
	// or neither; without them, the checks that need a fault are skipped.
	RaiseFault, ClearFault func(ctx context.Context, resource framework.ResourceName, id framework.DeviceID) error

	// BeforePod precedes every valid allocation, and does what a scheduler and
	// an API server would. The pod has a namespace, name and UID of its own, is
	// the only one on the node, and has one container or an Init and an App
	// container, with one request each. The hook may change the requests, or
	// veto the pod with an error that wraps [ErrSkip].
	BeforePod func(ctx context.Context, pod *kubelettest.Pod) error

	// AfterPod is called when a pod that BeforePod accepted has left the node,
	// admitted or not. When it returns, the pod's devices must be free to use.
	AfterPod func(ctx context.Context, pod kubelettest.Pod) error

	// Usage counts what the one running instance holds, by kind, such as
	// "threads". No count may keep growing. The default counts the goroutines
	// that descend from Start, which parallel tests do not disturb.
	Usage func(ctx context.Context) (map[string]int, error)

	// Dirs fixes the paths for a plugin that cannot be told them. An empty one
	// is placed in a fresh temporary folder. Every socket in PluginDir is
	// deleted, unless it belongs to a real kubelet, in which case nothing runs.
	Dirs Dirs

	// Timeout bounds each wait for the plugin or a hook. The default is 30 seconds.
	Timeout time.Duration

	// Quiet is how long a state must last to count as settled. Set it above the
	// plugin's longest polling interval. The default is 50 milliseconds.
	Quiet time.Duration

	// RestartLimit is the time from a kubelet's restart within which the lists
	// must be back. A real kubelet may allow as little as 200 milliseconds. By
	// default the time is only reported, so that a busy machine fails no test.
	RestartLimit time.Duration

	// Skip names checks to leave out. An unknown name is an error.
	Skip []string
}

// Dirs tells a plugin where the kubelet is.
type Dirs struct {
	// PluginDir is the folder that holds kubelet.sock.
	PluginDir string

	// PodResourcesSocket serves the pod-resources API.
	PodResourcesSocket string
}

// ErrSkip is wrapped by [Plugin.BeforePod] to veto a pod that the plugin is not
// meant to serve. The error's text is reported as the reason.
var ErrSkip = errors.New("skipped")

// Status is the outcome of a check.
type Status string

// The outcomes of a check. Only Fail counts against the plugin.
const (
	Pass Status = "pass"
	Fail Status = "fail"
	Skip Status = "skip"
)

// Result is what one check found.
type Result struct {
	// Name is the check's name, which is also that of its subtest.
	Name string

	// Why is the kubelet's behaviour that calls for the check.
	Why string

	Status Status

	// Detail says why the check failed or was skipped. For a pass it has what
	// was measured and what was left out, and may be empty.
	Detail string

	Elapsed time.Duration
}

// Run runs each check as a subtest of t, in order. Any of them can be picked
// with go test's -run or -skip. Calls of Run may be parallel.
func Run(t *testing.T, p Plugin) {
	t.Helper()
	s, err := newSuite(p)
	if err != nil {
		t.Fatal(err)
	}
	defer s.close()
	for _, c := range checks() {
		t.Run(c.name, func(t *testing.T) {
			r := s.run(t.Context(), c)
			t.Log(r.Why)
			switch {
			case r.Status == Fail:
				t.Error(r.Detail)
			case r.Status == Skip:
				t.Skip(r.Detail)
			case r.Detail != "":
				t.Log(r.Detail)
			}
		})
	}
}

// Check is [Run] without a test: it passes each result to report as soon as it
// is known. A failed check is no error. The error says that p is unusable, that
// the stand-in cannot take the place of a kubelet in p.Dirs, or that ctx ended.
// Check stops the plugin before it returns, and abandons one that will not stop.
func Check(ctx context.Context, p Plugin, report func(Result)) error {
	s, err := newSuite(p)
	if err != nil {
		return err
	}
	defer s.close()
	for _, c := range checks() {
		r := s.run(ctx, c)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		report(r)
	}
	return nil
}

// check is one row of the suite.
type check struct {
	name string
	run  func(*suite, context.Context) error
	why  string
}

const registrationCheck = "registration"

func checks() []check {
	return []check{
		{registrationCheck, (*suite).registration,
			"The kubelet calls the plugin back during Register, and refuses another API version or a malformed resource name."},
		{"first-list", (*suite).firstList,
			"The kubelet offers no device until a list arrives, and tells devices apart by their IDs alone."},
		{"allocate", (*suite).allocate,
			"The kubelet fails a pod for good if Allocate fails, and hands the answer to the container runtime unchecked."},
		{"init-container", (*suite).initContainer,
			"The kubelet allocates an init container's devices again for the next container, and never says that they were freed."},
		{"invalid-allocate", (*suite).invalidAllocate,
			"The kubelet may ask for a device that has just left the list, and starts the container on any answer but an error."},
		{"preferred-allocation", (*suite).preferredAllocation,
			"The kubelet fails the pod if a preference fails, and patches up a malformed one at random."},
		{"concurrency", (*suite).concurrency,
			"The kubelet admits one pod at a time, but makes other calls meanwhile, and waits for an allocation without a deadline."},
		{"health", (*suite).health,
			"The kubelet learns of a fault, and of its end, only from a new list."},
		{"slow-reader", (*suite).slowReader,
			"The kubelet saves a file after each list and can fall behind, and then believes the last list that it reads."},
		{"kubelet-restart", (*suite).kubeletRestart,
			"A starting kubelet deletes all sockets, and as little as 200 ms later may kill pods whose devices are not listed again."},
		{"standing-fault", (*suite).standingFault,
			"A restarted kubelet has forgotten which devices are unhealthy, and acts on the first list at once."},
		{"deleted-socket", (*suite).deletedSocket,
			"The kubelet keeps its connection when a socket file goes, and drops a second registration when the first one's stream ends."},
		{"closed-stream", (*suite).closedStream,
			"The kubelet never reopens a stream: the resource has no devices until the plugin registers again."},
		{"stable-ids", (*suite).stableIDs,
			"The kubelet remembers devices by ID, so a new ID for a device in use gives that device to a second pod."},
		{"second-instance", (*suite).secondInstance,
			"When two plugins are registered for a resource, as in a rolling update, the exit of one makes the kubelet drop the other."},
		{"leaks", (*suite).leaks,
			"A plugin outlives many kubelets and pods, and only a starting kubelet clears away sockets."},
		{"shutdown", (*suite).shutdown,
			"The kubelet kills a plugin that outstays its grace period, and sends pods to it for as long as its stream is open."},
	}
}

func checkNames() (names []string) {
	for _, c := range checks() {
		names = append(names, c.name)
	}
	return names
}
