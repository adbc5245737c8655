package podresources_test

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	logtest "github.com/sirupsen/logrus/hooks/test"
	"go.uber.org/goleak"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
	"github.com/berth/berth/framework/podresources"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const accel, nic = "example.com/accel", "example.com/nic"

type ids = []framework.DeviceID

type strategy struct{}

func (strategy) Watch(ctx context.Context, publish func([]framework.Resource)) error {
	publish([]framework.Resource{
		{Name: accel, Devices: []framework.Device{
			{ID: "a", Healthy: true, NUMANodes: []framework.NUMANode{0, 1}}, {ID: "b", Healthy: true}, {ID: "c", Healthy: true},
		}},
		{Name: nic, Devices: []framework.Device{{ID: "n", Healthy: true}}},
	})
	<-ctx.Done()
	return nil
}

func (strategy) Allocate(context.Context, framework.Request) (framework.Allocation, error) {
	return framework.Allocation{}, nil
}

type node struct {
	*kubelettest.Kubelet
	dir, socket string
	client      *podresources.Client
}

func newNode(t *testing.T, rateLimit bool) node {
	dir, err := os.MkdirTemp("", "pr") // t.TempDir can be too long for sockets.
	check(t, err)
	n := node{dir: dir, socket: filepath.Join(dir, "pods", "kubelet.sock")}
	n.client = podresources.New(n.socket)
	n.Kubelet, err = kubelettest.Start(kubelettest.Config{PluginDir: dir, PodResourcesSocket: n.socket, RateLimit: rateLimit})
	check(t, err)
	t.Cleanup(func() { n.client.Close(); n.Stop(); _ = os.RemoveAll(dir) })
	return n
}

func (n node) list(t *testing.T) podresources.Snapshot {
	t.Helper()
	s, err := n.client.List(t.Context())
	check(t, err)
	return s
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestBothSourcesMergeAndSortIDs(t *testing.T) {
	n := newNode(t, false)
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	log, _ := logtest.NewNullLogger()
	done := make(chan error)
	go func() { done <- framework.Run(ctx, strategy{}, framework.Config{PluginDir: n.dir, Log: log}) }()
	defer func() { stop(); check(t, <-done) }()
	for _, name := range []framework.ResourceName{accel, nic} {
		_, err := n.AwaitList(ctx, name, nil)
		check(t, err)
	}
	for _, pod := range []kubelettest.Pod{
		{Name: "idle", Containers: []kubelettest.Container{{Name: "main"}}},
		{Name: "job", UID: "u", Containers: []kubelettest.Container{
			{Name: "setup", Kind: kubelettest.Init, Requests: []kubelettest.Request{{Resource: accel, IDs: ids{"c"}}}},
			{Name: "train", Requests: []kubelettest.Request{{Resource: accel, IDs: ids{"b", "a"}}, {Resource: nic, Count: 1}}},
			{Name: "logs"},
		}},
	} {
		_, err := n.Admit(ctx, pod)
		check(t, err)
	}

	if diff := cmp.Diff([]podresources.Pod{
		{Namespace: "default", Name: "idle", Containers: []podresources.Container{{Name: "main"}}},
		{Namespace: "default", Name: "job", Containers: []podresources.Container{
			{Name: "train", Devices: map[framework.ResourceName]ids{accel: {"a", "b"}, nic: {"n"}}}, {Name: "logs"},
		}},
	}, n.list(t).Pods); diff != "" {
		t.Error(diff)
	}
	entries, err := podresources.ReadCheckpoint(n.dir)
	check(t, err)
	if diff := cmp.Diff([]podresources.CheckpointEntry{
		{PodUID: "u", Container: "setup", Resource: accel, IDs: ids{"c"}},
		{PodUID: "u", Container: "train", Resource: accel, IDs: ids{"a", "b"}},
		{PodUID: "u", Container: "train", Resource: nic, IDs: ids{"n"}},
	}, entries); diff != "" {
		t.Error(diff)
	}

	check(t, n.SetFaults(kubelettest.Faults{HidePods: true}))
	if pods := n.list(t).Pods; len(pods) != 0 {
		t.Errorf("hidden pods were listed: %v", pods)
	}
}

func TestInstanceChangesWithTheKubeletOnly(t *testing.T) {
	n := newNode(t, false)
	seen := map[podresources.Instance]bool{"": true}
	for range 30 {
		instance := n.list(t).Kubelet
		if seen[instance] {
			t.Fatalf("a new kubelet is again %q", instance)
		}
		seen[instance] = true
		n.client.Close()
		if again := n.list(t).Kubelet; again != instance {
			t.Fatalf("the same kubelet is %q and then %q", instance, again)
		}
		check(t, n.Restart())
	}
}

func TestUnknownIsAnErrorAndAMissingSocketIsRecognisable(t *testing.T) {
	n := newNode(t, false)
	n.list(t)
	n.Stop()
	if _, err := n.client.List(t.Context()); err == nil || errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a stopped kubelet gave %v", err)
	}
	check(t, errors.Join(n.Restart(), n.SetFaults(kubelettest.Faults{NoPodResources: true})))
	if _, err := n.client.List(t.Context()); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing socket gave %v", err)
	}
	check(t, n.SetFaults(kubelettest.Faults{}))
	n.list(t)
}

func TestRetriesWhileThrottled(t *testing.T) {
	n := newNode(t, true)
	var calls sync.WaitGroup
	for range 30 {
		calls.Go(func() {
			if _, err := n.client.List(t.Context()); err != nil {
				t.Error(err)
			}
		})
	}
	calls.Wait()
}

func TestGivesUpOnAKubeletThatHangs(t *testing.T) {
	n := newNode(t, false)
	check(t, n.SetFaults(kubelettest.Faults{NoPodResources: true}))
	mute, err := net.Listen("unix", n.socket)
	check(t, err)
	defer mute.Close()
	if _, err := n.client.List(t.Context()); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}

func TestDistrustsAnotherUsersSocket(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can give a file away")
	}
	n := newNode(t, false)
	check(t, os.Chown(n.socket, 12345, 0))
	if _, err := n.client.List(t.Context()); err == nil || !strings.Contains(err.Error(), "belongs to user 12345") {
		t.Errorf("got %v", err)
	}
}

func TestUnreadableCheckpointIsAnError(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "kubelet_internal_checkpoint")
	if _, err := podresources.ReadCheckpoint(dir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing file gave %v", err)
	}
	for content, want := range map[string]string{"": "unexpected end", `{"Data":{"Pod`: "unexpected end", "{}": "no Data"} {
		check(t, os.WriteFile(path, []byte(content), 0o600))
		if _, err := podresources.ReadCheckpoint(dir); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want %q", content, err, want)
		}
	}
	check(t, os.Truncate(path, 1<<30))
	if _, err := podresources.ReadCheckpoint(dir); err == nil || !strings.Contains(err.Error(), "larger than 32 MiB") {
		t.Errorf("a huge file gave %v", err)
	}
}
