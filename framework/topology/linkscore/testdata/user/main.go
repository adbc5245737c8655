// Command user chooses by links. Given a library, it also uses that as NVML.
package main

import (
	"fmt"
	"os"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/topology/linkscore"
)

func main() {
	devices := []framework.DeviceID{"a", "b", "c"}
	policy := linkscore.New(devices, func(a, b framework.DeviceID) linkscore.Link {
		if a == "a" || b == "a" {
			return linkscore.AcrossNUMA
		}
		return linkscore.Fabric
	})
	fmt.Println(policy(framework.PreferenceRequest{Available: devices, Size: 2}))

	if len(os.Args) > 1 {
		lib := nvml.New(nvml.WithLibraryPath(os.Args[1]))
		fmt.Println(lib.Init())
		device, _ := lib.DeviceGetHandleByIndex(5)
		fmt.Println(device.GetMinorNumber())
	}
}
