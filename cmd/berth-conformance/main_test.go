package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/conformance"
	"github.com/berth/berth/framework/kubelettest"
)

// TestMain lets the test binary play the command and a leaking plugin.
func TestMain(m *testing.M) {
	switch role := os.Args[min(1, len(os.Args)-1)]; role {
	case "command":
		os.Args = os.Args[1:]
		main()
	case "descriptors", "threads":
		ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
		defer stop()
		fmt.Println(framework.Run(ctx, leaking(role), framework.Config{PluginDir: os.Getenv("BERTH_PLUGIN_DIR")}))
	default:
		m.Run()
	}
}

// leaking is a Strategy that loses something of this kind at each allocation.
type leaking string

func (leaking) Watch(ctx context.Context, publish func([]framework.Resource)) error {
	publish([]framework.Resource{{Name: "example.com/leak", Devices: []framework.Device{{ID: "0", Healthy: true}}}})
	<-ctx.Done()
	return nil
}

func (l leaking) Allocate(context.Context, framework.Request) (a framework.Allocation, err error) {
	if l == "descriptors" {
		_, err = syscall.Open(os.DevNull, syscall.O_RDONLY, 0)
		return a, err
	}
	for range 4 { // The runtime's idle threads are used up first.
		go func() {
			runtime.LockOSThread()
			select {}
		}()
	}
	return a, nil
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// command has limits that suit a busy machine.
func command(t *testing.T, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), os.Args[0], slices.Concat([]string{"command", "--quiet=50ms", "--restart-limit=0"}, args)...)
	cmd.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0")
	return cmd
}

func execute(t *testing.T, cmd *exec.Cmd, wantCode int) (stdout, stderr string) {
	t.Helper()
	var out, errOut bytes.Buffer
	cmd.Stdout, cmd.Stderr = &out, &errOut
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != wantCode {
		t.Fatalf("got %v, want exit code %d\n%s%s", err, wantCode, &out, &errOut)
	}
	return out.String(), errOut.String()
}

func matches(t *testing.T, text, pattern string) {
	t.Helper()
	if !regexp.MustCompile(pattern).MatchString(text) {
		t.Errorf("no match of %s in:\n%s", pattern, text)
	}
}

func shortDir(t *testing.T) string {
	dir, err := os.MkdirTemp("", "c")
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// expectEnded takes a file with one process ID a line.
func expectEnded(t *testing.T, file string) {
	t.Helper()
	text, err := os.ReadFile(file)
	must(t, err)
	for _, pid := range strings.Fields(string(text)) {
		if line, _ := os.ReadFile("/proc/" + pid + "/cmdline"); len(line) > 0 {
			t.Errorf("process %s still runs: %q", pid, line)
		}
	}
}

func TestOnTheSkeleton(t *testing.T) {
	t.Parallel()
	binary, dev := filepath.Join(t.TempDir(), "skeleton"), t.TempDir()
	execute(t, exec.Command("go", "build", "-buildvcs=false", "-o", binary, "../skeleton-device-plugin"), 0)
	// The hooks get the first of these, whose name a shell would mangle.
	for _, name := range []string{`a $(echo x); 'b" *`, "b"} {
		must(t, os.Symlink(os.DevNull, filepath.Join(dev, name)))
	}
	skeleton := []string{binary, "-glob", dev + "/*", "-interval=5ms"}

	t.Run("passes, and leaves nothing behind", func(t *testing.T) {
		temp := shortDir(t)
		cmd := command(t, slices.Concat([]string{
			"--json", "--raise-fault", `test "$BERTH_RESOURCE" = example.com/accel && rm "$BERTH_DEVICE_ID"`,
			"--clear-fault", `ln -s /dev/null "$BERTH_DEVICE_ID"`, "--",
		}, skeleton, []string{"-plugin-dir={plugin-dir}"})...)
		cmd.Env = append(cmd.Env, "TMPDIR="+temp)
		stdout, _ := execute(t, cmd, 0)
		var r report
		must(t, json.Unmarshal([]byte(stdout), &r))
		for _, c := range r.Checks {
			if (c.Status == conformance.Pass) == (c.Name == "preferred-allocation") || c.Why == "" || c.Seconds <= 0 {
				t.Errorf("unexpected result %+v", c)
			}
		}
		if r.Passed != 16 || r.Skipped != 1 {
			t.Errorf("%d passed and %d were skipped, want 16 and 1", r.Passed, r.Skipped)
		}
		if left, _ := os.ReadDir(temp); len(left) > 0 {
			t.Errorf("left %v behind", left)
		}
	})

	t.Run("in a fixed folder, with failing hooks and pods", func(t *testing.T) {
		t.Parallel()
		dir := shortDir(t)
		stdout, _ := execute(t, command(t, slices.Concat([]string{
			"--plugin-dir", dir, "--pod-size=3", "--skip=leaks, slow-reader", "--raise-fault=echo no access; false", "--clear-fault=true", "--",
		}, skeleton, []string{"-plugin-dir", dir})...), 1)
		matches(t, stdout, `(?m)^kubelet-restart +pass +\d\.\d{3}  lists back within`)
		matches(t, stdout, `(?m)^allocate +FAIL .*asks for 3 .*\n +The kubelet fails a pod`)
		matches(t, stdout, `(?m)^health +FAIL .*raising a fault.*no access`)
		matches(t, stdout, `(?m)^slow-reader +skip .*on request`)
	})

	t.Run("behind a wrapper whose children are ended too", func(t *testing.T) {
		t.Parallel()
		pids := filepath.Join(t.TempDir(), "pids")
		script := `test -S "$BERTH_POD_RESOURCES_SOCKET" || exit; sleep 600 & echo $! >>"$0"; "$@" -plugin-dir "$BERTH_PLUGIN_DIR"; true`
		_, stderr := execute(t, command(t, slices.Concat([]string{"--verbose", "--", "sh", "-c", script, pids}, skeleton)...), 0)
		matches(t, stderr, "Registered with the kubelet")
		expectEnded(t, pids)
	})
}

func TestLeaksAreFound(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"descriptors", "threads"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			stdout, _ := execute(t, command(t, "--", os.Args[0], kind), 1)
			matches(t, stdout, `(?m)^leaks +FAIL .*`+kind+` grew`)
			matches(t, stdout, ` 1 failed`)
		})
	}
}

