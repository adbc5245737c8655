package topology_test

import (
	"context"
	"fmt"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/topology"
)

// Keep a container within one ring if possible, and otherwise use up the
// emptier ring.
func Example() {
	rings := []topology.Group{{"a0", "a1", "a2", "a3"}, {"b0", "b1", "b2", "b3"}}
	var preferrer framework.Preferrer = topology.First(topology.OneGroup(rings, nil), topology.Drain(rings))

	free := []framework.DeviceID{"a0", "a1", "a2", "a3", "b1", "b2", "b3"}
	for _, size := range []int{2, 4, 5} {
		ids, _ := preferrer.Prefer(context.Background(), framework.PreferenceRequest{Available: free, Size: size})
		fmt.Println(ids)
	}
	// Output:
	// [b1 b2]
	// [a0 a1 a2 a3]
	// [a0 a1 b1 b2 b3]
}

// Pair each device with its peer on the other board.
func ExampleWholeGroups() {
	policy := topology.WholeGroups([]topology.Group{{"a0", "b0"}, {"a1", "b1"}, {"a2", "b2"}})
	fmt.Println(policy(framework.PreferenceRequest{Available: []framework.DeviceID{"a0", "a1", "a2", "b1", "b2"}, Size: 4}))
	// Output: [a1 b1 a2 b2]
}

func ExampleSpread() {
	chips := []topology.Group{{"a-0", "a-1"}, {"b-0", "b-1"}}
	r := framework.PreferenceRequest{Available: []framework.DeviceID{"a-0", "a-1", "b-0", "b-1"}, Size: 2}
	fmt.Println(topology.Spread(chips)(r), topology.Pack(chips)(r))
	// Output: [a-0 b-0] [a-0 a-1]
}
