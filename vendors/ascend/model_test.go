package ascend

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
	"github.com/berth/berth/test/apitest"
)

// model is what a node should look like, kept apart from the plugin. The seed
// decides the steps; how they interleave with the plugin's own work is left to chance.
type model struct {
	*rig
	random     *rand.Rand
	resource   framework.ResourceName
	faults     map[ascend.PhysicalID]ascend.FaultCode
	everFaulty map[ascend.PhysicalID]bool
	apiDown    bool

	mu sync.Mutex
	// holds are the devices that the containers of each running pod were given.
	holds    map[*pod][]ascend.Device
	pods     []*pod
	admitted int
}

func newModel(r *rig, resource framework.ResourceName, seed uint64) *model {
	m := &model{rig: r, random: rand.New(rand.NewPCG(seed, 0)), resource: resource, faults: map[ascend.PhysicalID]ascend.FaultCode{}, holds: map[*pod][]ascend.Device{}}
	m.everFaulty = map[ascend.PhysicalID]bool{}
	r.wrap = func(d ascend.Driver) ascend.Driver { return watched{d, m} }
	r.start(resource)
	return m
}

// watched checks the driver calls that take something away, as they are made.
type watched struct {
	ascend.Driver
	m *model
}

func (w watched) Reset(addr ascend.Address, channel ascend.ResetChannel) error {
	chips := w.m.chips.Profile().Chips
	w.m.take("reset", func(d ascend.Device) bool { return chips[d.Chip].ResetGroup == chips[addr.Logic].ResetGroup })
	return w.Driver.Reset(addr, channel)
}

func (w watched) DestroyVNPU(addr ascend.Address, id ascend.VNPUID) error {
	w.m.take("destroyed", func(d ascend.Device) bool { return d.VNPU == id })
	return w.Driver.DestroyVNPU(addr, id)
}

func (m *model) take(what string, affected func(ascend.Device) bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for p, devices := range m.holds {
		if slices.ContainsFunc(devices, affected) {
			m.t.Errorf("%v were %s under pod %s", devices, what, p.Name)
		}
	}
}

func (m *model) chip() ascend.PhysicalID {
	return ascend.PhysicalID(m.random.IntN(len(m.chips.Profile().Chips)))
}

// holders are the pods on a chip.
func (m *model) holders(chip ascend.PhysicalID) (pods []*pod) {
	for _, p := range m.pods {
		if slices.ContainsFunc(m.holds[p], func(d ascend.Device) bool { return d.Chip == chip }) {
			pods = append(pods, p)
		}
	}
	return pods
}

// try admits a pod. It must not get what another has, and may be refused only
// for a reason.
func (m *model) try(notes annotations, size int, on ascend.PhysicalID) {
	// Faults take a moment to end, and resets withdraw neighbours.
	deserved := notes != nil && len(m.holders(on)) == 0 && !m.everFaulty[on] && !m.opts.HotReset
	containers := []kubelettest.Container{app(m.resource, size)}
	switch m.random.IntN(4) {
	case 0:
		containers = []kubelettest.Container{as(kubelettest.Init, app(m.resource, size)), app(m.resource, size)}
	case 1:
		containers = []kubelettest.Container{as(kubelettest.Init, app(m.resource, size)), app(m.resource, 0)}
	}
	p := m.bind(fmt.Sprint("job-", m.uids), notes, containers...)
	if err := p.admit(); err != nil {
		if deserved && strings.Contains(err.Error(), "Allocate failed due to rpc error") {
			m.t.Errorf("pod %s was refused the sound and idle chip %d: %v", p.Name, on, err)
		}
		p.grants = nil
		p.end()
		return
	}
	var devices []ascend.Device
	for number := range strings.SplitSeq(visible(p.grants[0].Allocation), ",") {
		var n int
		_, err := fmt.Sscan(number, &n)
		must(m.t, err)
		device := ascend.Device{Chip: ascend.PhysicalID(n)}
		if n >= 100 {
			device = ascend.Device{Chip: on, VNPU: ascend.VNPUID(n)}
		}
		if notes != nil && device.Chip != on {
			m.t.Errorf("pod %s was booked on chip %d and got %v", p.Name, on, device)
		}
		for _, other := range m.holders(device.Chip) {
			if theirs := m.holds[other][0]; device.VNPU == 0 || theirs.VNPU == 0 || theirs == device {
				m.t.Errorf("pod %s got %v, and pod %s has %v", p.Name, device, other.Name, m.holds[other])
			}
		}
		devices = append(devices, device)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.holds[p], m.pods, m.admitted = devices, append(m.pods, p), m.admitted+1
}

func (m *model) endOne() {
	if len(m.pods) == 0 {
		return
	}
	i := m.random.IntN(len(m.pods))
	p := m.pods[i]
	m.mu.Lock()
	delete(m.holds, p)
	m.pods = slices.Delete(m.pods, i, i+1)
	m.mu.Unlock()
	p.end()
}

func (m *model) toggleFault(codes ...ascend.FaultCode) {
	chip := m.chip()
	if code, active := m.faults[chip]; active {
		m.chips.Clear(chip, code)
		delete(m.faults, chip)
		return
	}
	m.faults[chip], m.everFaulty[chip] = codes[m.random.IntN(len(codes))], true
	m.raise(chip, m.faults[chip])
}

func (m *model) disturb() {
	switch m.random.IntN(4) {
	case 0:
		m.crash(m.resource)
		m.start(m.resource)
	case 1:
		must(m.t, m.kubelet.Restart())
		m.list(m.resource, nil)
	default:
		m.setAPI(m.apiDown)
	}
}

func (m *model) setAPI(up bool) {
	m.apiDown = !up
	m.api.SetMode(map[bool]apitest.Mode{true: apitest.Up, false: apitest.Refuse}[up])
}

// agree waits until the kubelet's list and the ConfigMap both show the model.
func (m *model) agree(prefix string, idsPerChip int) {
	m.setAPI(true)
	var out, free []int
	for i := range m.chips.Profile().Chips {
		code, held := m.faults[ascend.PhysicalID(i)], len(m.holders(ascend.PhysicalID(i))) > 0
		if code == codeSeparate || code == codePreSeparate && !held {
			out = append(out, i)
		} else if !held {
			free = append(free, i)
		}
	}
	base := framework.ResourceName("huawei.com/" + strings.TrimSuffix(prefix, "-"))
	m.awaitPublished(base+"-Unhealthy", joined(named(prefix, out...)))
	m.awaitPublished(base, joined(named(prefix, free...)))
	m.list(m.resource, func(l kubelettest.List) bool {
		for p, devices := range m.holds {
			sick := slices.ContainsFunc(devices, func(d ascend.Device) bool { return slices.Contains(out, int(d.Chip)) })
			marked := slices.ContainsFunc(p.grants[0].IDs, func(id framework.DeviceID) bool { return slices.Contains(unhealthy(l), id) })
			if sick != marked {
				return false
			}
		}
		return len(unhealthy(l)) == len(out)*idsPerChip
	})
}

func forSeeds(t *testing.T, test func(t *testing.T, seed uint64)) {
	t.Parallel()
	for seed := range uint64(2) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			test(t, seed)
		})
	}
}