func TestACrashShowsTheLastWords(t *testing.T) {
	stdout, _ := execute(t, command(t, "--", "sh", "-c", "echo starting; echo no driver >&2; exit 3"), 1)
	matches(t, stdout, `registration +FAIL .*exit status 3, after printing "no driver"`)
}

func TestAnInterruptEndsAPluginThatIgnoresSIGTERM(t *testing.T) {
	t.Parallel()
	pids := filepath.Join(t.TempDir(), "pids")
	cmd := command(t, "--verbose", "--timeout=2s", "--", "sh", "-c", `trap "" TERM; echo $$ >"$0"; echo ready; exec sleep 600`, pids)
	stderr, err := cmd.StderrPipe()
	must(t, err)
	must(t, cmd.Start())
	lines := bufio.NewScanner(stderr)
	lines.Scan()
	must(t, cmd.Process.Signal(os.Interrupt))
	lines.Scan()
	_ = cmd.Wait()
	matches(t, strconv.Itoa(cmd.ProcessState.ExitCode())+" "+lines.Text(), `^2 .*interrupted`)
	expectEnded(t, pids)
}

func TestRefusalsStartNothing(t *testing.T) {
	live, stopped := shortDir(t), shortDir(t)
	kubelet, err := kubelettest.Start(kubelettest.Config{PluginDir: live})
	must(t, err)
	defer kubelet.Stop()
	must(t, os.WriteFile(filepath.Join(stopped, "kubelet_internal_checkpoint"), []byte(`{"Data":{},"Checksum":1}`), 0o600))
	started := filepath.Join(t.TempDir(), "started")

	for cause, args := range map[string][]string{
		"a kubelet already answers": {"--plugin-dir", live, "--", "touch", started},
		"answers on .*kubelet.sock": {"--pod-resources-socket", live + "/kubelet.sock", "--", "touch", started},
		"may be a real kubelet's":   {"--plugin-dir", stopped, "--", "touch", started},
		"limited to 108 bytes":      {"--plugin-dir", filepath.Join(stopped, strings.Repeat("x", 100)), "--", "touch", started},
		"the path is empty":         {"--plugin-dir=", "--", "touch", started},
		"name the plugin":           {},
		"comes after --":            {"touch", started},
		`argument "false"`:          {"--json", "false", "--", "touch", started},
		"looking for the plugin":    {"--", started},
		"not defined: -jsno":        {"--jsno", "--", "touch", started},
		"the checks are":            {"--skip=leak", "--", "touch", started},
		"go together":               {"--raise-fault=true", "--", "touch", started},
		"above zero":                {"--timeout=0", "--", "touch", started},
	} {
		_, stderr := execute(t, command(t, args...), 2)
		matches(t, stderr, cause)
	}
	if _, err := os.Stat(started); err == nil {
		t.Error("a plugin was started")
	}
	_, err = os.Stat(filepath.Join(live, "kubelet.sock"))
	must(t, err)
}
