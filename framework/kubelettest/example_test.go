package kubelettest_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
)

// dongle stands for the Strategy under test.
type dongle struct{}

func (dongle) Watch(ctx context.Context, publish func([]framework.Resource)) error {
	publish([]framework.Resource{{Name: "example.com/dongle", Devices: []framework.Device{{ID: "dongle0", Healthy: true}}}})
	<-ctx.Done()
	return nil
}

func (dongle) Allocate(_ context.Context, r framework.Request) (framework.Allocation, error) {
	return framework.Allocation{Env: map[string]string{"DONGLE": string(r.IDs[0])}}, nil
}

// The only device is free for a second pod once the first has gone.
func Example() {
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
	ctx, stop := context.WithTimeout(context.Background(), time.Minute)
	done := make(chan error)
	go func() { done <- framework.Run(ctx, dongle{}, framework.Config{PluginDir: dir}) }()
	_, err = kubelet.AwaitList(ctx, "example.com/dongle", nil)
	must(err)

	first := kubelettest.NewPod("first", "example.com/dongle", 1)
	_, err = kubelet.Admit(ctx, first)
	must(err)
	_, err = kubelet.Admit(ctx, kubelettest.NewPod("early", "example.com/dongle", 1))
	fmt.Println("refused:", err != nil)

	must(kubelet.Remove(first))
	grants, err := kubelet.Admit(ctx, kubelettest.NewPod("second", "example.com/dongle", 1))
	must(err)
	fmt.Println(grants[0].Allocation.Env)

	stop()
	must(<-done)
	// Output:
	// refused: true
	// map[DONGLE:dongle0]
}
