package kubelettest_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	podapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/internal/sock"
	"github.com/berth/berth/framework/kubelettest"
)

const (
	app     = kubelettest.App
	initial = kubelettest.Init
	sidecar = kubelettest.Sidecar
)

func TestInitDevicesAreReusedAndSidecarsKeepTheirs(t *testing.T) {
	n := newNode(t, kubelettest.Config{})
	asked := make(chan string, 10)
	n.start("a.sock", &plugin{devices: eight(), prefer: func(r *pluginapi.ContainerPreferredAllocationRequest) ([]string, error) {
		asked <- fmt.Sprintf("%d of %d with %d", r.AllocationSize, len(r.AvailableDeviceIDs), len(r.MustIncludeDeviceIDs))
		return slices.Sorted(slices.Values(r.AvailableDeviceIDs))[:r.AllocationSize], nil
	}})
	grants := n.admit("p", container("a3", app, 3), container("i2", initial, 2), container("i1", initial, 1), container("s", sidecar, 1), container("a1", app, 1))
	close(asked)

	var got []string
	for _, g := range grants {
		got = append(got, fmt.Sprint(g.Container, g.IDs))
	}
	for a := range asked {
		got = append(got, a)
	}
	reused, kept := grants[1].IDs[0], grants[2].IDs[0]
	left := map[framework.DeviceID]string{"0": "1", "1": "0"}
	want := []string{
		"i2[0 1]", fmt.Sprintf("i1[%s]", reused), fmt.Sprintf("s[%s]", kept), fmt.Sprintf("a3[%s 2 3]", left[kept]), "a1[4]",
		"2 of 8 with 0", "3 of 7 with 1", "1 of 4 with 0",
	}
	if diff := cmp.Diff(want, got); diff != "" || left[reused] == "" {
		t.Errorf("got %v\n%s", got, diff)
	}
}

func TestAdmissionFailures(t *testing.T) {
	n := newNode(t, kubelettest.Config{})
	one := kubelettest.NewPod("one", accel, 1)
	_, err := n.Admit(n.ctx, one)
	wantError(t, err, "no healthy devices present")

	var calls atomic.Int32
	n.start("a.sock", &plugin{devices: []string{"0", "1", "2!"}, onAllocate: func([]string) error {
		if calls.Add(1) == 2 {
			return errors.New("the chip is resetting")
		}
		return nil
	}})
	_, err = n.Admit(n.ctx, kubelettest.Pod{Name: "p", Containers: []kubelettest.Container{container("a", app, 1), container("b", app, 1)}})
	wantError(t, err, "the chip is resetting")

	n.admit("p", container("i", initial, 2), container("a", app, 1))
	_, err = n.Admit(n.ctx, one)
	wantError(t, err, "Requested: 1, Available: 0")
	check(t, n.Remove(kubelettest.Pod{Name: "p"}))
	wantError(t, n.Remove(kubelettest.Pod{Name: "p"}), "not on the node")

	one.Containers[0].Requests[0].IDs = []framework.DeviceID{"2"}
	_, err = n.Admit(n.ctx, one)
	wantError(t, err, "not healthy and free")
	one.Containers[0].Requests[0].IDs = []framework.DeviceID{"1", "0"}
	if grants, err := n.Admit(n.ctx, one); err != nil || grants[0].Allocation.Env["IDS"] != "10" {
		t.Errorf("forced IDs gave %v, %v", grants, err)
	}
}

func TestPreferenceIsAdviceButItsErrorIsFatal(t *testing.T) {
	n := newNode(t, kubelettest.Config{})
	n.start("a.sock", &plugin{devices: eight(), prefer: func(r *pluginapi.ContainerPreferredAllocationRequest) ([]string, error) {
		if r.AllocationSize == 1 {
			return nil, errors.New("not supported")
		}
		return []string{"unknown", "5"}, nil
	}})
	if got := n.admit("p", container("a", app, 2))[0].IDs; len(got) != 2 || !slices.Contains(got, "5") || slices.Contains(got, "unknown") {
		t.Errorf("got %v", got)
	}
	_, err := n.Admit(n.ctx, kubelettest.NewPod("q", accel, 1))
	wantError(t, err, "not supported")
}

func TestSeedDecidesTheOrder(t *testing.T) {
	order := func(seed uint64) string {
		n := newNode(t, kubelettest.Config{Seed: seed})
		n.start("a.sock", &plugin{devices: eight()})
		return n.admit("p", container("a", app, 8))[0].Allocation.Env["IDS"]
	}
	if a, again, b := order(1), order(1), order(2); a != again || a == b || a == "01234567" {
		t.Errorf("seeds 1, 1 and 2 gave %s, %s and %s", a, again, b)
	}
}

