package health

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/berth/berth/ascend"
)

// HCCNToolPath is where the driver installs hccn_tool.
const HCCNToolPath = "/usr/local/Ascend/driver/tools/hccn_tool"

const (
	maxToolOutput = 4096
	// exitGrace is how long a killed tool is waited for.
	exitGrace = 2 * time.Second
)

// LinkState is the state of a chip's RoCE link.
type LinkState string

// The link states.
const (
	LinkUnknown LinkState = ""
	LinkUp      LinkState = "UP"
	LinkDown    LinkState = "DOWN"
)

// HCCNTool asks the driver's hccn_tool about links. Unlike the rest of the
// package it blocks, and is safe for concurrent use. It must not be copied.
type HCCNTool struct {
	// Path is the program, usually [HCCNToolPath].
	Path string
	// Timeout bounds one run. Zero means 10 s.
	Timeout time.Duration

	running sync.Map
}

// Link gives a chip's link state, or [LinkUnknown] and the reason. When ctx or
// the timeout ends, the tool is killed with its children. One that is stuck in
// the kernel cannot be: Link returns anyway, and starts no other for that chip
// until it has exited.
func (t *HCCNTool) Link(ctx context.Context, id ascend.PhysicalID) (LinkState, error) {
	output, err := t.run(ctx, id)
	if err != nil {
		return LinkUnknown, fmt.Errorf("asking hccn_tool for the link of chip %d: %w", id, err)
	}
	state := parseLink(output)
	if state == LinkUnknown {
		return state, fmt.Errorf("hccn_tool gave no clear link status for chip %d: %.200q", id, output)
	}
	return state, nil
}

var linkStatus = regexp.MustCompile(`(?m)^\s*link status:[ \t]*(UP|DOWN)\s*$`)

// parseLink believes only an output with exactly one answer.
func parseLink(output []byte) LinkState {
	if answers := linkStatus.FindAllSubmatch(output, 2); len(answers) == 1 {
		return LinkState(answers[0][1])
	}
	return LinkUnknown
}

func (t *HCCNTool) run(ctx context.Context, id ascend.PhysicalID) ([]byte, error) {
	if _, busy := t.running.LoadOrStore(id, true); busy {
		return nil, fmt.Errorf("an earlier run of %s has not exited", t.Path)
	}
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(t.Timeout, 10*time.Second))
	defer cancel()
	cmd := exec.CommandContext(ctx, t.Path, "-i", strconv.Itoa(int(id)), "-link", "-g")
	cmd.Env = []string{}
	for _, name := range []string{"PATH", "LD_LIBRARY_PATH"} {
		if value, ok := os.LookupEnv(name); ok {
			cmd.Env = append(cmd.Env, name+"="+value)
		}
	}
	output := &limitedOutput{full: cancel}
	cmd.Stdout, cmd.Stderr = output, output
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = exitGrace / 2

	done := make(chan error, 1)
	go func() {
		err := cmd.Run()
		t.running.Delete(id)
		done <- err
	}()
	var err error
	select {
	case err = <-done:
	case <-ctx.Done():
		select {
		case <-done:
			err = ctx.Err()
		case <-time.After(exitGrace):
			return nil, fmt.Errorf("it does not exit when killed: %w", ctx.Err())
		}
	}
	switch {
	case output.overflowed:
		return nil, fmt.Errorf("it wrote more than %d bytes", maxToolOutput)
	case err != nil && len(output.data) > 0:
		return nil, fmt.Errorf("%w: %.200q", err, output.data)
	}
	return output.data, err
}

// limitedOutput calls full when it is given more than maxToolOutput bytes.
type limitedOutput struct {
	data       []byte
	overflowed bool
	full       func()
}

func (o *limitedOutput) Write(p []byte) (int, error) {
	if len(o.data)+len(p) > maxToolOutput {
		o.overflowed = true
		o.full()
	} else {
		o.data = append(o.data, p...)
	}
	return len(p), nil
}
