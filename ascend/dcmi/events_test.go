//go:build cgo

package dcmi_test

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/dcmi"
	"github.com/berth/berth/ascend/sim"
)

func (r *rig) subscribe() <-chan ascend.Event {
	events := make(chan ascend.Event, 1<<17)
	check(r.Subscribe(func(e ascend.Event) { events <- e }))
	return events
}

func TestEventsArriveInOrder(t *testing.T) {
	for _, profile := range []string{"910B-shuffled", "A5-shuffled"} {
		t.Run(profile, func(t *testing.T) {
			r := start(t, profile)
			undo := r.node.Fail(sim.CallSubscribe, sim.AllChips, ascend.StatusNotPermitted)
			is(t, "a refused subscription", r.Subscribe(func(ascend.Event) {}), ascend.StatusNotPermitted)
			undo()
			events := r.subscribe()
			is(t, "a second subscription", r.Subscribe(func(ascend.Event) {}), ascend.StatusInUse)
			chips := r.node.Profile().Chips
			var want []ascend.Event
			for i := range 1000 {
				chip := chips[i%len(chips)]
				e := ascend.Event{Chip: chip.Logic, Code: ascend.FaultCode(0x80E00000 + i), Severity: ascend.Severity(i % 4), Assertion: ascend.Assertion(i % 3)}
				r.node.Emit(chip.Physical, sim.Fault{Code: 0}, ascend.Raised) // to be dropped
				r.node.Emit(chip.Physical, sim.Fault{Code: e.Code, Severity: e.Severity}, e.Assertion)
				want = append(want, e)
			}
			for _, e := range want {
				if got := next(t, events); got != e {
					t.Fatalf("got %+v, want %+v", got, e)
				}
			}
		})
	}
}

func TestASlowReceiverIsToldOfDroppedEvents(t *testing.T) {
	r := start(t, "910B")
	var gate sync.Mutex
	events := make(chan ascend.Event, 1<<20)
	check(r.Subscribe(func(e ascend.Event) {
		gate.Lock()
		defer gate.Unlock()
		events <- e
	}))
	// Nothing shows when the queue is full, so send ever more until it was.
	for burst, overflowed := 10000, false; !overflowed; burst *= 2 {
		if burst > cap(events) {
			t.Fatal("the queue has no bound")
		}
		gate.Lock()
		for i := range burst {
			r.node.Emit(0, sim.Fault{Code: 1}, ascend.Raised)
			if i%4 == 0 {
				must(r.Health(r.chips[0]))
			}
		}
		gate.Unlock()
		for i := 0; i < burst && !overflowed; i++ {
			overflowed = next(t, events).Overflow
		}
	}
	r.node.Emit(0, sim.Fault{Code: 2}, ascend.Raised)
	for e := next(t, events); e.Code != 2; e = next(t, events) {
		if e.Overflow {
			r.node.Emit(0, sim.Fault{Code: 2}, ascend.Raised)
		}
	}
}

func TestCloseLeavesARunningCallUnharmed(t *testing.T) {
	r := start(t, "910B")
	events := r.subscribe()
	release, result := r.node.Hang(sim.CallHealth, 0), make(chan error, 1)
	go func() { result <- errOf(r.Health(r.chips[0])) }()
	eventually(t, "the call", func() bool { return r.node.Calls(sim.CallHealth) == 1 })
	is(t, "Close", r.Close(), nil)
	r.node.Emit(0, sim.Fault{Code: 1}, ascend.Raised) // the library's thread still calls back
	release()
	is(t, "the hung call", next(t, result), nil)
	equal(t, "events after Close", len(events), 0)
}

func TestSwitchFaultsAreNeitherCutOffNorAltered(t *testing.T) {
	r := start(t, "A3")
	events := make(chan ascend.SwitchEvent, 200)
	check(r.SubscribeSwitch(func(e ascend.SwitchEvent) { events <- e }))
	is(t, "a second subscription", r.SubscribeSwitch(func(ascend.SwitchEvent) {}), ascend.StatusInUse)
	var want []ascend.SwitchEvent
	for i := range uint32(200) {
		e := ascend.SwitchEvent{Type: 0xf103b0, Subtype: i, Chip: 6, Port: 0xFFFF, Severity: ascend.SeverityMinor, Assertion: ascend.Raised}
		r.node.Switch(e)
		equal(t, "event", next(t, events), e)
		want = append(want, e)
	}
	equal(t, "faults", must(r.SwitchFaults()), want)
	r.server.Override("lq_dcmi_get_fault_info", ascend.StatusUnsupportedInContainer)
	if _, err := r.SwitchFaults(); err == nil || ascend.IsUnsupported(err) {
		t.Errorf("a code with another meaning in DCMI gave %v", err)
	}
}

func TestAFullSwitchLibraryIsNotTakenForASubscription(t *testing.T) {
	const tooManyProcesses, tooManySubscriptions = -8010, -8014
	r := start(t, "A3")
	r.server.Override("lq_dcmi_init", tooManyProcesses)
	r.server.Override("lq_dcmi_subscribe_fault_event", tooManySubscriptions)
	for _, want := range []error{ascend.StatusInternal, ascend.StatusInternal, nil} {
		is(t, "subscribing", r.SubscribeSwitch(func(ascend.SwitchEvent) {}), want)
	}
}

func TestTheSwitchLibraryIsOptional(t *testing.T) {
	r := start(t, "A3")
	library := filepath.Join(r.dir, "liblingqu-dcmi.so")
	check(os.Rename(library, library+".away"))
	is(t, "without it", errOf(r.SwitchFaults()), ascend.StatusUnsupported)
	check(os.Rename(library+".away", library))
	is(t, "with it", errOf(r.SwitchFaults()), nil)
}

const childEnv = "DCMI_TEST_CHILD"

// child subscribes, and lives until it is killed or its parent ends.
func child(dir string) {
	d := must(dcmi.Open(dir, dir))
	check(d.Init())
	check(d.Subscribe(func(ascend.Event) {}))
	must(io.ReadAll(os.Stdin))
	os.Exit(0)
}

func TestTheNodeOutlivesAKilledProcess(t *testing.T) {
	r := load(t, "910B")
	cmd := exec.Command(must(os.Executable()))
	cmd.Env, cmd.Stderr = append(os.Environ(), childEnv+"="+r.dir), os.Stderr
	must(cmd.StdinPipe())
	err := cmd.Start()
	if errors.Is(err, syscall.ENOEXEC) {
		t.Skip("an emulated test cannot start itself")
	}
	check(err)
	eventually(t, "the subscription", r.node.Subscribed)
	r.node.Raise(0, sim.Fault{Code: 1})
	check(cmd.Process.Kill())
	_ = cmd.Wait()
	eventually(t, "its end", func() bool { return !r.node.Subscribed() })

	check(r.Init())
	events := r.subscribe()
	r.node.Clear(0, 1)
	equal(t, "event", next(t, events), ascend.Event{Code: 1, Assertion: ascend.Recovered})
}

func BenchmarkEvent(b *testing.B) {
	r := start(b, "910B")
	events := r.subscribe()
	for b.Loop() {
		r.node.Emit(0, sim.Fault{Code: 1}, ascend.Raised)
		<-events
	}
}
