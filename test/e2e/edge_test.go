//go:build e2e

package e2e

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/test/apitest"
)

// Only the plugin is cut off. The kubelet keeps its link, so that pods can be sent to it.
func TestEdgeNodeWorksOfflineAndCatchesUp(t *testing.T) {
	const kubeconfig = "/var/lib/berth-edge/kubeconfig"
	n := newNode(t, "910B")
	edge := apitest.NewEdge(apiServer, n.transport("system:serviceaccount:kube-system:ascend-device-plugin-sa"))
	edge.SetOnline(false)
	n.writeFile(kubeconfig, fmt.Sprintf(`{apiVersion: v1, kind: Config, current-context: edge,
		contexts: [{name: edge, context: {cluster: edge}}], clusters: [{name: edge, cluster: {server: %q}}]}`, n.serve(edge)))
	n.deploy(daemonSet{Flags: "--kubeconfig=" + kubeconfig, Mounts: []string{"/var/lib/berth-edge"}, Edge: true})

	n.awaitAllocatable(ascend910, 8)
	plugin := n.plugin()
	n.sim.Raise(0, critical())
	n.awaitAllocatable(ascend910, 7)
	first := newPod("first", ascend910, 2)
	n.start(first)
	firstChips := n.chipsOf(first, 2)
	n.expect("device info before the first contact", len(n.deviceInfo().data), 0)

	edge.SetOnline(true)
	n.awaitList(ascend910+"-Unhealthy", "Ascend910-0")
	n.awaitAnnotation(first, realChips, names("Ascend910", firstChips...))
	n.expect("chips in baseDeviceInfos", len(n.baseDeviceInfos()), 8)

	edge.SetOnline(false)
	faulty := n.allBut(append(firstChips, 0)...)[0]
	n.sim.Clear(0, faultCode)
	n.awaitAllocatable(ascend910, 8)
	n.sim.Raise(ascend.PhysicalID(faulty), critical())
	n.awaitAllocatable(ascend910, 7)
	second := newPod("second", ascend910, 1)
	n.start(second)
	secondChips := n.chipsOf(second, 1)
	n.expect("unhealthy chips, as the cluster last heard", n.deviceInfo().lists[ascend910+"-Unhealthy"], "Ascend910-0")

	edge.SetOnline(true)
	n.awaitList(ascend910+"-Unhealthy", names("Ascend910", faulty))
	n.awaitAnnotation(second, realChips, names("Ascend910", secondChips...))
	n.awaitList(ascend910, names("Ascend910", n.allBut(faulty, firstChips[0], firstChips[1], secondChips[0])...))
	n.expectUndisturbed(plugin, first, second)
}

// serve serves plain HTTP on the node's loopback until the test ends.
func (l *lab) serve(handler http.Handler) (url string) {
	l.t.Helper()
	server := &httptest.Server{Config: &http.Server{Handler: handler}}
	l.must(l.inNetwork(func() (err error) {
		server.Listener, err = net.Listen("tcp", "127.0.0.1:0")
		return err
	}))
	server.Start()
	// Close would wait for the plugin's watches, and the plugin is removed later.
	l.t.Cleanup(func() { l.must(server.Config.Close()) })
	return server.URL
}
