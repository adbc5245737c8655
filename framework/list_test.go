package framework_test

import (
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
)

// observer is a vendor that collects what has been sent.
type observer struct {
	*vendor
	sent chan framework.Resource
}

func observe(v *vendor) observer { return observer{v, make(chan framework.Resource, 1000)} }

func (o observer) Sent(r framework.Resource) { o.sent <- r }

func TestEveryStreamStartsFromTheCurrentList(t *testing.T) {
	n := newNode(t)
	v := newVendor(devices(accel, 2), devices(other, 2))
	plugin := n.run(v)
	before := max(n.await(accel, 2).Serial, n.await(other, 2).Serial)
	n.Stop()

	r := framework.Resource{Name: accel, Devices: []framework.Device{
		{ID: "z", Healthy: true, NUMANodes: []framework.NUMANode{1, 0}},
		{ID: "a", Reason: "too hot"},
	}}
	v.publish(r, devices(other, 3))
	r.Devices[0].NUMANodes[0], r.Devices[1].ID = 7, "changed after publish"
	check(t, n.Restart())

	l := n.await(accel, 1)
	want := []framework.Device{{ID: "z", Healthy: true, NUMANodes: []framework.NUMANode{1, 0}}, {ID: "a"}}
	if diff := cmp.Diff(want, l.Devices); diff != "" {
		t.Error(diff)
	}
	if got := max(l.Serial, n.await(other, 3).Serial) - before; got != 2 {
		t.Errorf("the new kubelet read %d lists, want one of each resource", got)
	}
	plugin.awaitLog("too hot")
}

func TestUnchangedListIsNotSentAgain(t *testing.T) {
	n := newNode(t)
	r := devices(accel, 2)
	r.Devices[0].Healthy = false
	v := observe(newVendor(r))
	plugin := n.run(v)
	first := n.await(accel, 1)
	<-v.sent
	r.Devices[0].Reason = "another reason"
	v.publish(r)
	plugin.awaitLog("another reason")
	select {
	case r := <-v.sent:
		t.Errorf("sent again: %v", r)
	case <-time.After(quiet):
	}
	v.publish(devices(accel, 2))
	if got := n.await(accel, 2).Serial; got != first.Serial+1 {
		t.Errorf("the change came as list %d after list %d", got, first.Serial)
	}
}

func TestObserverHearsOfEachChangeAndEachNewStream(t *testing.T) {
	n := newNode(t)
	v := observe(newVendor(devices(accel, 1)))
	n.run(v)
	expect := func(want framework.Resource) {
		t.Helper()
		n.await(accel, len(want.Devices))
		if diff := cmp.Diff(want, <-v.sent); diff != "" {
			t.Error(diff)
		}
	}
	expect(devices(accel, 1))
	v.publish(devices(accel, 2))
	expect(devices(accel, 2))
	check(t, n.Restart())
	expect(devices(accel, 2))
}

func TestResourcesComeAndGo(t *testing.T) {
	n := newNode(t)
	v := newVendor()
	n.run(v)
	v.publish(devices(accel, 1), devices(other, 0))
	socket := n.socketOf(n.await(other, 0))
	kept := n.await(accel, 1)
	v.publish(devices(accel, 1))
	check(t, n.AwaitGone(n.ctx, other))
	eventually(t, "the socket to go", func() bool { return !exists(socket) })

	for i := range 20 {
		v.publish(devices(accel, 1))
		v.publish(devices(accel, 1), devices(other, i+1))
		n.await(other, i+1)
	}
	renamed := devices(other, 30)
	renamed.Socket = "renamed"
	v.publish(devices(accel, 1), renamed)
	if got := n.socketOf(n.await(other, 30)); !strings.Contains(got, "/renamed.") {
		t.Errorf("the socket is %s", got)
	}
	if n.await(accel, 1).Serial != kept.Serial {
		t.Error("the other resource was disturbed")
	}
	n.noOverlaps()
}

func TestInvalidResources(t *testing.T) {
	type all = []framework.Resource
	with := func(id framework.DeviceID) all {
		r := devices(accel, 3)
		r.Devices[2].ID = id
		return all{r}
	}
	const badName = "not an extended resource name"
	for _, c := range []struct {
		bad  all
		want string
	}{
		{with(""), "empty ID"},
		{with("d0"), `"d0" occurs twice`},
		{with("\xff"), "not UTF-8"},
		{all{bulky(56000)}, "take 4256000 bytes"},
		{all{devices(accel, 3), devices(accel, 3)}, "published twice"},
		{all{{Name: accel, Socket: "../x"}}, "stem"},
		{all{{Name: accel, Socket: "kubelet"}}, "stem"},
		{all{devices(accel, 1), {Name: "accel"}}, badName},
		{all{devices(accel, 1), {Name: "Example.com/a"}}, badName},
		{all{devices(accel, 1), {Name: "node.kubernetes.io/a"}}, badName},
		{all{devices(accel, 1), {Name: "requests.example.com/a"}}, badName},
		{all{devices(accel, 1), {Name: accel + framework.ResourceName(strings.Repeat("x", 59))}}, badName},
	} {
		t.Run(c.want, func(t *testing.T) {
			n := newNode(t)
			wantError(t, n.run(newVendor(c.bad...)).wait(), c.want)
			if got := n.Registrations(); len(got) != 0 {
				t.Fatalf("registered: %+v", got)
			}

			v := newVendor(devices(accel, 1))
			plugin := n.run(v)
			n.await(accel, 1)
			v.publish(append(c.bad, devices(other, 2))...)
			plugin.awaitLog(c.want)
			n.await(other, 2)
			check(t, n.Restart())
			n.await(accel, 1)
		})
	}
}

func TestLongListArrivesAndCanBeAllocatedWhole(t *testing.T) {
	n := newNode(t)
	n.run(newVendor(bulky(55000)))
	_, err := n.Allocate(n.ctx, accel, n.await(accel, 55000).Healthy()...)
	check(t, err)
}

func TestKubeletThatDoesNotReadBlocksNothing(t *testing.T) {
	const size, changes = 1000, 25
	n := newNode(t)
	v := observe(newVendor(bulky(size)))
	plugin := n.run(v)
	flood := func() {
		check(t, n.SetFaults(kubelettest.Faults{PauseReads: true}))
		for i := range changes {
			v.publish(bulky(size + i + 1))
		}
	}
	first := n.await(accel, size)
	flood()
	v.publish(bulky(size+changes), devices(other, 1))
	for r := range v.sent {
		if r.Name == other {
			break
		}
	}
	check(t, n.SetFaults(kubelettest.Faults{}))
	if got := n.await(accel, size+changes).Serial - first.Serial; got > 8 {
		t.Errorf("the kubelet had to read a backlog of %d lists", got)
	}
	flood()
	check(t, plugin.stop())
}

func TestRunOfFailedSendsEndsRun(t *testing.T) {
	n := emptyNode(t)
	n.startKubelet(kubelettest.V137)
	n.cfg = n.cfg.With(framework.Timing{Send: 20 * time.Millisecond})
	check(t, n.SetFaults(kubelettest.Faults{PauseReads: true}))
	v := newVendor(bulky(1000))
	plugin := n.run(v)
	done := make(chan error)
	go func() { done <- plugin.wait() }()
	for i := 0; ; i++ {
		select {
		case err := <-done:
			wantError(t, err, "15 times in a row: sending the device list failed")
			if got := len(n.Registrations()); got != 15 {
				t.Errorf("got %d registrations, want one for each failure", got)
			}
			return
		case <-time.After(5 * time.Millisecond):
			v.publish(bulky(1000 + i%2))
		}
	}
}
