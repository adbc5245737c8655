package framework_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	logtest "github.com/sirupsen/logrus/hooks/test"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
)

func TestSecondInstanceWaitsThroughKubeletRestarts(t *testing.T) {
	n := newNode(t)
	first := n.run(newVendor(devices(accel, 1)))
	l := n.await(accel, 1)
	n.run(newVendor(devices(accel, 2))).awaitLog("another instance")
	for range 20 {
		check(t, n.Restart())
		if l = n.awaitNext(l); len(l.Devices) != 1 {
			t.Fatal("the second instance registered")
		}
	}
	n.staysAt(21)
	check(t, first.stop())
	n.await(accel, 2)
	n.noOverlaps()
}

func TestLockIsTakenAgainInARecreatedFolder(t *testing.T) {
	n := newNode(t)
	n.run(newVendor(devices(accel, 1)))
	n.await(accel, 1)
	n.Stop()
	eventually(t, "the folder to go", func() bool { return os.RemoveAll(n.cfg.PluginDir) == nil })
	n.startKubelet(kubelettest.V134)
	n.await(accel, 1)

	n.Stop() // With no live socket, only the lock can keep the second one out.
	eventually(t, "the socket to go", func() bool { return !exists(n.Registrations()[0].Socket) })
	n.run(newVendor(devices(accel, 2))).awaitLog("another instance")
}

func TestUnusableLockDoesNotStopServing(t *testing.T) {
	n := newNode(t)
	check(t, os.WriteFile(n.path("berth-locks"), nil, 0o600))
	first := n.run(newVendor(devices(accel, 1)))
	n.await(accel, 1)
	first.awaitLog("without the lock")
	n.run(newVendor(devices(accel, 2))).awaitLog("another instance")
	n.staysAt(1)
}

func TestWaitsForAnOlderPluginToExit(t *testing.T) {
	n := newNode(t)
	n.cfg = n.cfg.With(framework.Timing{Comeback: time.Hour})
	kill := n.listen("Legacy.sock")
	r := devices(accel, 1)
	r.Socket = "Legacy"
	n.run(newVendor(r, devices(other, 1))).awaitLog("older plugin is serving")
	n.await(other, 1)
	n.staysAt(1)
	kill()
	n.await(accel, 1)
}

func TestOlderPluginMayReturnAfterAKubeletRestart(t *testing.T) {
	n := newNode(t)
	n.cfg = n.cfg.With(framework.Timing{Comeback: time.Hour})
	n.listen("accel.sock")
	n.run(newVendor(devices(accel, 1))).awaitLog("older plugin is serving")
	check(t, n.Restart())
	n.staysAt(0)
	kill := n.listen("accel.sock")
	n.staysAt(0)
	kill()
	n.await(accel, 1)
}

func TestTakesOverIfTheOlderPluginDoesNotReturn(t *testing.T) {
	n := newNode(t)
	const comeback = 500 * time.Millisecond
	n.cfg = n.cfg.With(framework.Timing{Comeback: comeback})
	n.listen("accel.sock")
	n.run(newVendor(devices(accel, 1))).awaitLog("older plugin is serving")
	restart := time.Now()
	check(t, n.Restart())
	if waited := n.await(accel, 1).At.Sub(restart); waited < comeback {
		t.Errorf("took over after only %v", waited)
	}
}

func TestStepsAsideWhenAnOlderPluginAppears(t *testing.T) {
	n := newNode(t)
	n.run(newVendor(devices(accel, 1)))
	l := n.await(accel, 1)
	kill := n.listen("accel.sock")
	check(t, n.AwaitGone(n.ctx, accel))
	n.staysAt(1)
	kill()
	n.awaitNext(l)
}

func TestAwaitTurn(t *testing.T) {
	n := emptyNode(t)
	n.cfg = n.cfg.With(framework.Timing{Comeback: time.Hour})
	log, logs := logtest.NewNullLogger()
	n.cfg.Log = log
	check(t, framework.AwaitTurn(n.ctx, n.cfg, "*")) // There is no folder.

	n.startKubelet(kubelettest.V134)
	n.run(newVendor(devices(accel, 1)))
	n.await(accel, 1)
	n.listen("Chip-dead.sock")()
	check(t, framework.AwaitTurn(n.ctx, n.cfg, "*")) // None of these is a rival.
	kill := n.listen("Chip-2c.sock")
	check(t, framework.AwaitTurn(n.ctx, n.cfg, "Chip", "Card*"))
	if err := framework.AwaitTurn(n.ctx, n.cfg, "["); !errors.Is(err, filepath.ErrBadPattern) {
		t.Errorf("a bad pattern gave %v", err)
	}
	brief, cancel := context.WithTimeout(n.ctx, 10*time.Millisecond)
	defer cancel()
	if err := framework.AwaitTurn(brief, n.cfg, "Chip*"); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("with a rival there, got %v", err)
	}

	logs.Reset()
	done := make(chan error, 1)
	go func() { done <- framework.AwaitTurn(n.ctx, n.cfg, "Card*", "Chip*") }()
	stillWaits := func(when string) {
		select {
		case err := <-done:
			t.Fatalf("returned %v %s", err, when)
		case <-time.After(quiet):
		}
	}
	eventually(t, "the wait to begin", func() bool { return logs.LastEntry() != nil })
	n.Stop()
	kill()
	stillWaits("while the kubelet was down")
	check(t, n.Restart())
	stillWaits("right after the restart")
	kill = n.listen("Chip-2c.sock")
	stillWaits("with the rival back")
	kill()
	check(t, <-done)
}
