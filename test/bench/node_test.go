package bench

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/dcmi/dcmitest"
	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
)

const (
	res910  framework.ResourceName = "huawei.com/Ascend910"
	res310P framework.ResourceName = "huawei.com/Ascend310P"

	// faultCode makes a chip unhealthy for as long as it stands.
	faultCode  ascend.FaultCode = 0xA0000001
	faultTable                  = `{"RestartNPUCodes":["A0000001"]}`

	// noPolls leaves only events and calls to explain what the plugin does.
	noPolls     = "-listWatchPeriod=1800"
	withVolcano = "-volcanoType=true"
)

// node is a folder with a kubelet stand-in, and a plugin's process.
type node struct {
	part
	name, root string
	resource   framework.ResourceName
	kubelet    *kubelettest.Kubelet
	argv, env  []string
	process    *exec.Cmd
	stdin      io.Writer

	// These are unset for the floor.
	chips      *sim.Driver
	last       ascend.PhysicalID
	api        *apiServer
	kubeconfig string
	// tap is nil if the plugin talks straight to the API server.
	tap *tap
}

// spec describes a node of Berth's. The zero value has eight 910B chips, and an
// API server's stand-in of its own.
type spec struct {
	profile  string
	chips    int
	resource framework.ResourceName
	flags    []string
	api      *apiServer
	role     role
	// untapped spares the requests the hop that counts them.
	untapped bool
}

func (p part) newNode(resource framework.ResourceName) *node {
	n := &node{part: p, name: uniqueName(), root: p.tempDir(), resource: resource}
	var err error
	n.kubelet, err = kubelettest.Start(kubelettest.Config{PluginDir: n.path("plugins"), PodResourcesSocket: n.path("pods/kubelet.sock"), RateLimit: true})
	p.must(err)
	p.Cleanup(n.kubelet.Stop)
	// A real kubelet always has the plugin's own pod.
	_, err = n.kubelet.Admit(p.ctx(), kubelettest.Pod{Name: n.name, Containers: []kubelettest.Container{{Name: "main"}}})
	p.must(err)
	return n
}

func (p part) newFloor() *node {
	n := p.newNode(res910)
	n.argv = []string{p.floorProgram(), n.path("plugins")}
	p.Cleanup(n.stop)
	return n
}

// newHost makes all that Berth needs around it, but for the C libraries.
func (p part) newHost(s spec) *node {
	n := p.newNode(cmp.Or(s.resource, res910))
	profile, err := sim.Resized(cmp.Or(s.profile, "910B"), s.chips)
	p.must(err)
	if len(profile.Chips) > 64 { // The C interface lists 64 cards at most, of four chips each.
		for i := range profile.Chips {
			profile.Chips[i].Card, profile.Chips[i].Slot = ascend.CardID(i/4), ascend.CardSlot(i%4)
		}
	}
	n.chips, err = sim.FromProfile(profile)
	p.must(err)
	n.last = ascend.PhysicalID(len(profile.Chips) - 1)
	n.write("config/faultCode.json", faultTable)
	n.write("host"+health.HCCNToolPath, "#!/bin/sh\necho 'link status: UP'\n")
	p.must(os.MkdirAll(n.path("host/etc/enpu"), 0o755))
	p.must(os.MkdirAll(n.path("host/share"), 0o755))
	if n.api = s.api; n.api == nil {
		n.api = p.fakeAPI()
	}
	n.join(s.role, !s.untapped)
	return n
}

func (p part) newBerth(s spec) *node {
	n := p.newHost(s)
	driver, err := dcmitest.Serve(n.path("dcmi.sock"), n.chips)
	p.must(err)
	n.argv = append([]string{
		p.berthProgram(), "--plugin-dir", n.path("plugins"), "--pod-resources-socket", n.path("pods/kubelet.sock"), "--state-dir", n.path("state"),
		"--config-dir", n.path("config"), "--cdi-dir", n.path("cdi"), "--host-root", n.path("host"), "--kubeconfig", n.kubeconfig,
	}, s.flags...)
	n.env = []string{
		"LD_LIBRARY_PATH=" + p.dir, dcmitest.SocketEnv + "=" + n.path("dcmi.sock"),
		"ASCEND_DOCKER_RUNTIME=True", "NODE_NAME=" + n.name, "HOSTNAME=" + n.name,
	}
	p.Cleanup(func() {
		n.stop()
		p.must(driver.Close())
		p.driverCalls += n.chips.Calls()
		p.overlaps += driver.Overlaps()
		if log, _ := os.ReadFile(n.path("log")); p.Failed() {
			fmt.Printf("The log of %s ends:\n%s\n", n.name, log[max(0, len(log)-1500):])
		}
	})
	return n
}

