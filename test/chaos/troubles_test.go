package chaos

import (
	"context"
	"errors"
	"io/fs"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/framework/kubelettest"
	"github.com/berth/berth/test/apitest"
)

const (
	// maxTroubledSteps keeps steps, which are quick while there is less to check,
	// from being used up by one trouble.
	maxTroubledSteps = 4
	// aftermath is how long the plugin may take to notice that a trouble is over.
	aftermath = 4 * time.Second
	floodSize = 200
)

// part is what a trouble affects. Each has one at a time.
type part int

const (
	apiLink part = iota
	apiWrites
	driver
	disk
	events
	sockets
)

// trouble goes on beside the steps, until its time is up.
type trouble struct {
	step   int
	cancel context.CancelFunc
	over   chan struct{}
	// ended may be read once over is closed.
	ended time.Time
	// hangs says that a driver call may be waiting in the simulator.
	hangs bool
}

// begin runs during, which has to undo the trouble when its context ends.
func (c *campaign) begin(p part, length time.Duration, during func(context.Context)) *trouble {
	ctx, cancel := context.WithTimeout(context.Background(), length)
	t := &trouble{step: c.step, cancel: cancel, over: make(chan struct{})}
	c.troubles[p] = t
	go func() {
		defer close(t.over)
		defer cancel()
		during(ctx)
		t.ended = time.Now()
	}()
	return t
}

func (c *campaign) beginUntilUndone(p part, length time.Duration, undo func()) *trouble {
	return c.begin(p, length, func(ctx context.Context) {
		<-ctx.Done()
		undo()
	})
}

// since is how long ago the part's last trouble ended, and 0 while it lasts.
func (c *campaign) since(p part) time.Duration {
	t := c.troubles[p]
	if t == nil {
		return time.Hour
	}
	select {
	case <-t.over:
		return max(1, time.Since(t.ended))
	default:
		return 0
	}
}

func (c *campaign) troubled(p part) bool { return c.since(p) == 0 }
func (c *campaign) recently(p part) bool { return c.since(p) < aftermath }

func (t *trouble) end() {
	t.cancel()
	<-t.over
}

func (c *campaign) endTroubles() {
	for _, t := range c.troubles {
		t.end()
	}
}

func (c *campaign) sitOutTroubles() {
	for p, t := range c.troubles {
		for c.troubled(p) && c.step >= t.step+maxTroubledSteps {
			c.checkSafety()
			time.Sleep(lookEvery)
		}
	}
}

// length is now and then beyond the plugin's deadlines of ten seconds.
func (c *campaign) length() time.Duration {
	if c.oneIn(8) && c.long {
		return 12 * time.Second
	}
	return (500*time.Millisecond + c.upTo(3500*time.Millisecond)).Round(time.Millisecond)
}

func (c *campaign) restartKubelet() {
	// A kubelet that has not reached the API server lists no pods.
	down, ignorant := pick(c.random, 0, 0, c.upTo(500*time.Millisecond)), pick(c.random, 0, 0, 0, c.length()/2)
	c.note("kubelet restarts", "down for", down, "and without pods for", ignorant)
	c.kubelet.Stop()
	must(c.t, c.kubelet.SetFaults(kubelettest.Faults{HidePods: ignorant > 0}))
	time.Sleep(down)
	must(c.t, c.kubelet.Restart())
	c.returns = append(c.returns, c.awaitList().At.Sub(c.kubelet.AcceptingSince()))
	c.readmit()
	time.Sleep(ignorant)
	must(c.t, c.kubelet.SetFaults(kubelettest.Faults{}))
}

// readmit judges the first list. How soon that came is measured, but depends on
// the machine too much to decide a test.
func (c *campaign) readmit() {
	c.checkSafety()
	for _, killed := range c.kubelet.Readmit() {
		p := c.pods[slices.IndexFunc(c.pods, func(p *pod) bool { return p.UID == killed.Pod.UID })]
		if !p.exposed {
			c.t.Fatalf("the kubelet killed %s, whose chips %v have no fault: %v", p.Name, p.chips, killed.Err)
		}
		c.note("pods killed by the kubelet for their own chip's fault", p.Name)
		c.retire(p, corev1.PodFailed)
	}
}

func (c *campaign) killPlugin() {
	if c.spared {
		c.startPod()
		return
	}
	kill := func() {
		c.checkSafety()
		c.note("kills")
		c.stop(syscall.SIGKILL)
	}
	if delay := c.upTo(8 * time.Millisecond); c.oneIn(3) {
		c.admit(func() { time.Sleep(delay); kill() }, "the plugin was killed")
	} else {
		kill()
	}
	// A real process cannot be replaced while it is stuck in the driver.
	if t := c.troubles[driver]; t != nil && t.hangs {
		t.end()
	}
	c.amnesic = c.amnesic || c.volcano && c.troubled(apiLink) && c.recently(disk)
	for range c.random.IntN(3) {
		pick(c.random, c.endPod, c.toggleFault)()
	}
	both := c.oneIn(3)
	if both {
		c.note("kubelet restarts", "with no plugin")
		must(c.t, c.kubelet.Restart())
	}
	c.start()
	if both {
		c.readmit()
	}
}

