package framework_test

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/berth/berth/framework"
)

type recorder struct {
	mu   sync.Mutex
	told []string
}

func (r *recorder) Registration(name framework.ResourceName, now framework.Standing) {
	r.note(fmt.Sprintf("%s %s", name, [...]string{framework.Unregistered: "unregistered", framework.Registered: "registered", framework.Withdrawn: "withdrawn"}[now]))
}

func (r *recorder) Call(name framework.ResourceName, method framework.Method, took time.Duration, err error) {
	r.note(fmt.Sprintf("%s %s timed=%t failed=%t", name, method, took > 0, err != nil))
}

func (r *recorder) note(text string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.told = append(r.told, strings.TrimPrefix(text, string(accel)+" "))
}

func (r *recorder) await(t *testing.T, count int) (told []string) {
	t.Helper()
	eventually(t, "the observer to be told", func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		told = slices.Clone(r.told)
		return len(told) >= count
	})
	return told
}

func TestObserverFollowsRegistrationsAndCalls(t *testing.T) {
	t.Parallel()
	n, v, observer := newNode(t), newVendor(devices(accel, 2)), &recorder{}
	n.cfg.Observer = observer
	n.run(v)
	n.await(accel, 2)
	observer.await(t, 2)
	_, err := n.Allocate(n.ctx, accel, "d0")
	check(t, err)
	_, err = n.Allocate(n.ctx, accel, "d9")
	wantError(t, err, "no device")
	check(t, n.Restart())
	observer.await(t, 6)
	v.publish()
	want := []string{
		"unregistered", "registered", "Allocate timed=true failed=false", "Allocate timed=true failed=true",
		"unregistered", "registered", "unregistered", "withdrawn",
	}
	if diff := cmp.Diff(want, observer.await(t, len(want))); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestDevicesThatFailTogetherGetOneLogLine(t *testing.T) {
	t.Parallel()
	shares := devices(accel, 101)
	for i := range shares.Devices {
		shares.Devices[i].Healthy, shares.Devices[i].Reason = false, fmt.Sprint("chip ", i/100)
	}
	v := newVendor(shares)
	r := newNode(t).run(v)
	r.awaitLog("count:1 ")
	v.publish(devices(accel, 101))
	r.awaitLog("healthy again")
	var counts []any
	for _, entry := range r.logs.AllEntries() {
		if strings.Contains(entry.Message, "healthy") {
			counts = append(counts, entry.Data["count"])
		}
	}
	if !slices.Equal(counts, []any{100, 1, 101}) {
		t.Errorf("the lines count %v devices", counts)
	}
}
