//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"github.com/berth/berth/ascend"
)

// All eight chips of a 910B go down together.
func TestFaultyChipIsResetOnlyAfterItsPodsHaveGone(t *testing.T) {
	n := newNode(t, "910B")
	n.setFaultTables(map[string]string{"faultCode.json": fmt.Sprintf(`{"RestartNPUCodes": ["%s"]}`, faultCode)})
	n.deploy(daemonSet{Flags: "-hotReset=2 -listWatchPeriod=3"})
	n.awaitAllocatable(ascend910, 8)
	holder, neighbour := newPod("holder", ascend910, 1), newPod("neighbour", ascend910, 1)
	n.start(holder, neighbour)
	faulty := n.chipsOf(holder, 1)[0]

	n.sim.Raise(ascend.PhysicalID(faulty), critical())
	n.awaitEvent("Occur", "faultLevelName:RestartNPU")
	expectNoReset := func(while string) {
		t.Helper()
		n.awaitPolls(2)
		n.expect("resets while "+while, len(n.sim.Resets()), 0)
		n.awaitAllocatable(ascend910, 7)
	}
	expectNoReset("a pod holds the chip")
	n.expectUndisturbed(holder)
	n.stop(holder)
	expectNoReset("a pod holds another chip of its group")
	n.expectUndisturbed(neighbour)

	n.stop(neighbour)
	n.awaitEvent("HotResetStart", "")
	n.awaitAllocatable(ascend910, 8)
	n.awaitList(ascend910, names("Ascend910", n.allBut()...))
	n.expect("resets", len(n.sim.Resets()), 1)
	pod := newPod("after", ascend910, 8)
	n.start(pod)
	n.expect("chips after the reset", n.chipsOf(pod, 8), n.allBut())
}