func (c *campaign) cutAPI() {
	if c.troubled(apiLink) || c.troubled(apiWrites) {
		return
	}
	outage := pick(c.random, []struct {
		name string
		mode apitest.Mode
		part part
	}{{"refusing", apitest.Refuse, apiLink}, {"hanging", apitest.Hang, apiLink}, {"losing replies", apitest.LoseReplies, apiWrites}}...)
	length, excuse := c.length(), ""
	if c.volcano && outage.part == apiLink {
		excuse = "the API server went away with its booking"
	}
	// A pod that has just been bound is the last that an outage lets through.
	c.admit(func() {
		c.note("API outages, "+outage.name, length)
		c.api.SetMode(outage.mode)
		c.beginUntilUndone(outage.part, length, func() { c.api.SetMode(apitest.Up) })
	}, excuse)
}

func (c *campaign) endWatches() {
	c.note("watches ended")
	c.api.EndWatches(c.oneIn(2))
}

func (c *campaign) spoilDriver() {
	if c.troubled(driver) {
		return
	}
	calls := []sim.Call{sim.CallHealth, sim.CallFaultCodes, sim.CallPartition}
	if c.sharing == byVNPU {
		calls = append(calls, sim.CallCreateVNPU, sim.CallDestroyVNPU)
	}
	if c.hotReset {
		calls = append(calls, sim.CallProcesses, sim.CallReset)
	}
	call, on, length := pick(c.random, calls...), pick(c.random, sim.AllChips, pick(c.random, c.chips...).Physical), c.length()
	switch c.random.IntN(3) {
	case 0:
		c.note("driver troubles, failing", call, on, length)
		c.beginUntilUndone(driver, length, c.hardware.Fail(call, on, pick(c.random, ascend.StatusInternal, ascend.StatusTimeout)))
	case 1:
		c.note("driver troubles, hung", call, on, length)
		c.beginUntilUndone(driver, length, c.hardware.Hang(call, on)).hangs = true
	default:
		c.note("driver troubles, slow", length)
		c.begin(driver, length, func(ctx context.Context) {
			for ctx.Err() == nil {
				var releases []func()
				for _, call := range calls {
					releases = append(releases, c.hardware.Hang(call, sim.AllChips))
				}
				time.Sleep(100 * time.Millisecond)
				for _, release := range releases {
					release()
				}
				time.Sleep(100 * time.Microsecond)
			}
		}).hangs = true
	}
}

// spoilDisk puts something where the next state file is written. Permissions
// alone would not stop root.
func (c *campaign) spoilDisk() {
	if c.troubled(disk) {
		return
	}
	dir, next, length := c.path("state"), c.path("state/state.json.new"), c.length()
	kind, block, permissions := "full", func() error { return os.Symlink("/dev/full", next) }, fs.FileMode(0o700)
	if c.oneIn(2) {
		kind, block, permissions = "read-only", func() error { return os.Mkdir(next, 0o500) }, 0o500
	}
	if err := block(); errors.Is(err, fs.ErrExist) {
		return // The plugin is saving.
	} else if err = errors.Join(err, os.Chmod(dir, permissions)); err != nil {
		c.t.Fatal(err)
	}
	c.note("state folder troubles, "+kind, length)
	c.beginUntilUndone(disk, length, func() {
		if err := errors.Join(os.Chmod(dir, 0o700), os.Remove(next)); err != nil {
			c.t.Error(err)
		}
	})
}

// storm sends 1,000 events a second. They are harmless, except perhaps on one chip.
func (c *campaign) storm() {
	if c.troubled(events) {
		return
	}
	flapping, length := pick(c.random, nil, pick(c.random, c.chips...)), time.Second+c.upTo(time.Second)
	if c.flapping = flapping; flapping != nil {
		flapping.changed = true
		c.expose(flapping)
	}
	c.note("event storms", length, "flapping:", flapping)
	random := rand.New(rand.NewPCG(c.random.Uint64(), 0))
	c.begin(events, length, func(ctx context.Context) {
		for began, sent := time.Now(), 0; ctx.Err() == nil; sent += 2 {
			chip, fault := pick(random, c.chips...), sim.Fault{Code: codeNoise, Severity: ascend.SeverityMinor}
			if chip == flapping {
				fault = sim.Fault{Code: codeFlapping, Severity: ascend.SeverityCritical}
			}
			c.hardware.Raise(chip.Physical, fault)
			time.Sleep(time.Until(began.Add(time.Duration(sent) * time.Millisecond)))
			c.hardware.Clear(chip.Physical, fault.Code)
		}
	})
}

// flood opens more connections than the plugin takes on one of its sockets. Half
// of them say nothing, and the others talk nonsense.
func (c *campaign) flood() {
	if c.troubled(sockets) {
		return
	}
	registrations := c.kubelet.Registrations()
	target := pick(c.random, []struct{ name, network, address string }{
		{"device plugin", "unix", registrations[len(registrations)-1].Socket},
		{"status", "unix", c.path("state/status.sock")},
		{"metrics", "tcp", c.log.metricsAddress()},
	}...)
	var open []net.Conn
	for i := range floodSize {
		if conn, err := net.DialTimeout(target.network, target.address, time.Second); err == nil {
			if open = append(open, conn); i%2 == 0 {
				_, _ = conn.Write([]byte("\x00 nonsense\r\n\r\n")) // The plugin may have hung up.
			}
		}
	}
	if len(open) > 0 {
		c.note("connection floods, "+target.name, len(open))
	}
	c.beginUntilUndone(sockets, c.upTo(time.Second), func() {
		for _, conn := range open {
			_ = conn.Close()
		}
	})
}
