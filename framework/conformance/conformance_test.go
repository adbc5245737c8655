package conformance_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/conformance"
	"github.com/berth/berth/framework/kubelettest"
)

// results runs the named checks, or all of them.
func results(t *testing.T, p conformance.Plugin, only ...string) map[string]conformance.Result {
	t.Helper()
	if len(only) > 0 {
		p.Skip = slices.DeleteFunc(conformance.Names(), func(name string) bool { return slices.Contains(only, name) })
	}
	all := map[string]conformance.Result{}
	if err := conformance.Check(t.Context(), p, func(r conformance.Result) { all[r.Name] = r }); err != nil {
		t.Fatal(err)
	}
	return all
}

func expect(t *testing.T, r conformance.Result, status conformance.Status, detail string) {
	t.Helper()
	if r.Status != status || !strings.Contains(r.Detail, detail) {
		t.Errorf("%s: got %s (%s), want %s with %q", r.Name, r.Status, r.Detail, status, detail)
	}
}

func TestASoundPluginPassesEveryCheck(t *testing.T) {
	t.Parallel()
	all := results(t, (&bare{defect: sound}).plugin())
	for _, name := range conformance.Names() {
		expect(t, all[name], conformance.Pass, "")
	}
}

func TestEveryCheckCanFail(t *testing.T) {
	// The value is part of the message that must name the defect.
	cases := map[string]map[defect]string{
		"registration": {crashesAtStart: "exited: no driver", neverRegisters: "nothing has registered", wrongVersion: `"v1alpha" is not supported`},
		"first-list":   {sendsNoList: "no list", repeatsID: `"dev0" twice`, emptyID: "empty ID", misspellsHealth: "no device has the health"},
		"allocate": {
			oneDeviceOnly: "one at most", relativeNode: `node "bare"`, badPermissions: `"rwx"`, relativeMount: "the mount",
			badEnv: `"A=B"`, badCDI: "CDI name", preStartsOnce: "already prepared",
		},
		"init-container":   {allocatesOnce: "already in use"},
		"invalid-allocate": {grantsUnknown: "granted", hangsOnEmpty: "no answer"},
		"preferred-allocation": {
			preferenceFails: "no topology", prefersTooFew: "not that many", prefersTaken: "not available", ignoresMustInclude: "must include",
		},
		"concurrency":     {refusesWhenBusy: "busy"},
		"health":          {missesFaults: "made no device", neverRecovers: "with the fault cleared"},
		"slow-reader":     {sendsUnderLock: "no answer", dropsThirdChange: "caught up"},
		"kubelet-restart": {missesRestart: "the kubelet restarted", slowReturn: "the limit is 50ms", startsUnhealthy: "first list after a restart"},
		"standing-fault":  {forgetsFault: "all is well"},
		"deleted-socket":  {registersOverOld: "still open", quitsWithSocket: "my socket is gone"},
		"closed-stream":   {missesClosedStream: "was closed"},
		"stable-ids":      {countsIDs: `lost ["run1dev0"`},
		"second-instance": {takesNoTurn: "still open", waitsForEver: "the first instance left"},
		"leaks":           {leaksGoroutines: "goroutines grew", leavesSocket: "left its socket"},
		"shutdown":        {stopsWithError: "the driver is busy", ignoresStop: "still running", keepsStream: "still open"},
	}
	// Many cases wait out the timeout, so more run at once than there are cores.
	var running errgroup.Group
	running.SetLimit(12)
	for _, name := range conformance.Names() {
		if len(cases[name]) == 0 {
			t.Errorf("no defect shows that %s can fail", name)
		}
		for d, message := range cases[name] {
			running.Go(func() error {
				t.Run(name+"/"+string(d), func(t *testing.T) {
					p := (&bare{defect: d, testOver: t.Context()}).plugin()
					p.Resources, p.Timeout, p.Quiet = []framework.ResourceName{"example.com/bare"}, 2*time.Second, 200*time.Millisecond
					if d == slowReturn {
						p.RestartLimit = 50 * time.Millisecond
					}
					expect(t, results(t, p, name)[name], conformance.Fail, message)
				})
				return nil
			})
		}
	}
	_ = running.Wait()
}

func TestOneDefectFailsOneCheck(t *testing.T) {
	t.Parallel()
	all := results(t, (&bare{defect: quitsWithSocket}).plugin(), "deleted-socket", "closed-stream")
	expect(t, all["deleted-socket"], conformance.Fail, "exited")
	expect(t, all["closed-stream"], conformance.Pass, "")
}

