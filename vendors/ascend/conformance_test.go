package ascend

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/conformance"
	"github.com/berth/berth/framework/kubelettest"
)

func TestEveryStrategyConforms(t *testing.T) {
	t.Parallel()
	const vnpus = res310P + "-2c"
	for name, tc := range map[string]struct {
		profile  string
		resource framework.ResourceName
		set      func(*rig)
		// book gives Volcano's annotations for a pod that asks for so many.
		book func(size int) annotations
	}{
		"whole chips": {"910B", res910, func(*rig) {}, nil},
		"replicas":    {"310P", res310P, func(r *rig) { r.opts.Shares = 3 }, nil},
		"preset vNPUs": {"310P", vnpus, func(r *rig) {
			for chip := range ascend.PhysicalID(4) {
				r.chips.AddVNPU(chip, "vir02")
			}
		}, nil},
		"Volcano": {"910B", res910, func(*rig) {}, func(size int) annotations { return booking(1, []int{7, 6}[:size]...) }},
		"dynamic vNPUs": {"310P", resCores, func(r *rig) { r.opts.DynamicVNPU = true }, func(size int) annotations {
			return cores(fmt.Sprint("3-vir0", size))
		}},
		"soft share": {"910B", res910, func(r *rig) {
			r.opts.Shares, r.opts.SoftShareDir = 100, "/share"
			must(t, errors.Join(os.MkdirAll(r.path("host/etc/enpu"), 0o755), os.MkdirAll(r.path("host/share"), 0o755)))
		}, func(size int) annotations { return quota(7, size, 1024) }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, tc.profile)
			r.opts.Period = 200 * time.Millisecond
			if tc.book != nil {
				r.withVolcano()
			}
			tc.set(r)
			// The suite faults the first healthy ID, which is on the first chip.
			plugin := conformance.Plugin{
				Resources: []framework.ResourceName{tc.resource},
				Start: func(ctx context.Context, dirs conformance.Dirs) error {
					driver, opts := r.chips.Attach(), r.opts
					opts.PluginDir, opts.PodResourcesSocket = dirs.PluginDir, dirs.PodResourcesSocket
					return errors.Join(Run(ctx, driver, opts), driver.Close())
				},
				RaiseFault: func(context.Context, framework.ResourceName, framework.DeviceID) error {
					r.raise(0, codeSeparate)
					return nil
				},
				ClearFault: func(context.Context, framework.ResourceName, framework.DeviceID) error {
					r.chips.Clear(0, codeSeparate)
					return nil
				},
				BeforePod: func(_ context.Context, p *kubelettest.Pod) error {
					size := &p.Containers[0].Requests[0].Count
					if tc.resource == vnpus {
						*size = 1
					}
					if tc.book != nil {
						*p = r.bind(p.Name, tc.book(*size), p.Containers...).Pod
					}
					return nil
				},
				AfterPod: func(_ context.Context, p kubelettest.Pod) error {
					if r.api != nil {
						r.api.Delete(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: p.Namespace, Name: p.Name}})
					}
					return nil
				},
			}
			conformance.Run(t, plugin)
		})
	}
}