func TestPodsAreAdmittedOneAtATime(t *testing.T) {
	n := newNode(t, kubelettest.Config{})
	var inside atomic.Int32
	n.start("a.sock", &plugin{devices: eight(), onAllocate: func([]string) error {
		defer inside.Add(-1)
		if inside.Add(1) > 1 {
			return errors.New("two calls at once")
		}
		time.Sleep(5 * time.Millisecond) // slow work
		return nil
	}})
	var pods sync.WaitGroup
	for _, name := range eight() {
		pods.Go(func() {
			if _, err := n.Admit(n.ctx, kubelettest.NewPod(name, accel, 1)); err != nil {
				t.Error(err)
			}
		})
	}
	pods.Wait()
}

func TestReadmissionKillsPodsWithAContainerThatIsNotRunning(t *testing.T) {
	for name, c := range map[string]struct {
		devices []string
		want    string
	}{
		"plugin is late":    {nil, "init crashed"},
		"plugin is back":    {eight(), ""},
		"devices unhealthy": {strings.Fields("0! 1! 2! 3! 4! 5! 6! 7! 8"), "init crashed"},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, kubelettest.Config{})
			n.start("a.sock", &plugin{devices: eight()})
			n.admit("running", container("s", sidecar, 1), container("a", app, 1))
			n.admit("init", container("i", initial, 1), container("a", app, 1))
			n.admit("crashed", container("a", app, 1))
			check(t, errors.Join(n.StopContainer(kubelettest.Pod{Name: "crashed"}, "a"), n.Restart()))
			if c.devices != nil {
				n.start("b.sock", &plugin{devices: c.devices})
			}
			var killed []string
			for _, k := range n.Readmit() {
				killed = append(killed, k.Pod.Name)
			}
			if got := strings.Join(killed, " "); got != c.want {
				t.Errorf("killed %q, want %q", got, c.want)
			}
		})
	}
}

func (n *node) lister() podapi.PodResourcesListerClient {
	conn, err := sock.Dial(n.cfg.PodResourcesSocket)
	check(n.t, err)
	n.t.Cleanup(conn.Close)
	return podapi.NewPodResourcesListerClient(conn)
}

func TestPodResourcesDuringAllocation(t *testing.T) {
	n := newNode(t, kubelettest.Config{})
	lister, seen := n.lister(), make(chan string, 10)
	look := func([]string) error {
		resp, err := lister.List(n.ctx, &podapi.ListPodResourcesRequest{})
		var text string
		for _, p := range resp.GetPodResources() {
			for _, c := range p.Containers {
				text += fmt.Sprintf("%s/%s/%s:%d ", p.Namespace, p.Name, c.Name, len(c.Devices))
			}
		}
		seen <- text
		return err
	}
	n.start("a.sock", &plugin{devices: append(eight(), "8!"), onAllocate: look})
	n.admit("p", container("i", initial, 1), container("s", sidecar, 2), container("a", app, 3))
	check(t, errors.Join(look(nil), n.Remove(kubelettest.Pod{Name: "p"}), look(nil)))
	for _, want := range []string{
		"default/p/s:0 default/p/a:0 ", "default/p/s:0 default/p/a:0 ", "default/p/s:2 default/p/a:0 ", "default/p/s:2 default/p/a:3 ", "",
	} {
		if got := <-seen; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	if resp, err := lister.GetAllocatableResources(n.ctx, &podapi.AllocatableResourcesRequest{}); len(resp.GetDevices()) != 8 {
		t.Errorf("allocatable: %v, %v", resp, err)
	}
}

func TestPodResourcesRateLimit(t *testing.T) {
	n := newNode(t, kubelettest.Config{RateLimit: true})
	lister := n.lister()
	for calls := 0; ; calls++ {
		if _, err := lister.List(n.ctx, &podapi.ListPodResourcesRequest{}); err != nil {
			if status.Code(err) != codes.ResourceExhausted || calls < 10 {
				t.Errorf("got %v after %d calls", err, calls)
			}
			return
		}
	}
}

func TestCheckpointHasTheRealFormatAndLagsBehind(t *testing.T) {
	n := newNode(t, kubelettest.Config{})
	n.start("a.sock", &plugin{devices: []string{"0", "1!"}})
	expect := func(uid string) {
		t.Helper()
		raw, err := os.ReadFile(n.path("kubelet_internal_checkpoint"))
		check(t, err)
		want := `{"Data":{"PodDeviceEntries":[{"PodUID":"` + uid + `","ContainerName":"a","ResourceName":"example.com/accel",` +
			`"DeviceIDs":{"-1":["0"]},"AllocResp":"CggKA0lEUxIBMA=="}],"RegisteredDevices":{"example.com/accel":["0"]}},"Checksum":`
		if !strings.HasPrefix(string(raw), want) || !json.Valid(raw) {
			t.Errorf("got  %s\nwant %s", raw, want)
		}
	}
	n.admit("p", container("a", app, 1))
	check(t, n.Remove(kubelettest.Pod{Name: "p"}))
	expect("uid-default-p")
	n.admit("q", container("a", app, 1))
	expect("uid-default-q")
}
