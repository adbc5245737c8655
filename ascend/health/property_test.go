package health

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/berth/berth/ascend"
)

// world is a chip as it really is, and the trackers that are told about it.
type world struct {
	*rand.Rand
	rigs   []*rig
	now    time.Time
	active []ascend.FaultCode
	raises map[ascend.FaultCode]int
	// lossy drops a third of the events.
	lossy bool
}

func eachSeed(t *testing.T, check func(t *testing.T, w *world)) {
	for seed := range uint64(30) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			check(t, &world{Rand: rand.New(rand.NewPCG(seed, 1)), now: at(0), raises: map[ascend.FaultCode]int{}})
		})
	}
}

func (w *world) severity(code ascend.FaultCode) ascend.Severity { return ascend.Severity(code % 4) }

func (w *world) reading() Reading {
	reading := Reading{Started: w.now, Codes: slices.Clone(w.active)}
	for _, code := range w.active {
		reading.Health = max(reading.Health, w.severity(code))
	}
	return reading
}

func (w *world) wait(d time.Duration) {
	w.now = w.now.Add(d)
	for _, r := range w.rigs {
		r.now = w.now
		r.Advance(w.now)
	}
}

func (w *world) change() {
	codes := []ascend.FaultCode{harmless, twice, restart, preSeparate, flapping, slow, unlisted, unlisted2, linkDown}
	code, assertion := codes[w.IntN(len(codes))], ascend.Recovered
	if i := slices.Index(w.active, code); i >= 0 {
		w.active = slices.Delete(w.active, i, i+1)
	} else if w.raises[code]++; w.IntN(4) == 0 {
		assertion = ascend.OneOff
	} else {
		w.active, assertion = append(w.active, code), ascend.Raised
	}
	if !w.lossy || w.IntN(3) > 0 {
		for _, r := range w.rigs {
			r.event(assertion, code, w.severity(code))
		}
	}
}

// poll lets things happen while the reading is on its way.
func (w *world) poll(changes int) {
	reading := w.reading()
	for range changes {
		w.wait(time.Duration(1+w.IntN(3000)) * time.Millisecond)
		w.change()
	}
	for _, r := range w.rigs {
		r.read(reading)
	}
}

func (w *world) step() {
	w.wait(time.Duration(1+w.IntN(1<<w.IntN(17))) * time.Millisecond)
	if w.IntN(3) == 0 {
		w.poll(w.IntN(3))
	} else {
		w.change()
	}
}

func TestRestartsChangeNothing(t *testing.T) {
	config := configOf(t, testCodes, testRules)
	eachSeed(t, func(t *testing.T, w *world) {
		steady, restarted := newRig(t, config), newRig(t, config)
		w.rigs = []*rig{steady, restarted}
		for range 100 {
			w.step()
			equal(t, "notices", restarted.Notices(), steady.Notices())
			if w.IntN(4) == 0 {
				restarted.restart()
				equal(t, "report before the first poll", restarted.Report(0), steady.Report(0))
				w.poll(0)
			}
			equal(t, "report", restarted.Report(0), steady.Report(0))
			equal(t, "counts", len(restarted.chips[0].Raises), len(steady.chips[0].Raises))
		}
	})
}

func TestCountsAreTheRealRaises(t *testing.T) {
	config := configOf(t, testCodes, `{"FaultFrequency":[{"EventId":["80C98008"],"TimeWindow":864000,"Times":100,"FaultHandling":"ManuallySeparateNPU"}]}`)
	eachSeed(t, func(t *testing.T, w *world) {
		r := newRig(t, config)
		w.rigs, w.lossy = []*rig{r}, w.IntN(2) == 0
		for range 300 {
			w.step()
			if w.IntN(20) == 0 {
				r.restart()
			}
			if counted := len(r.chips[0].Raises); counted > w.raises[twice] || !w.lossy && counted != w.raises[twice] {
				t.Fatalf("counted %d of %d raises", counted, w.raises[twice])
			}
		}
	})
}

func TestPollsMakeUpForLostEvents(t *testing.T) {
	config := configOf(t, testCodes, testRules)
	eachSeed(t, func(t *testing.T, w *world) {
		r := newRig(t, config)
		w.rigs, w.lossy = []*rig{r}, true
		for range 10 {
			for range 20 {
				w.step()
			}
			w.wait(oneOffShown)
			w.poll(0)
			want := slices.DeleteFunc(slices.Clone(w.active), isNetwork)
			got := []ascend.FaultCode{}
			for _, f := range r.Report(0).Chip.Faults {
				if f.Own != ascend.NormalNPU {
					got = append(got, f.Code)
				}
			}
			equal(t, "active codes", slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want)))
		}
	})
}

func TestNothingChangesBeforeNext(t *testing.T) {
	config := configOf(t, testCodes, testRules)
	eachSeed(t, func(t *testing.T, w *world) {
		r := newRig(t, config)
		w.rigs = []*rig{r}
		for range 50 {
			w.step()
			before, next := r.Report(0), r.Next()
			if next.IsZero() {
				next = w.now.Add(time.Hour)
			} else if !next.After(w.now) {
				t.Fatalf("next is %v at %v", next, w.now)
			}
			w.wait(next.Sub(w.now) - 1)
			equal(t, "report", r.Report(0), before)
		}
	})
}
