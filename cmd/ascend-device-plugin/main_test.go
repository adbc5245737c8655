package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/ascend/dcmi/dcmitest"
	"github.com/berth/berth/ascend/sim"
)

const libraryDir = "host/usr/local/Ascend/driver/lib64/driver"

// installDriver puts the test library where a real driver would be, in one step.
// The host's environment must lead to its socket.
func (h *host) installDriver() {
	h.Helper()
	chips, err := sim.New("910B")
	h.must(err)
	server, err := dcmitest.Serve(h.path("dcmi.sock"), chips)
	h.must(err)
	h.Cleanup(func() { h.must(server.Close()) })
	h.must(dcmitest.Build(h.path("staged"), ""))
	h.must(os.MkdirAll(filepath.Dir(h.path(libraryDir)), 0o755))
	h.must(os.Rename(h.path("staged"), h.path(libraryDir)))
}

func (h *host) driverEnv() string { return dcmitest.SocketEnv + "=" + h.path("dcmi.sock") }

func TestVersion(t *testing.T) {
	h := newHost(t)
	if got := h.exits(0, "-version"); !regexp.MustCompile(`^device-plugin version: v1\.2\.3_linux-(x86_64|aarch64)\n$`).MatchString(got) {
		t.Errorf("got %q", got)
	}
}

func TestDemo(t *testing.T) {
	h := newHost(t)
	h.contains(h.exits(0, "demo"), "Registration", "/dev/davinci0", "has 7 of 8", "Recovery", "Kubelet restart", "still running")
}

// The loader resolves every symbol at once with LD_BIND_NOW, as hardened hosts do.
func TestServesThroughTheLibraryWithNothingButAKubelet(t *testing.T) {
	h := newHost(t)
	h.env = []string{h.driverEnv(), "LD_BIND_NOW=1", "ASCEND_DOCKER_RUNTIME=True"}
	h.installDriver()
	p := h.launch()
	h.awaitHealthy(8)
	allocation, err := h.kubelet.Allocate(h.ctx, res910, "Ascend910-3")
	h.must(err)
	if got := allocation.Env["ASCEND_VISIBLE_DEVICES"]; got != "3" {
		t.Errorf("the container sees %q", got)
	}
	for _, verb := range []string{"raise", "clear"} {
		h.contains(h.exits(1, "fault", verb, "Ascend910-3", "80E18402"), "only on a node that runs with --simulate")
	}

	tables := ""
	for _, name := range []string{"tcp", "tcp6"} {
		table, _ := os.ReadFile("/proc/self/net/" + name) // A host may lack IPv6.
		tables += string(table)
	}
	files, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", p.cmd.Process.Pid))
	sockets := 0
	for _, file := range files {
		target, _ := os.Readlink(file)
		if inode, ok := strings.CutPrefix(strings.TrimSuffix(target, "]"), "socket:["); ok {
			if sockets++; regexp.MustCompile(`(?m)^ *(\S+ +){9}` + inode + ` `).MatchString(tables) {
				t.Errorf("%s is a TCP socket, although none was asked for", file)
			}
		}
	}
	if sockets == 0 {
		t.Error("none of the plugin's sockets could be seen")
	}
}

func TestMissingLibraryListsThePathsAndSimulatesNothing(t *testing.T) {
	h := newHost(t)
	h.env = []string{"LD_LIBRARY_PATH=" + h.path("lib")}
	h.contains(h.exits(1), h.path("lib/libdcmi.so"), h.path(libraryDir+"/libdcmi.so"), h.path("host/usr/local/dcmi/libdcmi.so"))
	if registrations := h.kubelet.Registrations(); len(registrations) > 0 {
		t.Errorf("registered all the same: %v", registrations)
	}
}

func TestIdlesUntilTheDriverIsInstalled(t *testing.T) {
	h := newHost(t)
	h.env = []string{h.driverEnv()}
	h.must(os.Remove(h.path("host/dev/davinci_manager")))
	p := h.launch("--wait-for-npus")
	h.awaitPhase("idle")
	h.exits(0, "probe", "live")
	h.exits(0, "probe", "ready")
	h.contains(h.exits(0, "status"), h.path(libraryDir))
	h.contains(h.exits(1, "cordon", "Ascend910-0"), "serves no chips yet")

	h.write("host/dev/davinci_manager", "")
	h.installDriver()
	h.awaitHealthy(8)
	if got := strings.Count(p.log(), "cannot load libdcmi.so"); got != 1 {
		t.Errorf("the missing library was logged %d times", got)
	}
	p.stop(syscall.SIGTERM) // Before the library's server goes.
}

func TestSignals(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGQUIT} {
		t.Run(signal.String(), func(t *testing.T) {
			h := newHost(t)
			p := h.start()
			h.must(p.cmd.Process.Signal(syscall.SIGHUP))
			_, err := h.kubelet.AwaitRegistrations(h.ctx, 2)
			h.must(err)
			p.stop(signal)
			for _, pattern := range []string{"plugins/Ascend*.sock", "plugins/*/*.sock"} {
				if left, _ := filepath.Glob(h.path(pattern)); len(left) > 0 {
					t.Errorf("left behind: %v", left)
				}
			}
		})
	}
}

func TestLogFileGetsTheSameJSONLines(t *testing.T) {
	h := newHost(t)
	p := h.start("-logFile="+h.path("logs/plugin.log"), "--log-format=json")
	p.stop(syscall.SIGTERM)
	file, err := os.ReadFile(h.path("logs/plugin.log"))
	h.must(err)
	if string(file) != p.log() {
		t.Errorf("the file differs from the standard error:\n%s", file)
	}
	for line := range strings.Lines(string(file)) {
		var entry struct{ Time, Level, Msg string }
		if err := json.Unmarshal([]byte(line), &entry); err != nil || entry.Time == "" || entry.Level == "" || entry.Msg == "" {
			t.Errorf("%q: %v", line, err)
		}
	}
	info, err := os.Stat(h.path("logs/plugin.log"))
	h.must(err)
	if info.Mode() != 0o640 {
		t.Errorf("the file's mode is %v", info.Mode())
	}
}

func TestFusionDirectorLogsToTheEdgeFileAtTheGivenLevel(t *testing.T) {
	h := newHost(t)
	p := h.launch("--simulate=910B", "-fdFlag", "-edgeLogFile="+h.path("edge.log"), "-logLevel=1")
	h.awaitHealthy(8)
	p.stop(syscall.SIGTERM)
	file, err := os.ReadFile(h.path("edge.log"))
	h.must(err)
	if h.contains(string(file), "level=warning"); strings.Contains(string(file), "level=info") {
		t.Errorf("the level was not kept:\n%s", file)
	}
}

func TestUnwritableLogFileIsToldOnce(t *testing.T) {
	h := newHost(t)
	h.write("file", "")
	if got := strings.Count(h.start("-logFile="+h.path("file/plugin.log")).log(), "Cannot write the log file"); got != 1 {
		t.Errorf("it was told %d times", got)
	}
}
