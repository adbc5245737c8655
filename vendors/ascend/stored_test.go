package ascend

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/test/apitest"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/status"
)

// Each test here first lives through a history, which sets up the chips, the
// kubelet and the cluster. It then swaps the state file for the one that a release
// saved after the same history. A stored file is never rewritten.

var record = flag.Bool("record", false, "store the state files that testdata/state lacks") //nolint:gochecknoglobals // Test flags have to be.

// swapState stops the plugin, and gives it the stored file.
func (r *rig) swapState(resource framework.ResourceName, name string) (stored string) {
	r.t.Helper()
	r.halt(resource)
	path := filepath.Join("testdata/state", name)
	if _, err := os.Stat(path); err != nil && *record {
		text := regexp.MustCompile(`"(bootID|listedBy)":"[^"]*"`).ReplaceAllString(r.savedState(), `"$1":"earlier"`)
		must(r.t, os.WriteFile(path, []byte(text+"\n"), 0o644))
	}
	text, err := os.ReadFile(path)
	must(r.t, err)
	stored = rejuvenated(string(text))
	r.write("state/state.json", stored)
	return stored
}

func (r *rig) savedState() string {
	text, err := os.ReadFile(r.path("state/state.json"))
	must(r.t, err)
	return string(text)
}

// rejuvenated moves all times alike, so that the last was ten seconds ago. Counts
// and pauses would have run out otherwise.
func rejuvenated(text string) string {
	stamps := regexp.MustCompile(`2\d{3}-\d\d-\d\dT[^"]+`)
	parse := func(stamp string) time.Time {
		at, _ := time.Parse(time.RFC3339, stamp)
		return at
	}
	var last time.Time
	for _, stamp := range stamps.FindAllString(text, -1) {
		if at := parse(stamp); at.After(last) {
			last = at
		}
	}
	shift := time.Since(last) - 10*time.Second
	return stamps.ReplaceAllStringFunc(text, func(stamp string) string { return parse(stamp).Add(shift).Format(time.RFC3339Nano) })
}

// keepsKeys waits for the plugin to save, and requires every key of stored in that.
func (r *rig) keepsKeys(stored string) {
	r.t.Helper()
	r.rounds(3)
	r.eventually("the state to be saved again", func() bool { return r.savedState() != stored })
	lost := keyPaths(r.t, stored)
	for path := range keyPaths(r.t, r.savedState()) {
		delete(lost, path)
	}
	equal(r.t, "keys lost by saving", slices.Sorted(maps.Keys(lost)), nil)
}

func keyPaths(t *testing.T, text string) map[string]bool {
	var document any
	must(t, json.Unmarshal([]byte(text), &document))
	paths := map[string]bool{}
	var walk func(string, any)
	walk = func(path string, value any) {
		paths[path] = true
		switch value := value.(type) {
		case map[string]any:
			for key, member := range value {
				walk(path+"."+key, member)
			}
		case []any:
			for _, item := range value {
				walk(path+"[]", item)
			}
		}
	}
	walk("", document)
	return paths
}

