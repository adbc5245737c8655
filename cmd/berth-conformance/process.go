package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/conformance"
)

// runner runs the plugin and the hooks, each in a process group of its own.
type runner struct {
	command []string
	grace   time.Duration // from SIGTERM to SIGKILL
	output  *os.File      // if nil, only the last line of a failure is shown
	newest  atomic.Int64  // the group of the latest instance
}

func newRunner(command []string, grace time.Duration) (*runner, error) {
	if _, err := exec.LookPath(command[0]); err != nil {
		return nil, fmt.Errorf("looking for the plugin: %w", err)
	}
	return &runner{command: command, grace: grace}, nil
}

func (r *runner) start(ctx context.Context, dirs conformance.Dirs) error {
	paths := strings.NewReplacer("{plugin-dir}", dirs.PluginDir, "{pod-resources-socket}", dirs.PodResourcesSocket)
	cmd := exec.Command(r.command[0])
	for _, arg := range r.command[1:] {
		cmd.Args = append(cmd.Args, paths.Replace(arg))
	}
	cmd.Env = append(os.Environ(), "BERTH_PLUGIN_DIR="+dirs.PluginDir, "BERTH_POD_RESOURCES_SOCKET="+dirs.PodResourcesSocket)
	err := r.run(ctx, cmd, func(group int) { r.newest.Store(int64(group)) })
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && ctx.Err() != nil {
		// Dying of our SIGTERM is a way to stop, which a shell reports as a code.
		if status := exit.Sys().(syscall.WaitStatus); status.Signal() == syscall.SIGTERM || status.ExitStatus() == 128+int(syscall.SIGTERM) {
			return nil
		}
	}
	return err
}

// hook keeps the ID, which the plugin chose, out of the script's text.
func (r *runner) hook(script string) func(context.Context, framework.ResourceName, framework.DeviceID) error {
	return func(ctx context.Context, resource framework.ResourceName, id framework.DeviceID) error {
		cmd := exec.Command("/bin/sh", "-c", script)
		cmd.Env = append(os.Environ(), "BERTH_RESOURCE="+string(resource), "BERTH_DEVICE_ID="+string(id))
		return r.run(ctx, cmd, func(int) {})
	}
}

// run runs cmd until it exits or ctx ends, and then ends what is left of its group.
func (r *runner) run(ctx context.Context, cmd *exec.Cmd, started func(group int)) error {
	// A file rather than a pipe, which a child that left the group could hold open.
	output := r.output
	if output == nil {
		var err error
		if output, err = os.CreateTemp("", "berth-output"); err != nil {
			return fmt.Errorf("making a file for the output: %w", err)
		}
		defer output.Close()
		_ = os.Remove(output.Name())
	}
	cmd.Stdout, cmd.Stderr = output, output
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread() // Pdeathsig comes when the starting thread ends.
	defer runtime.UnlockOSThread()
	if err := cmd.Start(); err != nil {
		return err
	}
	group := cmd.Process.Pid
	started(group)

	// The leader is reaped last. Until then no other group can get its number.
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		for errors.Is(unix.Waitid(unix.P_PID, group, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
			continue
		}
	}()
	select {
	case <-exited:
	case <-ctx.Done():
	}
	_ = syscall.Kill(-group, syscall.SIGTERM)
	var overstayed error
	for deadline := time.Now().Add(r.grace); overstayed == nil && len(members(group)) > 0; time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			overstayed = fmt.Errorf("it was killed %v after SIGTERM", r.grace)
		}
	}
	_ = syscall.Kill(-group, syscall.SIGKILL)
	_ = cmd.Process.Kill() // It may have left its group.
	<-exited

	err := cmp.Or(overstayed, cmd.Wait())
	if err != nil && r.output == nil {
		if line := lastLine(output); line != "" {
			return fmt.Errorf("%w, after printing %q", err, line)
		}
	}
	return err
}

func lastLine(f *os.File) string {
	const limit = 300
	size, _ := f.Seek(0, io.SeekEnd)
	tail := make([]byte, limit)
	n, _ := f.ReadAt(tail, max(0, size-limit))
	tail = bytes.TrimSpace(tail[:n])
	return string(tail[bytes.LastIndexByte(tail, '\n')+1:])
}

// members returns the folders in /proc of a group's living processes.
func members(group int) []string {
	var dirs []string
	entries, _ := os.ReadDir("/proc")
	for _, e := range entries {
		pid, err := strconv.Atoi(e.Name())
		if err != nil {
			continue
		}
		if g, err := syscall.Getpgid(pid); err != nil || g != group {
			continue
		}
		// The state follows the name, which is in brackets and may hold anything.
		dir := filepath.Join("/proc", e.Name())
		stat, err := os.ReadFile(filepath.Join(dir, "stat"))
		if err == nil && !bytes.HasPrefix(stat[bytes.LastIndexByte(stat, ')')+1:], []byte(" Z")) {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

// usage counts over the group of the latest instance, which is the one that runs.
func (r *runner) usage(context.Context) (map[string]int, error) {
	counts := map[string]int{}
	for _, dir := range members(int(r.newest.Load())) {
		for kind, folder := range map[string]string{"descriptors": "fd", "threads": "task"} {
			entries, err := os.ReadDir(filepath.Join(dir, folder))
			if _, alive := os.Stat(filepath.Join(dir, "exe")); err != nil && !errors.Is(alive, os.ErrNotExist) {
				return nil, err
			}
			counts[kind] += len(entries)
		}
	}
	if len(counts) == 0 {
		return nil, errors.New("/proc shows no process of the plugin")
	}
	return counts, nil
}
