package mindcluster_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/mindcluster"
)

// Whatever is understood of an operator's edit must survive being published.
func FuzzEscalations(f *testing.F) {
	const reason = `[{"upgrade_time":1700000000000,"fault_code":"80e18402","fault_level":"ManuallySeparateNPU","upgrade_type":"FaultFrequency"}]`
	f.Add("Ascend910-3,Ascend910-1", `{"Ascend910-1":`+reason+`}`, false)
	f.Add("\uFEFF\"ascend910-0\"；npu-2 x", `{"npu-2":`+reason+`,"":[{}]}`, true)
	f.Add("Ascend910-65536", `{"Ascend910-1":7}`, false)
	f.Fuzz(func(t *testing.T, separated, reasons string, a5 bool) {
		family := ascend.Family910B
		if a5 {
			family = ascend.FamilyA5
		}
		names := ascend.NamesOf(family)
		first, err := mindcluster.ParseEscalations(family, names, map[string]string{"ManuallySeparateNPU": separated, "UpgradeFaultReason": reasons})
		if separated == "" && errors.Is(err, mindcluster.ErrSeparatedUnreadable) {
			t.Errorf("an empty list is unreadable: %v", err)
		}
		if !slices.IsSorted(first.Separated) {
			t.Errorf("the chips %v are not sorted", first.Separated)
		}
		published := mindcluster.DeviceInfo{Family: family, Names: names, Escalations: first}.Data(1, nil)
		second, err := mindcluster.ParseEscalations(family, names, published)
		if diff := cmp.Diff(first, second); err != nil || diff != "" {
			t.Errorf("read back with the error %v (-first +second):\n%s", err, diff)
		}
	})
}

// A ConfigMap in any state is repaired by the next write.
func FuzzUpdateTime(f *testing.F) {
	info := mindcluster.DeviceInfo{Family: ascend.Family910B, Names: ascend.NamesOf(ascend.Family910B)}
	f.Add(info.Data(7, nil)["DeviceInfoCfg"])
	f.Add(`{"DeviceInfo":{"DeviceList":null,"UpdateTime":-1},"CheckCode":""}`)
	f.Fuzz(func(t *testing.T, text string) {
		existing := map[string]string{"DeviceInfoCfg": text}
		before, _ := mindcluster.UpdateTime(existing)
		if after, intact := mindcluster.UpdateTime(info.Data(before, existing)); after != before || !intact {
			t.Errorf("written at %d, it reads as of %d, intact: %v", before, after, intact)
		}
	})
}

func FuzzSlowNodeEnv(f *testing.F) {
	f.Add(`{"Data":{"PerfDumpPath":"/a","PerfDumpConfig":"b"}}`)
	f.Add("\uFEFF{\"Data\":[]}")
	f.Fuzz(func(t *testing.T, text string) {
		env, err := mindcluster.SlowNodeEnv(map[string]string{"key": text})
		if err != nil && env != nil || err == nil && len(env) != 2 {
			t.Errorf("got the variables %q and the error %v", env, err)
		}
	})
}
