//go:build e2e

package e2e

import (
	"os"
	"strings"
	"testing"
)

func TestSkeletonServesAPod(t *testing.T) {
	const resource = "example.com/accel"
	n := &node{lab: openLab(t)}
	n.restoreAtEnd()
	n.must(os.Mkdir(n.file("/dev/accel"), 0o755))
	n.addDevices("accel/accel0", "accel/accel1")
	n.run("kubectl", "apply", "--validate=false", "-f", "testdata/skeleton.yaml")
	n.awaitAllocatable(resource, 2)

	pod := newPod("job", resource, 1)
	n.start(pod)
	n.expect("device nodes", n.probed(pod, "app0"), []string{strings.TrimPrefix(n.kubeletIDs(pod), "/dev/")})

	n.addDevices("accel/accel2")
	n.awaitAllocatable(resource, 3)
}