func (n *node) path(name string) string { return filepath.Join(n.root, name) }

func (n *node) write(name, text string) {
	n.must(os.MkdirAll(filepath.Dir(n.path(name)), 0o755))
	n.must(os.WriteFile(n.path(name), []byte(text), 0o755))
}

// launch starts the process, and returns the time until its first list.
func (n *node) launch() time.Duration {
	log, err := os.Create(n.path("log"))
	n.must(err)
	defer log.Close()
	process := exec.Command(n.argv[0], n.argv[1:]...)
	process.Env, process.Stderr = append([]string{"PATH=" + os.Getenv("PATH")}, n.env...), log
	process.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	n.stdin, err = process.StdinPipe()
	n.must(err)
	began := time.Now()
	n.must(process.Start())
	n.process = process
	return n.list(nil).At.Sub(began)
}

func (n *node) stop() {
	if n.process == nil {
		return
	}
	process := n.process
	n.process = nil
	n.must(process.Process.Signal(syscall.SIGTERM))
	defer time.AfterFunc(patience, func() { _ = process.Process.Kill() }).Stop()
	if err := process.Wait(); n.chips != nil {
		n.must(err)
	} else {
		_ = os.Remove(n.path("plugins/floor.sock")) // The floor does not tidy up.
	}
	n.must(n.kubelet.AwaitGone(n.ctx(), n.resource))
}

// relaunch is a sample of the start. The process is gone afterwards, so what it
// does after its first list slows no other.
func (n *node) relaunch() time.Duration {
	n.stop()
	defer n.stop()
	time.Sleep(breath)
	return n.launch()
}

// up launches the plugin and waits until it has finished starting.
func (n *node) up() *node {
	n.launch()
	if n.chips != nil {
		n.settle()
	}
	return n
}

// settle waits for a lull in both the plugin's driver calls and its work.
func (n *node) settle() {
	n.await("the plugin to come to rest", func() bool {
		calls, cpu := n.chips.Calls(), n.cpu()
		time.Sleep(150 * time.Millisecond)
		return n.chips.Calls() == calls && n.cpu()-cpu < 2*time.Millisecond
	})
}

func (n *node) list(ok func(kubelettest.List) bool) kubelettest.List {
	n.Helper()
	list, err := n.kubelet.AwaitList(n.ctx(), n.resource, ok)
	n.must(err)
	return list
}

func faulty(l kubelettest.List) bool { return len(l.Healthy()) < len(l.Devices) }

// setFault raises or clears a fault on the last chip.
func (n *node) setFault(raised bool) {
	switch {
	case n.chips == nil:
		_, err := n.stdin.Write([]byte{0})
		n.must(err)
	case raised:
		n.chips.Raise(n.last, sim.Fault{Code: faultCode, Severity: ascend.SeverityCritical})
	default:
		n.chips.Clear(n.last, faultCode)
	}
}

// flip is the time from a fault's beginning or end until the kubelet knows.
func (n *node) flip(raised bool) time.Duration {
	time.Sleep(breath)
	began := time.Now()
	n.setFault(raised)
	return n.list(func(l kubelettest.List) bool { return faulty(l) == raised }).At.Sub(began)
}

// allocator returns a sampler of Allocate.
func (n *node) allocator(ids ...framework.DeviceID) func() time.Duration {
	ctx := n.ctx()
	return func() time.Duration {
		began := time.Now()
		allocation, err := n.kubelet.Allocate(ctx, n.resource, ids...)
		took := time.Since(began)
		n.must(err)
		if n.chips != nil && allocation.Env["ASCEND_VISIBLE_DEVICES"] == "" {
			n.Fatalf("the answer names no chip: %+v", allocation)
		}
		return took
	}
}

// cpu is the time that all threads of the process have run, from its CPU clock.
func (n *node) cpu() time.Duration {
	const schedulerTime = 2
	var t unix.Timespec
	n.must(unix.ClockGettime(int32(^n.process.Process.Pid<<3|schedulerTime), &t))
	return time.Duration(t.Nano())
}

func (n *node) resident() mebibytes {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", n.process.Process.Pid))
	n.must(err)
	_, rest, _ := strings.Cut(string(status), "VmRSS:")
	var kibibytes mebibytes
	_, err = fmt.Sscan(rest, &kibibytes)
	n.must(err)
	return kibibytes << 10
}
