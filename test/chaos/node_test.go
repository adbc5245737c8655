package chaos

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/dcmi/dcmitest"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
	"github.com/berth/berth/test/apitest"
)

const (
	nodeName = "node-1"
	// bound limits every wait. It allows for a request that times out, the longest
	// backoff, an allocation's time to settle and a busy machine.
	bound = 45 * time.Second
)

// The codes of faultTable.
const (
	codeHarmless    ascend.FaultCode = 0xA0000001
	codeRestart     ascend.FaultCode = 0xA0000002
	codePreSeparate ascend.FaultCode = 0xA0000003
	codeSeparate    ascend.FaultCode = 0xA0000004
	codeNoise       ascend.FaultCode = 0xA0000005
	codeFlapping    ascend.FaultCode = 0xA0000006
)

const faultTable = `{"NotHandleFaultCodes":["A0000001","A0000005"],"RestartNPUCodes":["A0000002"],
	"PreSeparateNPUCodes":["A0000003"],"SeparateNPUCodes":["A0000004","A0000006"]}`

// node is a plugin's surroundings, all in one temporary folder.
type node struct {
	t *testing.T
	mode
	binary, libraries, root string

	hardware *sim.Driver
	driver   *dcmitest.Server
	kubelet  *kubelettest.Kubelet
	api      *apitest.Server
	plugin   *process
	log      *pluginLog
}

func newNode(t *testing.T, m mode, binary, libraries string, seed uint64) *node {
	root, err := os.MkdirTemp("", "chaos") // Sockets need a short path.
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(root)) })
	n := &node{t: t, mode: m, binary: binary, libraries: libraries, root: root, log: &pluginLog{}}
	for _, dir := range []string{"config", "state", "host/etc/enpu", "host/share"} {
		must(t, os.MkdirAll(n.path(dir), 0o755))
	}
	must(t, os.WriteFile(n.path("config/faultCode.json"), []byte(faultTable), 0o644))

	profile, err := sim.Resized(m.profile, m.chipCount)
	must(t, err)
	n.hardware, err = sim.FromProfile(profile)
	must(t, err)
	must(t, n.hardware.Init())
	for _, chip := range profile.Chips {
		n.hardware.SetShareMode(chip.Physical, m.sharing == byQuota)
	}
	n.driver, err = dcmitest.Serve(n.path("driver.sock"), n.hardware)
	must(t, err)
	t.Cleanup(func() { must(t, n.driver.Close()) })

	n.kubelet, err = kubelettest.Start(kubelettest.Config{
		PluginDir: n.path("plugins"), PodResourcesSocket: n.path("pods/kubelet.sock"), RateLimit: true, Seed: seed,
		Version: []kubelettest.Version{kubelettest.V134, kubelettest.V137}[seed/2%2],
	})
	must(t, err)
	t.Cleanup(n.kubelet.Stop)
	_, err = n.kubelet.Admit(t.Context(), kubelettest.Pod{Namespace: "kube-system", Name: "plugin", Containers: []kubelettest.Container{{Name: "main"}}})
	must(t, err)

	n.api = apitest.Start(t)
	n.api.Put(&corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: nodeName},
		Status:     corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: "192.0.2.1"}}},
	})
	n.api.Put(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Name: "plugin"}, Spec: corev1.PodSpec{NodeName: nodeName}})
	t.Cleanup(func() {
		if n.plugin != nil {
			n.plugin.end(syscall.SIGKILL)
		}
	})
	return n
}

func (n *node) path(name string) string { return filepath.Join(n.root, name) }

