package health

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func script(t *testing.T, body string) *HCCNTool {
	path := filepath.Join(t.TempDir(), "hccn tool")
	must(t, os.WriteFile(path, []byte("#!/bin/sh\n"+body+"\n"), 0o700))
	return &HCCNTool{Path: path, Timeout: time.Minute}
}

func TestLinkState(t *testing.T) {
	t.Setenv("SECRET", "x")
	t.Setenv("LD_LIBRARY_PATH", "/driver")
	for _, row := range []struct {
		name, body string
		want       LinkState
		cause      string
	}{
		{"up", `[ "$*" = "-i 7 -link -g" ] && echo "link status: UP"`, LinkUp, ""},
		{"down among other lines", `printf 'warning\nlink status: DOWN \r\n'`, LinkDown, ""},
		{"minimal environment", `[ "$SECRET$LD_LIBRARY_PATH" = /driver ] && echo "link status: UP"`, LinkUp, ""},
		{"failure", `echo "link status: DOWN"; exit 3`, LinkUnknown, "exit status 3"},
		{"complaint", `echo "no permission" >&2; exit 1`, LinkUnknown, "no permission"},
		{"silence", ``, LinkUnknown, "no clear link status"},
		{"another word", `echo "link status: DOWNGRADED"`, LinkUnknown, "DOWNGRADED"},
		{"two answers", `echo "link status: UP"; echo "link status: DOWN"`, LinkUnknown, "no clear link status"},
		{"endless output", `yes "link status: DOWN"`, LinkUnknown, "more than 4096 bytes"},
	} {
		t.Run(row.name, func(t *testing.T) {
			got, err := script(t, row.body).Link(t.Context(), 7)
			equal(t, "state", got, row.want)
			equal(t, "failed", err != nil, row.cause != "")
			if err != nil {
				mentions(t, []string{err.Error()}, "chip 7", row.cause)
			}
		})
	}
}

func TestMissingToolIsUnknown(t *testing.T) {
	tool := HCCNTool{Path: filepath.Join(t.TempDir(), "absent")}
	for range 2 {
		if got, err := tool.Link(t.Context(), 0); got != LinkUnknown || !errors.Is(err, os.ErrNotExist) {
			t.Fatalf("got %q, %v", got, err)
		}
	}
}

func TestHangingToolTimesOut(t *testing.T) {
	tool := script(t, `echo "link status: DOWN"; sleep 600`)
	tool.Timeout = 100 * time.Millisecond
	if got, err := tool.Link(t.Context(), 0); got != LinkUnknown || !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("got %q, %v", got, err)
	}
}

func TestHangingToolIsNotDoubledAndDiesWithItsChildren(t *testing.T) {
	tool := script(t, `sleep 600 > "$0.pipe" & wait`)
	must(t, syscall.Mkfifo(tool.Path+".pipe", 0o600))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	done := make(chan error, 1)
	go func() {
		_, err := tool.Link(ctx, 0)
		done <- err
	}()
	pipe, err := os.Open(tool.Path + ".pipe")
	must(t, err)
	defer pipe.Close()

	if _, err = tool.Link(ctx, 0); err == nil {
		t.Fatal("a second run succeeded")
	}
	mentions(t, []string{err.Error()}, "has not exited")
	cancel()
	equal(t, "cancelled", errors.Is(<-done, context.Canceled), true)
	// The pipe ends when the child that holds it does.
	must(t, pipe.SetReadDeadline(time.Now().Add(time.Minute)))
	_, err = io.ReadAll(pipe)
	must(t, err)
}