func TestAnyHistoryLeavesAllViewsInAgreement(t *testing.T) {
	forSeeds(t, func(t *testing.T, seed uint64) {
		r := newRig(t, "910B").withAPI()
		r.opts.Volcano = seed%2 == 1
		m := newModel(r, res910, seed)
		for step := range 90 {
			switch dice := m.random.IntN(10); {
			case dice < 4 && !r.opts.Volcano:
				m.try(nil, 1+m.random.IntN(2), 0)
			case dice < 4 && !m.apiDown:
				// This scheduler also books chips that are taken or faulty.
				chip := m.chip()
				m.try(booking(step, int(chip)), 1, chip)
			case dice < 6:
				m.endOne()
			case dice < 8:
				m.toggleFault(codeSeparate, codePreSeparate, codeHarmless)
			default:
				m.disturb()
			}
			if step%45 == 44 {
				m.agree("Ascend910-", 1)
			}
		}
		if m.admitted < 5 {
			t.Errorf("only %d pods were admitted", m.admitted)
		}
	})
}

func TestNoHistoryDestroysAHeldVNPUOrLeaksOne(t *testing.T) {
	forSeeds(t, func(t *testing.T, seed uint64) {
		r := newRig(t, "310P").withVolcano()
		r.opts.DynamicVNPU = true
		m := newModel(r, resCores, seed)
		for range 60 {
			switch dice := m.random.IntN(10); {
			case dice < 4 && !m.apiDown:
				chip, kind := m.chip(), m.random.IntN(4)
				m.try(cores(fmt.Sprint(chip, []string{"-vir01", "-vir02_1c", "-vir04", ""}[kind])), 1<<kind, chip)
			case dice < 7:
				m.endOne()
			case dice < 8:
				m.toggleFault(codeSeparate)
			default:
				m.disturb()
			}
		}
		m.agree("Ascend310P-", 8)
		for len(m.pods) > 0 {
			m.endOne()
		}
		for chip := range ascend.PhysicalID(4) {
			m.awaitVNPUs(chip, 0)
		}
		if created := m.chips.Calls(sim.CallCreateVNPU); created < 3 {
			t.Errorf("only %d vNPUs were created", created)
		}
	})
}

func TestNoRaceResetsAHeldChip(t *testing.T) {
	forSeeds(t, func(t *testing.T, seed uint64) {
		// Four rings of four, for each chip is reset only once in minutes.
		profile, err := sim.Resized("910", 16)
		must(t, err)
		chips, err := sim.FromProfile(profile)
		must(t, err)
		r := newRigOn(t, chips).withAPI()
		r.opts.HotReset, r.opts.Volcano, r.opts.Period = true, seed%2 == 1, 20*time.Millisecond
		m := newModel(r, res910, seed)
		for step := range 120 {
			switch dice := m.random.IntN(20); {
			case dice < 8 && r.opts.Volcano:
				chip := m.chip()
				m.try(booking(step, int(chip)), 1, chip)
			case dice < 8:
				m.try(nil, 1, 0)
			case dice < 14:
				m.endOne()
			case dice < 17:
				m.raise(m.chip(), codeRestart)
			case dice < 19:
				m.rounds(1)
			default:
				m.crash(res910)
				m.start(res910)
			}
		}
		for len(m.pods) > 0 {
			m.endOne()
		}
		m.awaitResets(3)
		if m.admitted < 5 {
			t.Errorf("only %d pods were admitted", m.admitted)
		}
	})
}
