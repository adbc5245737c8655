package podresources_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/berth/berth/framework/kubelettest"
	"github.com/berth/berth/framework/podresources"
)

// On a node the client is podresources.New(""). Here a stand-in plays the kubelet.
func ExampleClient_List() {
	must := func(err error) {
		if err != nil {
			log.Panic(err)
		}
	}
	dir, err := os.MkdirTemp("", "example")
	must(err)
	defer os.RemoveAll(dir)
	socket := filepath.Join(dir, "pods/kubelet.sock")
	kubelet, err := kubelettest.Start(kubelettest.Config{PluginDir: dir, PodResourcesSocket: socket})
	must(err)
	defer kubelet.Stop()
	_, err = kubelet.Admit(context.Background(), kubelettest.Pod{Namespace: "default", Name: "web", Containers: []kubelettest.Container{{Name: "main"}}})
	must(err)

	client := podresources.New(socket)
	defer client.Close()
	snapshot, err := client.List(context.Background())
	must(err) // A plugin would keep what it knew before.
	for _, pod := range snapshot.Pods {
		for _, container := range pod.Containers {
			fmt.Printf("%s/%s, container %s: %d devices\n", pod.Namespace, pod.Name, container.Name, len(container.Devices["example.com/accel"]))
		}
	}
	// Output: default/web, container main: 0 devices
}
