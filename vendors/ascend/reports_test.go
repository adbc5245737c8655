package ascend

import (
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/ascend/a5"
	"github.com/berth/berth/ascend/a5/a5test"
)

func TestAnEventNamesThePodOnAFailedChip(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B").withVolcano()
	r.start(res910)
	r.run("job", booking(1, 4), app(res910, 1))
	r.raise(4, codeSeparate)
	equal(t, "message", r.awaitEvent("ChipFailedUnderPod").Message, "Ascend910-4, which pod default/job holds, is Unhealthy: fault A0000004 (SeparateNPU)")
}

func TestAVNPUThatCannotBeOfferedIsReported(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B").withAPI()
	r.chips.AddVNPU(2, "vir07_new")
	r.start(res910)
	if message := r.awaitEvent("VNPUNotOffered").Message; !strings.Contains(message, `Ascend910-2 is not offered: "vir07_new"`) {
		t.Error(message)
	}
	r.awaitPublished(res910+"-Unhealthy", "Ascend910-2")
}

func TestAPodGetsRankLevelsThatTurnUpLate(t *testing.T) {
	t.Parallel()
	const key = "ascend.kubectl.kubernetes.io/ascend-npu-configuration"
	r := newRig(t, "A5-server").withAPI()
	r.start(resA5)
	p := r.run("job", nil, app(resA5, 1))
	if early := p.await(key); strings.Contains(early, "levelList") {
		t.Fatalf("levels without a topology file: %s", early)
	}
	must(t, a5test.WriteTopology(r.opts.HostRoot, a5.Product{Class: a5.ClassSuperPodServer, TopologyPath: "/usr/local/Ascend/driver/topo/950/atlas_850_1.json"}))
	r.eventually("the levels", func() bool { return strings.Count(p.annotations()[key], `"level":`) == 3 })
}

func TestTheLinkOfALostCardIsNeverAskedAbout(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B")
	r.write("host/usr/local/Ascend/driver/tools/hccn_tool", "#!/bin/sh\nprintf %s $2 >>"+r.path("asked")+"\necho link status: UP\n")
	r.chips.Drop(3)
	r.start(res910)
	var asked []byte
	r.eventually("the last chip", func() bool {
		asked, _ = os.ReadFile(r.path("asked"))
		return strings.HasSuffix(string(asked), "7")
	})
	equal(t, "chips", string(asked), "0124567")
}