func (n *node) command(args ...string) *exec.Cmd {
	cmd := exec.Command(n.binary, args...)
	cmd.Env = []string{
		"NODE_NAME=" + nodeName, "HOSTNAME=plugin", "GOTRACEBACK=all", "LD_LIBRARY_PATH=" + n.libraries,
		dcmitest.SocketEnv + "=" + n.path("driver.sock"), "BERTH_STATE_DIR=" + n.path("state"), "BERTH_HOST_ROOT=" + n.path("host"),
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// start runs the plugin, and waits until the kubelet has its list.
func (n *node) start() {
	cmd := n.command(append([]string{
		"--plugin-dir=" + n.path("plugins"), "--pod-resources-socket=" + n.path("pods/kubelet.sock"), "--config-dir=" + n.path("config"),
		"--cdi-dir=" + n.path("cdi"), "--kubeconfig=" + n.api.Kubeconfig, "--metrics-address=127.0.0.1:0", "--inject=env", "-listWatchPeriod=3",
	}, n.flags()...)...)
	output, err := cmd.StderrPipe()
	must(n.t, err)
	must(n.t, cmd.Start())
	p := &process{cmd: cmd, started: time.Now(), exited: make(chan struct{})}
	n.plugin = p
	go func() {
		defer close(p.exited)
		lines := bufio.NewScanner(output)
		for lines.Buffer(nil, 1<<24); lines.Scan(); {
			switch line := lines.Text(); {
			case strings.HasPrefix(line, "goroutine ") && !strings.HasPrefix(line, "goroutine 0 "):
				p.goroutines++
			case strings.HasPrefix(line, "SIGABRT"):
				p.aborted = true
			case !p.aborted && !strings.Contains(line, `msg="Devices are`): // The lines on chips say the same.
				n.log.add(line)
			}
		}
		_ = cmd.Wait() // No process of a campaign ends well.
	}()
	n.awaitList()
}

func (n *node) awaitList() kubelettest.List {
	ctx, cancel := context.WithTimeout(n.t.Context(), bound)
	defer cancel()
	list, err := n.kubelet.AwaitList(ctx, n.resource(), nil)
	if err != nil {
		n.t.Fatalf("the kubelet has no list after %v", bound)
	}
	return list
}

// stop ends the plugin, and waits for the kubelet to notice.
func (n *node) stop(signal syscall.Signal) {
	n.plugin.end(signal)
	ctx, cancel := context.WithTimeout(n.t.Context(), bound)
	defer cancel()
	must(n.t, n.kubelet.AwaitGone(ctx, n.resource()))
}

// countGoroutines ends the plugin with the signal on which Go prints them all.
func (n *node) countGoroutines() int {
	n.stop(syscall.SIGABRT)
	return n.plugin.goroutines
}

func (n *node) resource() framework.ResourceName {
	if n.sharing == byVNPU {
		return "huawei.com/npu-core"
	}
	return chipResource
}

// process is one life of the plugin. aborted and goroutines may be read once it has exited.
type process struct {
	cmd        *exec.Cmd
	started    time.Time
	exited     chan struct{}
	aborted    bool
	goroutines int
}

func (p *process) end(signal syscall.Signal) {
	_ = p.cmd.Process.Signal(signal) // It may have ended already.
	<-p.exited
}

type usage struct{ memoryKiB, threads, descriptors int }

// usage is the reading with the fewest descriptors of several, so that work in
// progress does not count. Memory leaves out the pages of mapped files.
func (p *process) usage(t *testing.T) (least usage) {
	dir := fmt.Sprint("/proc/", p.cmd.Process.Pid)
	for i := range 5 {
		status, err := os.ReadFile(dir + "/status")
		must(t, err)
		field := func(name string) int {
			n, err := strconv.Atoi(string(regexp.MustCompile(name + `:\s*(\d+)`).FindSubmatch(status)[1]))
			must(t, err)
			return n
		}
		open, err := os.ReadDir(dir + "/fd")
		must(t, err)
		now := usage{field("RssAnon"), field("Threads"), len(open)}
		if i == 0 || now.descriptors < least.descriptors {
			least = now
		}
		time.Sleep(50 * time.Millisecond)
	}
	return least
}

// pluginLog is the end of what all lives of the plugin have written.
type pluginLog struct {
	mu      sync.Mutex
	lines   []string
	metrics string
}

func (l *pluginLog) add(line string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines[max(0, len(l.lines)-1000):], line+"\n")
	if strings.Contains(line, "Serving metrics") {
		l.metrics = regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(line)
	}
}

func (l *pluginLog) tail(n int) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return tail(l.lines, n)
}

// metricsAddress is the port that the plugin was last given by the system.
func (l *pluginLog) metricsAddress() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.metrics
}
