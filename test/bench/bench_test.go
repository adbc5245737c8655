// Package bench measures the built plugin beside one that does nothing, and
// prints the tables of docs/performance.md. A wrong count fails a run, and a slow
// time does not.
package bench

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth/ascend/dcmi/dcmitest"
)

const (
	// patience bounds every wait.
	patience = 90 * time.Second
	// breath lets one sample's aftermath pass before the next.
	breath = 10 * time.Millisecond
)

// suite is what the parts of a run share.
type suite struct {
	// dir has the two programs and the driver's libraries.
	dir string
	// window is how long idle nodes are watched. The default is two polls of
	// the narrow role.
	window time.Duration
	// driverCalls and overlaps are summed over all nodes that have ended.
	driverCalls, overlaps int

	targets, growth, fleet, comeback table
}

// part is a suite within one sub-benchmark. Its methods fail that.
type part struct {
	*suite
	*testing.B
}

func BenchmarkBerth(b *testing.B) {
	s := &suite{
		targets: table{head: []string{"Row", "Floor", "Berth", "Ratio", "Target", "Holds"}},
		growth:  table{head: []string{"Node", "Start", "Fault", "Allocate", "Idle CPU a minute", "Idle memory"}},
	}
	whole := part{s, b}
	var err error
	s.window, err = time.ParseDuration(cmp.Or(os.Getenv("BENCH_IDLE"), "100s"))
	whole.must(err)
	whole.build()
	before := loadAverage()

	for _, each := range []struct {
		name string
		run  func(part)
	}{
		{"start", part.start}, {"restart", part.restart}, {"fault", part.fault}, {"allocate", part.allocate}, {"prefer", part.prefer},
		{"volcano", part.volcano}, {"publish", part.publish}, {"growth-idle", part.idle}, {"fleet", part.runFleet},
	} {
		var once sync.Once
		b.Run(each.name, func(b *testing.B) {
			// A part takes its own samples, so it runs once whatever b.N is.
			once.Do(func() { each.run(part{s, b}) })
			b.ReportMetric(0, "ns/op")
		})
	}
	whole.count(fmt.Sprintf("Overlapping driver calls, of %d", s.driverCalls), s.overlaps, 0, 0)
	whole.size()

	fmt.Printf("\nLoad average: %s before, %s after. Idle window: %v.\n", before, loadAverage(), s.window)
	for _, t := range []table{s.targets, s.growth, s.fleet, s.comeback} {
		fmt.Print(t)
	}
}

func (p part) build() {
	p.dir = p.tempDir()
	build := exec.CommandContext(p.Context(), "go", "build", "-ldflags=-s -w", "-o", p.dir, "../../cmd/ascend-device-plugin", "./floor")
	build.Env = append(os.Environ(), "CGO_ENABLED=1")
	if output, err := build.CombinedOutput(); err != nil {
		p.Fatalf("building: %v\n%s", err, output)
	}
	p.must(dcmitest.Build(p.dir, ""))
}

func (s *suite) berthProgram() string { return filepath.Join(s.dir, "ascend-device-plugin") }
func (s *suite) floorProgram() string { return filepath.Join(s.dir, "floor") }

func (p part) size() {
	of := func(path string) megabytes {
		info, err := os.Stat(path)
		p.must(err)
		return megabytes(info.Size())
	}
	floor, berth := of(p.floorProgram()), of(p.berthProgram())
	p.targets.set("Stripped binary", floor, berth, ratio(floor, berth), "30 MB", verdict(berth <= 30e6))
}

func (p part) must(err error) {
	p.Helper()
	if err != nil {
		p.Fatal(err)
	}
}

// tempDir is short enough for sockets.
func (p part) tempDir() string {
	dir, err := os.MkdirTemp("", "bench")
	p.must(err)
	p.Cleanup(func() { p.must(os.RemoveAll(dir)) })
	return dir
}

// ctx is for one step. It also works during the cleanup.
func (p part) ctx() context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	p.Cleanup(cancel)
	return ctx
}

func (p part) await(what string, done func() bool) {
	p.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			p.Fatalf("gave up waiting for %s", what)
		}
	}
}

func loadAverage() (minute string) {
	text, _ := os.ReadFile("/proc/loadavg") // It is only a hint for the reader.
	_, _ = fmt.Sscan(string(text), &minute)
	return minute
}
