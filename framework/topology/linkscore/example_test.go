package linkscore_test

import (
	"fmt"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/topology"
	"github.com/berth/berth/framework/topology/linkscore"
)

func ExampleNew() {
	devices := []framework.DeviceID{"a", "b", "c", "d"}
	bridge := map[framework.DeviceID]framework.DeviceID{"a": "c", "c": "a", "b": "d", "d": "b"}
	scored := linkscore.New(devices, func(a, b framework.DeviceID) linkscore.Link {
		if bridge[a] == b {
			return linkscore.Fabric
		}
		return linkscore.HostBridge
	})
	policy := topology.First(scored, topology.Lowest(devices))
	fmt.Println(policy(framework.PreferenceRequest{Available: devices, Size: 2}))
	// Output: [a c]
}
