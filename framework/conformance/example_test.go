package conformance_test

import (
	"context"
	"fmt"
	"log"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/conformance"
)

// dongle is a Strategy with one device that never fails.
type dongle struct{}

func (dongle) Watch(ctx context.Context, publish func([]framework.Resource)) error {
	publish([]framework.Resource{{Name: "example.com/dongle", Devices: []framework.Device{{ID: "dongle0", Healthy: true}}}})
	<-ctx.Done()
	return nil
}

func (dongle) Allocate(context.Context, framework.Request) (framework.Allocation, error) {
	return framework.Allocation{DeviceNodes: []framework.DeviceNode{{HostPath: "/dev/dongle0"}}}, nil
}

// A test would pass the same Plugin to conformance.Run(t, plugin).
func Example() {
	plugin := conformance.Plugin{
		Start: func(ctx context.Context, dirs conformance.Dirs) error {
			return framework.Run(ctx, dongle{}, framework.Config{PluginDir: dirs.PluginDir})
		},
	}
	err := conformance.Check(context.Background(), plugin, func(r conformance.Result) {
		if r.Status != conformance.Pass {
			fmt.Printf("%s %s: %s\n", r.Status, r.Name, r.Detail)
		}
	})
	if err != nil {
		log.Panic(err)
	}
	// Output:
	// skip preferred-allocation: example.com/dongle does not offer preferred allocation
	// skip health: there are no hooks to raise and clear a fault
	// skip slow-reader: there are no hooks to raise and clear a fault
	// skip standing-fault: there are no hooks to raise and clear a fault
}
