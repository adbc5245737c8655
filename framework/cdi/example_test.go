package cdi_test

import (
	"fmt"
	"os"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/cdi"
)

func Example() {
	dir, err := os.MkdirTemp("", "cdi") // A plugin uses /var/run/cdi.
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)

	const kind = "example.com/accel"
	file, err := cdi.NewFile(dir, kind)
	if err != nil {
		panic(err)
	}
	spec := cdi.Spec{
		Common: cdi.Edits{Mounts: []framework.Mount{{HostPath: "/opt/accel/lib", ReadOnly: true}}},
		Devices: map[cdi.DeviceName]cdi.Edits{
			"0": {DeviceNodes: []framework.DeviceNode{{HostPath: "/dev/accel/accel0"}}},
		},
	}
	fmt.Println(file.Write(spec))
	fmt.Println(file.Write(spec))

	allocation := framework.Allocation{CDIDevices: []framework.CDIName{cdi.Name(kind, "0")}}
	fmt.Println(allocation.CDIDevices)
	// Output:
	// true <nil>
	// false <nil>
	// [example.com/accel=0]
}
