package chaos

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth/ascend/dcmi/dcmitest"
)

const (
	shortSteps = 48
	// longRun is the number of one node's steps from which it gets troubles that
	// outlast the plugin's deadlines, and is checked for leaks.
	longRun = 100
	// restEvery is the number of steps after which all troubles end and the views
	// have to be exact.
	restEvery = 50
)

func TestCampaign(t *testing.T) {
	seed, steps := setting(t, "CHAOS_SEED", 1), setting(t, "CHAOS_STEPS", shortSteps)
	tools := t.TempDir()
	must(t, os.Chmod(tools, 0o755))
	must(t, dcmitest.Build(tools, ""))
	binary := os.Getenv("CHAOS_PLUGIN")
	if binary == "" {
		binary = filepath.Join(tools, "plugin")
		if output, err := exec.Command("go", "build", "-buildvcs=false", "-o", binary, "../../cmd/ascend-device-plugin").CombinedOutput(); err != nil {
			t.Fatalf("building the plugin: %v\n%s", err, output)
		}
	}

	// The nodes mostly wait, so all run at once however few cores there are.
	var nodes sync.WaitGroup
	defer nodes.Wait()
	for i, m := range modes() {
		m.hotReset = (seed+i)%2 == 1
		nodes.Go(func() {
			t.Run(m.name, func(t *testing.T) {
				c := newCampaign(newNode(t, m, binary, tools, uint64(seed)), uint64(seed), uint64(i))
				c.run((steps + len(modes()) - 1) / len(modes()))
			})
		})
	}
}

