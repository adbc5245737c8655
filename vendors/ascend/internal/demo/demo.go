// Package demo takes a plugin through a day on a node, in a fraction of a second.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
)

const (
	resource framework.ResourceName = "huawei.com/Ascend910"
	chips                           = 8
	faulty   ascend.PhysicalID      = 6
	code     ascend.FaultCode       = 0x80E18402
)

// Dirs are where the plugin finds its node.
type Dirs struct{ Root, Plugins, PodResources string }

// Show runs plugin, which must serve until its context ends, and narrates to w.
func Show(ctx context.Context, w io.Writer, plugin func(context.Context, ascend.Driver, Dirs) error) error {
	root, err := os.MkdirTemp("", "berth-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(root)
	dirs := Dirs{root, filepath.Join(root, "plugins"), filepath.Join(root, "pods", "kubelet.sock")}
	if err := errors.Join(os.Mkdir(filepath.Join(root, "dev"), 0o700), os.WriteFile(filepath.Join(root, "dev", "davinci_manager"), nil, 0o600)); err != nil {
		return err
	}
	node, err := sim.New("910B")
	if err != nil {
		return err
	}
	defer node.Close()
	kubelet, err := kubelettest.Start(kubelettest.Config{PluginDir: dirs.Plugins, PodResourcesSocket: dirs.PodResources})
	if err != nil {
		return err
	}
	defer kubelet.Stop()

	fmt.Fprintf(w, "The real plugin, on a simulated node with %d Ascend 910B chips, against a kubelet stand-in.\n\n", chips)
	ctx, stop := context.WithTimeout(ctx, time.Minute)
	defer stop()
	exited, started := make(chan error, 1), time.Now()
	go func() {
		exited <- plugin(ctx, node, dirs)
		stop()
	}()
	err = show{ctx, w, node, kubelet}.run(started)
	stop()
	return errors.Join(<-exited, err)
}

type show struct {
	ctx     context.Context
	w       io.Writer
	node    *sim.Driver
	kubelet *kubelettest.Kubelet
}

func (s show) run(started time.Time) error {
	if err := s.await("Registration", started, chips, "the plugin starts"); err != nil {
		return err
	}

	pod := kubelettest.NewPod("train", resource, 2)
	pod.Containers = append(pod.Containers, kubelettest.Container{Name: "warm-up", Kind: kubelettest.Init, Requests: pod.Containers[0].Requests})
	asked := time.Now()
	grants, err := s.kubelet.Admit(s.ctx, pod)
	if err != nil {
		return fmt.Errorf("admitting a pod: %w", err)
	}
	var nodes []string
	for _, node := range grants[0].Allocation.DeviceNodes {
		nodes = append(nodes, node.ContainerPath)
	}
	s.say("Allocation", time.Since(asked), "a pod with an init container asks for 2 chips, and gets "+strings.Join(nodes, " "))

	raised := time.Now()
	s.node.Raise(faulty, sim.Fault{Code: code, Severity: ascend.SeverityCritical})
	if err := s.await("Fault", raised, chips-1, fmt.Sprintf("chip %d raises %v", faulty, code)); err != nil {
		return err
	}
	cleared := time.Now()
	s.node.Clear(faulty, code)
	if err := s.await("Recovery", cleared, chips, "the driver confirms that it is over"); err != nil {
		return err
	}

	if err := s.kubelet.Restart(); err != nil {
		return err
	}
	if err := s.await("Kubelet restart", s.kubelet.AcceptingSince(), chips, "the plugin registers again"); err != nil {
		return err
	}
	if killed := s.kubelet.Readmit(); len(killed) > 0 {
		return fmt.Errorf("the kubelet restart killed a pod: %w", killed[0].Err)
	}
	fmt.Fprintln(s.w, "\nThe pod was admitted again and is still running.")
	return nil
}

// await waits for a list with so many healthy chips.
func (s show) await(step string, since time.Time, healthy int, what string) error {
	list, err := s.kubelet.AwaitList(s.ctx, resource, func(l kubelettest.List) bool { return len(l.Healthy()) == healthy })
	if err != nil {
		return fmt.Errorf("%s: %w", step, err)
	}
	s.say(step, list.At.Sub(since), fmt.Sprintf("%s; the kubelet has %d of %d %s healthy", what, len(list.Healthy()), len(list.Devices), resource))
	return nil
}

func (s show) say(step string, took time.Duration, what string) {
	fmt.Fprintf(s.w, "%-16s %6.2f ms  %s\n", step, took.Seconds()*1000, what)
}
