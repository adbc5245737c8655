// Package skeleton is a complete device plugin, meant to be copied.
package skeleton

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/berth/berth/framework"
)

// Strategy serves each device node that matches a pattern as one device. The
// node's path is its ID, which therefore survives restarts.
type Strategy struct {
	Resource framework.ResourceName
	Glob     string        // an absolute [filepath.Match] pattern, whose folder may come late
	Interval time.Duration // between looks at the nodes; above zero
}

// Watch implements [framework.Strategy]. A node that vanishes stays listed as
// unhealthy, so that the capacity in Kubernetes shows what is missing.
func (s Strategy) Watch(ctx context.Context, publish func([]framework.Resource)) error {
	if !filepath.IsAbs(s.Glob) || s.Interval <= 0 {
		return fmt.Errorf("need an absolute pattern and an interval above zero, but got %q and %v", s.Glob, s.Interval)
	}
	seen := map[string]bool{}
	for {
		paths, err := filepath.Glob(s.Glob)
		if err != nil {
			return fmt.Errorf("matching %q: %w", s.Glob, err)
		}
		for _, path := range paths {
			if check(path) == nil {
				seen[path] = true
			}
		}
		resource := framework.Resource{Name: s.Resource}
		for _, path := range slices.Sorted(maps.Keys(seen)) {
			device := framework.Device{ID: framework.DeviceID(path), Healthy: true}
			if err := check(path); err != nil {
				device.Healthy, device.Reason = false, err.Error()
			}
			resource.Devices = append(resource.Devices, device)
		}
		publish([]framework.Resource{resource}) // Only a change reaches the kubelet.
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(s.Interval):
		}
	}
}

// Allocate implements [framework.Strategy]. The container gets the nodes at
// their paths on the host.
func (Strategy) Allocate(_ context.Context, r framework.Request) (framework.Allocation, error) {
	var a framework.Allocation
	for _, id := range r.IDs {
		if err := check(string(id)); err != nil {
			return framework.Allocation{}, fmt.Errorf("the device has failed: %w", err)
		}
		a.DeviceNodes = append(a.DeviceNodes, framework.DeviceNode{HostPath: string(id)})
	}
	return a, nil
}

// check says why a device cannot be used. Ask your driver here.
func check(path string) error {
	info, err := os.Stat(path)
	if err == nil && info.Mode()&os.ModeDevice == 0 {
		return fmt.Errorf("%s is no device node", path)
	}
	return err
}
