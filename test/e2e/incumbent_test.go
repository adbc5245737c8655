//go:build e2e

package e2e

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
)

// incumbent stands in for one server of MindCluster's plugin. It has that
// plugin's socket and leaves its records, but a test decides what a pod gets.
type incumbent struct {
	pluginapi.UnimplementedDevicePluginServer
	lab      *lab
	resource string
	devices  []*pluginapi.Device
	// next has the host's device nodes for the next Allocate.
	next chan []string
	// leave ends the server.
	leave func()
}

func (l *lab) startIncumbent(resource string, healthy, unhealthy []string) *incumbent {
	l.t.Helper()
	p := &incumbent{lab: l, resource: resource, next: make(chan []string, 1)}
	for _, id := range healthy {
		p.devices = append(p.devices, &pluginapi.Device{ID: id, Health: pluginapi.Healthy})
	}
	for _, id := range unhealthy {
		p.devices = append(p.devices, &pluginapi.Device{ID: id, Health: pluginapi.Unhealthy})
	}

	socket := path.Base(resource) + ".sock"
	listener, err := net.Listen("unix", l.file(path.Join(pluginDir, socket)))
	l.must(err)
	// It leaves its socket behind, as a killed process would.
	listener.(*net.UnixListener).SetUnlinkOnClose(false)
	server := grpc.NewServer()
	pluginapi.RegisterDevicePluginServer(server, p)
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) })
	p.leave = func() {
		server.Stop()
		serving.Wait()
	}
	l.t.Cleanup(p.leave)

	conn, err := grpc.NewClient("unix://"+l.file(pluginapi.KubeletSocket), grpc.WithTransportCredentials(insecure.NewCredentials()))
	l.must(err)
	defer conn.Close()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	_, err = pluginapi.NewRegistrationClient(conn).Register(ctx, &pluginapi.RegisterRequest{Version: pluginapi.Version, Endpoint: socket, ResourceName: resource})
	l.must(err)
	l.awaitAllocatable(corev1.ResourceName(resource), len(healthy))
	return p
}

func (*incumbent) GetDevicePluginOptions(context.Context, *pluginapi.Empty) (*pluginapi.DevicePluginOptions, error) {
	return &pluginapi.DevicePluginOptions{}, nil
}

func (p *incumbent) ListAndWatch(_ *pluginapi.Empty, stream pluginapi.DevicePlugin_ListAndWatchServer) error {
	err := stream.Send(&pluginapi.ListAndWatchResponse{Devices: p.devices})
	<-stream.Context().Done()
	return err
}

func (p *incumbent) Allocate(context.Context, *pluginapi.AllocateRequest) (*pluginapi.AllocateResponse, error) {
	select {
	case nodes := <-p.next:
		var answer pluginapi.ContainerAllocateResponse
		for _, name := range slices.Concat(managementNodes(), nodes) {
			answer.Devices = append(answer.Devices, &pluginapi.DeviceSpec{
				HostPath: "/dev/" + name, ContainerPath: "/dev/" + strings.TrimPrefix(name, "v"), Permissions: "rw",
			})
		}
		return &pluginapi.AllocateResponse{ContainerResponses: []*pluginapi.ContainerAllocateResponse{&answer}}, nil
	default:
		return nil, errors.New("not get valid pod")
	}
}

// runPod runs a pod with the given device nodes. Unless booking is empty, Volcano
// has placed the pod, and it is annotated with its real devices.
func (p *incumbent) runPod(name string, count int, booking, devices string, nodes ...string) *corev1.Pod {
	l := p.lab
	l.t.Helper()
	pod := newPod(name, corev1.ResourceName(p.resource), count)
	p.next <- nodes
	if booking == "" {
		l.start(pod)
		return pod
	}
	l.bind(l.book(pod, p.resource, booking))
	l.awaitRunning(pod)
	l.annotate(pathOf(pod), map[string]string{"predicate-time": "18446744073709551615", realChips: devices, "huawei.com/kltDev": l.kubeletIDs(pod)})
	return l.current(pod)
}

// separationReason is why MindCluster's plugin has separated a chip.
func separationReason(chip string) string {
	return fmt.Sprintf(`{%q:[{"upgrade_time":1700000002000,"fault_code":"80c98008","fault_level":"ManuallySeparateNPU","upgrade_type":"FaultFrequency"}]}`, chip)
}

// publishAsIncumbent creates the device info of a node with one separated chip.
func (l *lab) publishAsIncumbent(resource, free, separated string) {
	l.t.Helper()
	lists, err := json.Marshal(map[string]string{resource: free, resource + "-Unhealthy": separated, resource + "-Fault": fmt.Sprintf(
		`[{"fault_type":"CardUnhealthy","npu_name":%q,"large_model_fault_level":%[2]q,"fault_level":%[2]q,"fault_handling":%[2]q,`+
			`"fault_code":"80C98008","fault_time_and_level_map":{"80C98008":{"fault_time":1700000002000,"fault_level":%[2]q}}}]`,
		separated, "ManuallySeparateNPU")})
	l.must(err)
	info := fmt.Appendf(nil, `{"DeviceList":%s,"UpdateTime":%d}`, lists, time.Now().Unix())
	published := corev1.ConfigMap{Data: map[string]string{
		"DeviceInfoCfg":       fmt.Sprintf(`{"DeviceInfo":%s,"SuperPodID":-2,"ServerIndex":-2,"CheckCode":"%x"}`, info, sha256.Sum256(info)),
		"ManuallySeparateNPU": separated, "UpgradeFaultReason": separationReason(separated),
	}}
	published.Name, published.Labels = deviceInfoName, map[string]string{"mx-consumer-cim": "true"}
	l.send(http.MethodPost, system+"/configmaps", published)
}