func setting(t *testing.T, name string, otherwise int) int {
	text := os.Getenv(name)
	if text == "" {
		return otherwise
	}
	n, err := strconv.ParseUint(text, 10, 31)
	if err != nil {
		t.Fatalf("%s must be a whole number: %v", name, err)
	}
	return int(n)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// campaign is the run on one node. Only the ends of troubles happen outside its
// own goroutine.
type campaign struct {
	*node
	model
	seed, stream uint64
	// random is new for each step and move, so that one which goes differently
	// does not change the next.
	random *rand.Rand
	step   int
	long   bool
	// spared forbids kills, so that one process lives long enough to show a leak.
	spared   bool
	troubles map[part]*trouble

	history []string
	counts  map[string]int
	// agreements and returns are how long views took to agree, and the plugin to
	// send a restarted kubelet its list.
	agreements, returns []time.Duration
}

func newCampaign(n *node, seed, stream uint64) *campaign {
	return &campaign{node: n, model: newModel(n.hardware.Profile()), seed: seed, stream: stream, troubles: map[part]*trouble{}, counts: map[string]int{}}
}

// move is something that happens to the node. One that is not possible just now
// does nothing.
type move struct {
	weight int
	make   func()
}

func (c *campaign) moves() []move {
	return []move{
		{32, c.startPod}, {20, c.endPod}, {16, c.toggleFault},
		{8, c.restartKubelet}, {8, c.killPlugin},
		{3, c.cutAPI}, {2, c.endWatches}, {3, c.spoilDriver}, {3, c.spoilDisk}, {2, c.storm}, {3, c.flood},
	}
}

func (c *campaign) run(steps int) {
	defer c.report()
	defer c.endTroubles()
	c.long = steps >= longRun
	c.start()
	c.rest()

	var usages []usage
	for c.step = 1; c.step <= steps; c.step++ {
		c.spared = c.long && c.step > steps/2
		c.takeStep()
		// The first sample leaves the spared process time to warm up.
		warm := steps * 6 / 10
		if c.spared && c.step == warm || c.step == steps || c.step%restEvery == 0 {
			c.rest()
			if c.spared && c.step >= warm {
				usages = append(usages, c.plugin.usage(c.t))
			}
		}
	}
	for len(c.pods) > 0 {
		c.end(c.pods[0])
	}
	c.rest()
	c.checkFlat(usages)
	if c.long && c.counts["pods admitted"] < steps/10 {
		c.t.Errorf("only %d pods were admitted, so the checks had little to go on", c.counts["pods admitted"])
	}
}

// takeStep makes up to three moves with little or no time between them, so that
// they race with the plugin, and then waits for the views to agree.
func (c *campaign) takeStep() {
	dice := rand.New(rand.NewPCG(c.seed, c.stream<<32|uint64(c.step)))
	var deck []move
	for _, m := range c.moves() {
		deck = append(deck, slices.Repeat([]move{m}, m.weight)...)
	}
	for range 1 + dice.IntN(3) {
		c.random = rand.New(rand.NewPCG(dice.Uint64(), 0))
		pick(dice, deck...).make()
		c.checkSafety()
		time.Sleep(pick(dice, 0, 0, 2*time.Millisecond, 20*time.Millisecond, 150*time.Millisecond))
	}
	c.sitOutTroubles()
	c.awaitAgreement(false)
	c.counts["steps"]++
}

func (c *campaign) rest() {
	c.endTroubles()
	c.awaitAgreement(true)
}

func pick[T any](random *rand.Rand, from ...T) T { return from[random.IntN(len(from))] }

func (c *campaign) oneIn(n int) bool { return c.random.IntN(n) == 0 }

func (c *campaign) upTo(limit time.Duration) time.Duration {
	return time.Duration(c.random.Int64N(int64(limit)))
}

// note counts an occurrence of a kind, and adds it to the history.
func (c *campaign) note(kind string, details ...any) {
	c.counts[kind]++
	c.history = append(c.history, fmt.Sprintf("%s step %d, %s: %s", time.Now().Format("15:04:05.000"), c.step, kind, fmt.Sprintln(details...)))
}

func (c *campaign) report() {
	var counts []string
	for _, kind := range slices.Sorted(maps.Keys(c.counts)) {
		counts = append(counts, fmt.Sprintf("%6d %s", c.counts[kind], kind))
	}
	c.t.Logf("seed %d, %s, hot reset %v\n%s\nviews agreed after: %s\na restarted kubelet had its list after: %s",
		c.seed, c.profile, c.hotReset, strings.Join(counts, "\n"), spread(c.agreements), spread(c.returns))
	if c.t.Failed() {
		c.t.Logf("seed %d failed in step %d. The last moves:\n%s\nThe plugin's log:\n%s", c.seed, c.step, tail(c.history, 30), c.log.tail(40))
	}
}

func tail(lines []string, n int) string { return strings.Join(lines[max(0, len(lines)-n):], "") }

func spread(times []time.Duration) string {
	if len(times) == 0 {
		return "no samples"
	}
	slices.Sort(times)
	at := func(percent int) time.Duration { return times[(len(times)-1)*percent/100].Round(time.Millisecond) }
	return fmt.Sprintf("median %v, 95%% %v, worst %v, of %d", at(50), at(95), at(100), len(times))
}

// checkFlat compares the spared process with its earlier self. Its goroutines can
// be counted only by ending it, so they are compared with a new process's.
func (c *campaign) checkFlat(usages []usage) {
	if len(usages) == 0 {
		return
	}
	first, last := usages[0], usages[len(usages)-1]
	if last.memoryKiB > first.memoryKiB+8<<10 || last.descriptors > first.descriptors+4 || last.threads > first.threads+6 {
		c.t.Errorf("the plugin grew from %+v to %+v", first, last)
	}
	age := time.Since(c.plugin.started).Round(time.Second)
	old := c.countGoroutines()
	c.start()
	c.rest()
	young := c.countGoroutines()
	if young == 0 || old > young+10 {
		c.t.Errorf("the plugin had %d goroutines, and a new one has %d", old, young)
	}
	c.t.Logf("one process over %v: %+v, and at last %d goroutines; a new one has %d", age, usages, old, young)
}