func TestStoredStateOfWholeChipsIsHonoured(t *testing.T) {
	t.Parallel()
	const rules = `{"FaultFrequency":[
		{"EventId":["A0000005"],"TimeWindow":86400,"Times":2,"FaultHandling":"ManuallySeparateNPU"},
		{"EventId":["A0000001"],"TimeWindow":86400,"Times":1,"ReleaseTimeWindow":86400,"FaultHandling":"SeparateNPU"}]}`
	r := newRig(t, "910B-infer").withVolcano()
	must(t, os.RemoveAll(r.path("config")))
	r.putConfigMap("mindx-dl-fault-config", map[string]string{"faultCode.json": faultTable, "faultCustomization.json": rules})
	r.opts.HoldRecovered, r.opts.ResetDelay, r.opts.HotReset, r.opts.beat = true, never, true, 20*time.Millisecond
	r.start(res910)
	r.awaitLog("The fault tables have changed")
	r.flap(2)
	r.flap(4)
	r.raise(4, codeRequest)
	r.raise(3, codeHarmless)
	r.awaitUnhealthy(res910, ids910(3, 4)...)
	r.chips.Clear(4, codeRequest)
	r.chips.Clear(3, codeHarmless)
	r.chips.Raise(0, sim.Fault{Code: codeRestart, SurvivesReset: true})
	r.awaitEvent("HotResetFailed")
	r.raise(1, codeSeparate)
	_, err := NewClient(r.opts).Cordon(r.ctx(), "Ascend910-5", "a noisy fan")
	must(t, err)
	r.run("job", booking(1, 6), taking(res910, ids910(7)...))
	for _, text := range []string{`"separated":[4,5]`, `"seen":[2`, `"shown":true`, "ManualResetDevs"} {
		r.awaitSaved(text)
	}
	r.eventually("what soon lapses to stay out of a recording", func() bool {
		saved := r.savedState()
		return !*record || strings.Count(saved, `"faults":[`) == 2 && !strings.Contains(saved, `"shownUntil"`)
	})
	stored := r.swapState(res910, "v1-whole-chips.json")

	// The file is the only witness: the cluster is away, and chip 1 cannot be asked.
	const paused = "the next reset is not allowed before"
	pauses := r.logs.count(paused)
	r.api.SetMode(apitest.Refuse)
	r.chips.Fail(sim.CallFaultCodes, 1, ascend.StatusInternal)
	r.chips.Fail(sim.CallHealth, 1, ascend.StatusInternal)
	equal(t, "unhealthy in the first list", unhealthy(r.start(res910)), ids910(0, 1, 3, 4, 5))
	report := r.awaitStates("unhealthy/fault unhealthy/fault flagged/stowed unhealthy/fault unhealthy/separated unhealthy/cordoned in-use free")
	equal(t, "the holder of the booked chip", report.Chips[6].Holders, []status.Pod{{Namespace: "default", Name: "job"}})
	equal(t, "the standing fault", report.Chips[1].Faults[0].Code, codeSeparate.String())
	equal(t, "the escalated level", report.Chips[3].Faults[0].Level, ascend.SeparateNPU)
	equal(t, "the cordon has its reason", strings.Contains(report.Chips[5].Why, "a noisy fan"), true)
	r.eventually("the earlier reset to put off the next", func() bool { return r.logs.count(paused) > pauses })
	r.keepsKeys(stored)
	equal(t, "resets", len(r.chips.Resets()), 1)

	// The saved tables rate one fault mildly, and take another as the second of two.
	r.raise(7, codeSubHealth)
	r.raise(2, codeRequest)
	r.awaitReport("both faults", func(s status.Report) bool {
		mild := s.Chips[7]
		return s.Chips[2].Reason == "separated" && mild.Healthy && len(mild.Faults) == 1 && mild.Faults[0].Level == ascend.SubHealthFault
	})

	// Only the memo shows that chip 4 was listed, and so that an operator has released it.
	var file struct {
		State struct{ Published cluster.Memo }
	}
	must(t, json.Unmarshal([]byte(stored), &file))
	object := r.api.ConfigMap("kube-system", deviceInfoName)
	r.api.Delete(object)
	object.UID = types.UID(file.State.Published.UID)
	object.Data["ManuallySeparateNPU"], object.Data["UpgradeFaultReason"] = "Ascend910-5", "{}"
	r.api.Put(object)
	version, err := strconv.Atoi(file.State.Published.ResourceVersion)
	must(t, err)
	for i := range version {
		apitest.Edit(r.api, "kube-system", deviceInfoName, func(c *corev1.ConfigMap) { c.Data["edit"] = fmt.Sprint(i) })
	}
	r.api.SetMode(apitest.Up)
	r.awaitUnhealthy(res910, ids910(0, 1, 2, 3, 5)...)
}

func TestStoredStateOfVNPUsIsHonoured(t *testing.T) {
	t.Parallel()
	r := startDynamic(t)
	handMade := r.chips.AddVNPU(0, "vir01")
	r.run("job", cores("0-vir02"), taking(resCores, named("npu-core-", 0, 1)...))
	held := r.chips.VNPUs(0)[1]
	undo := r.chips.Fail(sim.CallDestroyVNPU, 0, ascend.StatusInternal)
	ended := r.run("ended", cores("0-vir01"), taking(resCores, "npu-core-2"))
	r.awaitSaved(`"ended"`)
	ended.end()
	r.eventually("the grant to go", func() bool { return !strings.Contains(r.savedState(), `"ended"`) })
	stored := r.swapState(resCores, "v1-vnpus.json")

	// Only the file tells the ended pod's vNPU from the operator's.
	undo()
	r.start(resCores)
	r.keepsKeys(stored)
	r.awaitVNPUs(0, 2)
	equal(t, "what is left", r.chips.VNPUs(0), []ascend.VNPU{handMade, held})
}

func TestStoredStateOfSoftShareIsHonoured(t *testing.T) {
	t.Parallel()
	r := softShareRig(t, "910B")
	ids := idsOf(r.start(res910))
	r.run("j-1", quota(3, 2, 2048), taking(res910, ids[:2]...))
	r.awaitSaved(`"shown":true`)
	stored := r.swapState(res910, "v1-soft-share.json")

	// Only the file tells which of the job's folders is the pod's.
	r.write("host/etc/enpu/default.j/3_7/npu_info.config", "")
	r.start(res910)
	r.keepsKeys(stored)
	r.awaitLimitDirs("default.j/3_0")
}
