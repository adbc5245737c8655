package framework_test

import (
	"context"
	"net"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
)

// benchNode has a registered plugin, and no limit on its time.
func benchNode(b *testing.B) (*node, *vendor, kubelettest.List) {
	n, v := newNode(b), newVendor(devices(accel, 8))
	n.ctx = b.Context()
	n.run(v)
	return n, v, n.await(accel, 8)
}

func report(b *testing.B, name string, times []time.Duration) {
	slices.Sort(times)
	b.ReportMetric(float64(times[len(times)/2].Microseconds()), name+"median-µs")
	b.ReportMetric(float64(times[len(times)-1].Microseconds()), name+"worst-µs")
	b.ReportMetric(0, "ns/op")
}

// bare is a plugin that does nothing.
type bare struct {
	pluginapi.UnimplementedDevicePluginServer
}

func (bare) Allocate(context.Context, *pluginapi.AllocateRequest) (*pluginapi.AllocateResponse, error) {
	return &pluginapi.AllocateResponse{ContainerResponses: []*pluginapi.ContainerAllocateResponse{{}}}, nil
}

// BenchmarkAllocate calls the framework and a bare gRPC server in turn.
func BenchmarkAllocate(b *testing.B) {
	n, _, l := benchNode(b)
	listener, err := net.Listen("unix", n.path("bare.sock"))
	check(b, err)
	server := grpc.NewServer()
	pluginapi.RegisterDevicePluginServer(server, bare{})
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) })
	defer serving.Wait()
	defer server.Stop()

	req := &pluginapi.AllocateRequest{ContainerRequests: []*pluginapi.ContainerAllocateRequest{{DevicesIds: []string{"d3", "d1"}}}}
	timed := func(c pluginapi.DevicePluginClient) time.Duration {
		start := time.Now()
		_, err := c.Allocate(n.ctx, req)
		took := time.Since(start)
		check(b, err)
		return took
	}
	ours, _ := n.dial(n.socketOf(l))
	floor, _ := n.dial(n.path("bare.sock"))
	var ourTimes, floorTimes []time.Duration
	for b.Loop() {
		ourTimes, floorTimes = append(ourTimes, timed(ours)), append(floorTimes, timed(floor))
	}
	report(b, "", ourTimes)
	report(b, "bare-", floorTimes)
}

func BenchmarkPublishToKubelet(b *testing.B) {
	n, v, _ := benchNode(b)
	var times []time.Duration
	for b.Loop() {
		r := devices(accel, 7+len(times)%2)
		start := time.Now()
		v.publish(r)
		times = append(times, n.await(accel, len(r.Devices)).At.Sub(start))
	}
	report(b, "", times)
}

func BenchmarkNextListAfter(b *testing.B) {
	for name, upset := range map[string]func(n *node, socket string) (time.Time, error){
		"restart":        func(n *node, _ string) (time.Time, error) { err := n.Restart(); return n.AcceptingSince(), err },
		"closed stream":  func(n *node, _ string) (time.Time, error) { return time.Now(), n.CloseStream(accel) },
		"deleted socket": func(_ *node, socket string) (time.Time, error) { return time.Now(), os.Remove(socket) },
	} {
		b.Run(name, func(b *testing.B) {
			n, _, l := benchNode(b)
			var times []time.Duration
			for b.Loop() {
				start, err := upset(n, n.socketOf(l))
				check(b, err)
				l = n.awaitNext(l)
				times = append(times, l.At.Sub(start))
			}
			report(b, "", times)
		})
	}
}

func BenchmarkAwaitTurnWithNobodyThere(b *testing.B) {
	n, _, _ := benchNode(b)
	for b.Loop() {
		check(b, framework.AwaitTurn(n.ctx, n.cfg, "accel*"))
	}
}
