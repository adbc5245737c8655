package ascend

import (
	"encoding/json"
	"os"
	"regexp"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth/berth/test/apitest"
)

const keySeparated = "ManuallySeparateNPU"

func (r *rig) cordon(chip, reason string) {
	r.t.Helper()
	_, err := NewClient(r.opts).Cordon(r.ctx(), chip, reason)
	must(r.t, err)
}

func TestCordonUnderVolcanoSparesTheJobAndThenSeparatesTheChip(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B").withVolcano()
	r.start(res910)
	job := r.run("job", booking(1, 4), taking(res910, ids910(0)...))
	r.cordon("Ascend910-4", "fan noise")
	data := r.awaitPublished(res910+"-Recovering", "Ascend910-4")
	equal(t, "chips out of service", data[string(res910)+"-Unhealthy"]+data[keySeparated], "")

	late := r.bind("late", booking(2, 4), app(res910, 1))
	wantError(t, late.admit(), "fan noise")
	late.end()
	r.rounds(2)
	equal(t, "unhealthy IDs", unhealthy(r.kubelet.Lists()[res910]), nil)

	job.end()
	data = r.awaitPublished(keySeparated, "Ascend910-4")
	equal(t, "unhealthy list", data[string(res910)+"-Unhealthy"], "Ascend910-4")
	equal(t, "recovering list", data[string(res910)+"-Recovering"], "")
	var reasons map[string][]struct {
		Level string `json:"fault_level"`
	}
	must(t, json.Unmarshal([]byte(data["UpgradeFaultReason"]), &reasons))
	if got := reasons["Ascend910-4"]; len(got) != 1 || got[0].Level != keySeparated {
		t.Errorf("the reasons are %s", data["UpgradeFaultReason"])
	}
	r.awaitUnhealthy(res910, ids910(4)...)
}

func TestCordonSurvivesARebootAndEndsWithItsNameInTheConfigMap(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B").withVolcano()
	r.start(res910)
	r.cordon("Ascend910-4", "fan noise")
	r.awaitPublished(keySeparated, "Ascend910-4")
	r.halt(res910)

	saved, err := os.ReadFile(r.path("state/state.json"))
	must(t, err)
	rebooted := regexp.MustCompile(`"bootID":"[^"]+"`).ReplaceAllString(string(saved), `"bootID":"earlier"`)
	if rebooted == string(saved) {
		t.Fatalf("no boot ID in %s", saved)
	}
	r.write("state/state.json", rebooted)
	// Only the state file is left to remember it.
	r.api.Delete(r.api.ConfigMap("kube-system", deviceInfoName))
	equal(t, "unhealthy in the first list", unhealthy(r.start(res910)), ids910(4))
	r.awaitStates("free free free free unhealthy/cordoned free free free")
	r.awaitPublished(keySeparated, "Ascend910-4")

	apitest.Edit(r.api, "kube-system", deviceInfoName, func(c *corev1.ConfigMap) { c.Data[keySeparated] = "" })
	r.awaitStates("free free free free free free free free")
	r.awaitUnhealthy(res910)
	r.awaitPublished("UpgradeFaultReason", "{}")
	equal(t, "the next pod's chip", r.run("next", booking(1, 4), app(res910, 1)).visible(), "4")
}
