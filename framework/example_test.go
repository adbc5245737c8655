package framework_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
)

// dongle is a Strategy with one device that never fails.
type dongle struct{}

func (dongle) Watch(ctx context.Context, publish func([]framework.Resource)) error {
	publish([]framework.Resource{{
		Name:    "example.com/dongle",
		Devices: []framework.Device{{ID: "dongle0", Healthy: true}},
	}})
	<-ctx.Done()
	return nil
}

func (dongle) Allocate(_ context.Context, r framework.Request) (framework.Allocation, error) {
	var a framework.Allocation
	for _, id := range r.IDs {
		a.DeviceNodes = append(a.DeviceNodes, framework.DeviceNode{HostPath: "/dev/" + string(id)})
	}
	return a, nil
}

// On a node, main needs only framework.Run(ctx, dongle{}, framework.Config{}).
// Here a stand-in plays the kubelet and admits a pod.
func ExampleRun() {
	must := func(err error) {
		if err != nil {
			log.Panic(err)
		}
	}
	dir, err := os.MkdirTemp("", "example")
	must(err)
	defer os.RemoveAll(dir)
	kubelet, err := kubelettest.Start(kubelettest.Config{PluginDir: dir})
	must(err)
	defer kubelet.Stop()

	ctx, stop := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- framework.Run(ctx, dongle{}, framework.Config{PluginDir: dir}) }()

	_, err = kubelet.AwaitList(ctx, "example.com/dongle", nil)
	must(err)
	grants, err := kubelet.Admit(ctx, kubelettest.NewPod("job", "example.com/dongle", 1))
	must(err)
	fmt.Println(grants[0].Allocation.DeviceNodes)

	stop()
	must(<-done)
	// Output: [{/dev/dongle0 /dev/dongle0 rw}]
}