func TestSkipsSayWhy(t *testing.T) {
	t.Parallel()
	p := conformance.Plugin{
		Start:     (&bare{}).start,
		BeforePod: func(context.Context, *kubelettest.Pod) error { return fmt.Errorf("no room: %w", conformance.ErrSkip) },
	}
	all := results(t, p, "allocate", "concurrency", "health")
	expect(t, all["allocate"], conformance.Skip, "2 of example.com/bare: no room")
	expect(t, all["concurrency"], conformance.Skip, "no room")
	expect(t, all["health"], conformance.Skip, "no hooks")
	expect(t, all["leaks"], conformance.Skip, "on request")
	expect(t, results(t, (&bare{defect: crashesAtStart}).plugin())["shutdown"], conformance.Skip, "did not come up")
}

// booked has two resources, loses two devices to a fault, and serves only the
// pod that it was told about.
type booked struct {
	mu      sync.Mutex
	faulty  bool
	pending int // the size of that pod
}

func (b *booked) set(change func()) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	change()
	return nil
}

func (b *booked) Watch(ctx context.Context, publish func([]framework.Resource)) error {
	devices := []framework.Device{{ID: "0", Healthy: true}, {ID: "1", Healthy: true}, {ID: "2", Healthy: true}, {ID: "3", Healthy: true}, {ID: "4", Healthy: true}}
	for tick(ctx, 2*time.Millisecond) {
		all := []framework.Resource{{Name: "example.com/a", Devices: devices}, {Name: "example.com/b", Devices: devices}}
		b.mu.Lock()
		if b.faulty {
			all[0].Devices = devices[2:]
		}
		b.mu.Unlock()
		publish(all)
	}
	return nil
}

func (b *booked) Allocate(_ context.Context, r framework.Request) (framework.Allocation, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(r.IDs) != b.pending {
		return framework.Allocation{}, errors.New("no pod of that size is booked")
	}
	return framework.Allocation{}, nil
}

func TestRunServesAPluginThatNeedsItsPodsAnnounced(t *testing.T) {
	t.Parallel()
	b, log := &booked{}, logrus.New()
	log.SetOutput(io.Discard)
	served := map[framework.ResourceName]bool{}
	conformance.Run(t, conformance.Plugin{
		Start: func(ctx context.Context, dirs conformance.Dirs) error {
			return framework.Run(ctx, b, framework.Config{PluginDir: dirs.PluginDir, Log: log})
		},
		Resources: []framework.ResourceName{"example.com/a", "example.com/b"},
		RaiseFault: func(context.Context, framework.ResourceName, framework.DeviceID) error {
			return b.set(func() { b.faulty = true })
		},
		ClearFault: func(context.Context, framework.ResourceName, framework.DeviceID) error {
			return b.set(func() { b.faulty = false })
		},
		BeforePod: func(_ context.Context, pod *kubelettest.Pod) error {
			if b.pending != 0 {
				return errors.New("the last pod was never reported gone")
			}
			for _, c := range pod.Containers {
				c.Requests[0].Count, served[c.Requests[0].Resource] = 3, true
			}
			return b.set(func() { b.pending = 3 })
		},
		AfterPod: func(context.Context, kubelettest.Pod) error { return b.set(func() { b.pending = 0 }) },
	})
	if len(served) != 2 || b.faulty {
		t.Errorf("pods asked for %v, and the fault was left at %v; want both resources and no fault", served, b.faulty)
	}
}

func TestFixedFolderIsRefusedWhileAKubeletAnswersAndIsLeftClean(t *testing.T) {
	t.Parallel()
	dir, err := os.MkdirTemp("", "fixed")
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	kubelet, err := kubelettest.Start(kubelettest.Config{PluginDir: dir})
	if err != nil {
		t.Fatal(err)
	}
	defer kubelet.Stop()

	b := &bare{}
	p := conformance.Plugin{Start: b.start, Dirs: conformance.Dirs{PluginDir: dir}}
	err = conformance.Check(t.Context(), p, func(conformance.Result) {})
	if err == nil || !strings.Contains(err.Error(), "already answers") || b.starts.Load() > 0 {
		t.Fatalf("got %v after %d starts, want a refusal and none", err, b.starts.Load())
	}
	if _, err := os.Stat(filepath.Join(dir, "kubelet.sock")); err != nil {
		t.Fatalf("the other kubelet's socket: %v", err)
	}

	kubelet.Stop()
	expect(t, results(t, p, "allocate")["allocate"], conformance.Pass, "")
	if left, err := os.ReadDir(dir); len(left) > 0 || err != nil {
		t.Errorf("the folder still holds %v (%v)", left, err)
	}
}

func TestUnusablePluginsAreRefused(t *testing.T) {
	whole := (&bare{}).plugin()
	for cause, p := range map[string]conformance.Plugin{
		"no Start":           {},
		"go together":        {Start: whole.Start, RaiseFault: whole.RaiseFault},
		"negative":           {Start: whole.Start, Quiet: -1},
		`cannot skip "leak"`: {Start: whole.Start, Skip: []string{"leak"}},
	} {
		if err := conformance.Check(t.Context(), p, func(conformance.Result) {}); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want an error with %q", err, cause)
		}
	}
}
