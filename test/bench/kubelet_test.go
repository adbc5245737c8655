package bench

import (
	"os"
	"slices"
	"time"

	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
)

func (p part) start() {
	floor, berth := p.newFloor(), p.newBerth(spec{})
	p.relative("Start to first list", interleave(41, floor.relaunch, berth.relaunch), 4)
}

func (p part) restart() {
	for _, row := range []struct {
		name string
		// cut ends the registration, and returns when the next could begin.
		cut func(*node, kubelettest.List) time.Time
	}{
		{"Kubelet restart", func(n *node, _ kubelettest.List) time.Time {
			p.must(n.kubelet.Restart())
			return n.kubelet.AcceptingSince()
		}},
		{"Closed stream", func(n *node, _ kubelettest.List) time.Time {
			began := time.Now()
			p.must(n.kubelet.CloseStream(n.resource))
			return began
		}},
		{"Deleted socket", func(n *node, l kubelettest.List) time.Time {
			socket, began := n.kubelet.Registrations()[l.Registration].Socket, time.Now()
			p.must(os.Remove(socket))
			return began
		}},
	} {
		sampler := func(n *node) func() time.Duration {
			return func() time.Duration {
				time.Sleep(breath)
				old := n.list(nil)
				began := row.cut(n, old)
				return n.list(func(l kubelettest.List) bool { return l.Registration > old.Registration }).At.Sub(began)
			}
		}
		floor, berth := p.newFloor().up(), p.newBerth(spec{}).up()
		times := interleave(100, sampler(floor), sampler(berth))
		p.relative(row.name+" to next list", times, 5)
		p.within(row.name+", worst of 100", slices.Max(times.floor), slices.Max(times.berth), 200*time.Millisecond)
		floor.stop()
		berth.stop()
	}
}

func (p part) fault() {
	floor, berth := p.newFloor().up(), p.newBerth(spec{flags: []string{noPolls}}).up()
	var raised, cleared pair
	for range 51 {
		raised.floor, raised.berth = append(raised.floor, floor.flip(true)), append(raised.berth, berth.flip(true))
		cleared.floor, cleared.berth = append(cleared.floor, floor.flip(false)), append(cleared.berth, berth.flip(false))
	}
	p.relative("Fault event to Unhealthy", raised, 3)
	p.relative("Recovery to Healthy", cleared, 3)

	berth = p.newBerth(spec{flags: []string{noPolls}}).up()
	hiding := func(name string, cause func()) {
		before := berth.list(nil).Serial
		cause()
		p.count(name, berth.list(faulty).Serial-before-1, 0, 0)
		berth.flip(false)
	}
	hiding("Lists that hide a fault present at start", func() {
		berth.stop()
		berth.setFault(true)
		berth.launch()
	})
	hiding("Lists that hide a fault raised with the kubelet down", func() {
		berth.kubelet.Stop()
		berth.setFault(true)
		time.Sleep(10 * breath)
		p.must(berth.kubelet.Restart())
	})

	// Each cause comes just after a poll, which is the worst moment.
	const period = 3 * time.Second
	polled := p.newBerth(spec{flags: []string{"-listWatchPeriod=3"}}).up()
	polled.chips.Mute(true)
	noticed := func(cause func()) time.Duration {
		healthy, began := len(polled.list(nil).Healthy()), time.Now()
		cause()
		return polled.list(func(l kubelettest.List) bool { return len(l.Healthy()) < healthy }).At.Sub(began)
	}
	polled.flip(true)
	time.Sleep(breath)
	p.within("Fault whose event is lost, period 3 s", "", noticed(func() { polled.chips.Raise(0, sim.Fault{Code: faultCode}) }), period)
	time.Sleep(breath)
	p.within("Dropped card, period 3 s", "", noticed(func() { polled.chips.Drop(1) }), period)
}

func (p part) allocate() {
	floor, berth := p.newFloor().up(), p.newBerth(spec{flags: []string{noPolls}}).up()
	ids := berth.list(nil).Healthy()[:4]
	measure := func() pair { return interleave(3000, floor.allocator(ids...), berth.allocator(ids...)) }

	calls := berth.chips.Calls()
	p.relative("Allocate, 4 chips", measure(), 1.5)
	p.count("Driver calls in 3,000 Allocates", berth.chips.Calls()-calls, 0, 0)

	// The plugin asks the driver to confirm a recovery, and that call hangs.
	defer berth.chips.Hang(sim.CallFaultCodes, sim.AllChips)()
	calls = berth.chips.Calls(sim.CallFaultCodes)
	berth.flip(true)
	berth.setFault(false)
	p.await("a driver call to hang", func() bool { return berth.chips.Calls(sim.CallFaultCodes) > calls })
	p.relative("Allocate with the driver hung", measure(), 1.5)
}

func (p part) prefer() {
	floor := p.newFloor().up()
	// slowest measures requests of several sizes among 16 free chips.
	slowest := func(profile string, rounds int) (worst pair) {
		berth := p.newBerth(spec{profile: profile, chips: 16, flags: []string{noPolls}}).up()
		defer berth.stop()
		if berth.chips.Calls(sim.CallLink) == 0 {
			p.Fatal("the plugin has read no link")
		}
		ctx := p.ctx()
		for _, size := range []int{2, 3, 4, 8, 12} {
			request := framework.PreferenceRequest{Resource: res910, Available: berth.list(nil).Healthy(), Size: size}
			sampler := func(n *node, want int) func() time.Duration {
				return func() time.Duration {
					began := time.Now()
					ids, err := n.kubelet.Prefer(ctx, request)
					took := time.Since(began)
					if err != nil || len(ids) != want {
						p.Fatalf("asked for %d, and got %v, %v", size, ids, err)
					}
					return took
				}
			}
			times := interleave(rounds, sampler(floor, 0), sampler(berth, size))
			if worst.berth == nil || times.berth.median() > worst.berth.median() {
				worst = times
			}
		}
		return worst
	}
	p.relative("Preferred allocation of 16 chips, by the rules", slowest("A3", 500), 2)
	scored := slowest("910B-infer", 21)
	p.within("Preferred allocation of 16 chips, by link score", scored.floor.median(), scored.berth.median(), 20*time.Millisecond)
}
