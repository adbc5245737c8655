package mindcluster_test

import (
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/ascend/mindcluster"
)

type (
	chips   = []ascend.PhysicalID
	reasons = map[ascend.PhysicalID][]health.Escalation
)

func equal(t *testing.T, what string, got, want any) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func observed(t *testing.T, name string, into any) {
	t.Helper()
	text, err := os.ReadFile("../../../shared/samples/observed/" + name)
	if errors.Is(err, fs.ErrNotExist) {
		t.Skip("the observed samples are absent")
	}
	if err := errors.Join(err, json.Unmarshal(text, into)); err != nil {
		t.Fatal(err)
	}
}

func infoOf(family ascend.Family, free ...ascend.PhysicalID) mindcluster.DeviceInfo {
	return mindcluster.DeviceInfo{Family: family, Names: ascend.NamesOf(family), Free: named(family, free...)}
}

func named(family ascend.Family, ids ...ascend.PhysicalID) (names []ascend.DeviceName) {
	for _, id := range ids {
		names = append(names, ascend.NamesOf(family).Chip(id))
	}
	return names
}

func at(second int64) time.Time { return time.Unix(1700000000+second, 0) }

func class(faults ...health.Fault) health.Class {
	return health.Class{Level: faults[0].Level, Faults: faults}
}

func decode(t *testing.T, data map[string]string) (lists map[string]string, checkCode string) {
	t.Helper()
	var cfg struct {
		DeviceInfo struct{ DeviceList map[string]string }
		CheckCode  string
	}
	if err := json.Unmarshal([]byte(data["DeviceInfoCfg"]), &cfg); err != nil {
		t.Fatal(err)
	}
	return cfg.DeviceInfo.DeviceList, cfg.CheckCode
}

func TestHealthy310P(t *testing.T) {
	data := infoOf(ascend.Family310P, 1, 0, 1).Data(1700000000, nil)
	equal(t, "DeviceInfoCfg", data["DeviceInfoCfg"], `{"DeviceInfo":{"DeviceList":{"huawei.com/Ascend310P":"Ascend310P-0,Ascend310P-1","huawei.com/Ascend310P-Fault":"[]","huawei.com/Ascend310P-Unhealthy":""},"UpdateTime":1700000000},"SuperPodID":-2,"ServerIndex":-2,"CheckCode":"54fe79fa0555891d060fee5c8ae8b80f9426ba55e807f4235c2018f3cbf4dea8"}`)
	equal(t, "keys", slices.Sorted(maps.Keys(data)), []string{"Description", "DeviceInfoCfg", "ManuallySeparateNPU", "UpgradeFaultReason"})

	stamp, intact := mindcluster.UpdateTime(data)
	equal(t, "time, intact", []any{stamp, intact}, []any{int64(1700000000), true})
	data["DeviceInfoCfg"] = strings.Replace(data["DeviceInfoCfg"], "1700000000", "9223372036854775807", 1)
	stamp, intact = mindcluster.UpdateTime(data)
	equal(t, "time, intact", []any{stamp, intact}, []any{int64(0), false})
}

func TestFourFaultyChips(t *testing.T) {
	const family = ascend.Family910B
	info := infoOf(family, 0, 3, 4, 5, 6, 7)
	info.Unhealthy, info.NetworkUnhealthy = named(family, 1, 2), named(family, 3)
	for id, report := range []health.Report{
		1: {Chip: class(health.Fault{Code: 0x8C03A000, Level: ascend.RestartNPU, Time: at(0)}, health.Fault{Code: 0x80E21007, Level: ascend.NotHandleFault, Time: at(1)})},
		2: {Chip: class(health.Fault{Code: 0x80C98008, Level: ascend.ManuallySeparateNPU, Time: at(2)})},
		3: {Network: class(health.Fault{Code: ascend.CodeLinkDown, Level: ascend.PreSeparateNPU, Time: at(23)})},
		4: {Chip: class(health.Fault{Code: 0x81078605, Level: ascend.SubHealthFault, Time: at(4)})},
	} {
		info.Faults = append(info.Faults, mindcluster.FaultsOf(info.Names.Chip(ascend.PhysicalID(id)), report)...)
	}
	info.Escalations = mindcluster.Escalations{Separated: chips{2}, Reasons: reasons{
		2: {{Time: at(2), Code: 0x80C98008, Level: ascend.ManuallySeparateNPU, Type: health.ByFrequency}},
		3: {{Time: at(23), Code: ascend.CodeLinkDown, Level: ascend.PreSeparateNPU, Type: health.ByDuration}},
	}}
	data := info.Data(1700000025, nil)
	_, code := decode(t, data)
	equal(t, "check code", code, "26aef43a9b2a840aa7d7af76c920949a8893c4c687252f654c70fc1f31b4441a")
	equal(t, "list", data["ManuallySeparateNPU"], "Ascend910-2")
	equal(t, "reasons", data["UpgradeFaultReason"], `{"Ascend910-2":[{"upgrade_time":1700000002000,"fault_code":"80c98008","fault_level":"ManuallySeparateNPU","upgrade_type":"FaultFrequency"}],"Ascend910-3":[{"upgrade_time":1700000023000,"fault_code":"81078603","fault_level":"PreSeparateNPU","upgrade_type":"FaultDuration"}]}`)
	parsed, err := mindcluster.ParseEscalations(family, info.Names, data)
	equal(t, "read back", []any{parsed, err}, []any{info.Escalations, nil})
}

func TestConfigMapsMatchTheObservedOnes(t *testing.T) {
	const family = ascend.Family910B
	faulty := infoOf(family, 0, 1, 2, 4, 5, 6, 7)
	faulty.Unhealthy = named(family, 3)
	faulty.Faults = mindcluster.FaultsOf("Ascend910-3", health.Report{
		Chip: class(health.Fault{Code: 0x80E18402, Level: ascend.SeparateNPU, Time: time.UnixMilli(1798196689302)}),
	})
	for name, info := range map[string]mindcluster.DeviceInfo{
		"healthy": infoOf(family, 0, 1, 2, 3, 4, 5, 6, 7), "volcano-two-in-use": infoOf(family, 0, 1, 2, 3, 6, 7), "one-faulty": faulty,
	} {
		var want struct{ Data map[string]string }
		observed(t, "deviceinfo-"+name+".json", &want)
		stamp, _ := mindcluster.UpdateTime(want.Data)
		got := info.Data(stamp, nil)
		got["Description"] = want.Data["Description"]
		equal(t, name, got, want.Data)
	}
}

func TestEveryListKeyIsOfTheNodesOwnResource(t *testing.T) {
	for _, family := range []ascend.Family{ascend.Family310, ascend.Family310B} {
		lists, _ := decode(t, infoOf(family, 2, 10, 1).Data(1, nil))
		equal(t, string(family), lists, map[string]string{
			"huawei.com/Ascend310": "Ascend310-1,Ascend310-10,Ascend310-2", "huawei.com/Ascend310-Unhealthy": "", "huawei.com/Ascend310-Fault": "[]",
		})
	}
}

func TestNothingOfTheLastWriteSurvivesButForeignKeys(t *testing.T) {
	info := infoOf(ascend.Family910B)
	info.Names.Resource, info.Unhealthy, info.DPUs = "example.com/xpu", []ascend.DeviceName{"xpu-1"}, &mindcluster.DPUs{}
	last := info.Data(1, map[string]string{"note": "mine"})
	info.Unhealthy, info.DPUs = nil, nil
	want := info.Data(2, nil)
	want["note"] = "mine"
	equal(t, "data", info.Data(2, last), want)
}

func TestChipThatIsOutForANeighbour(t *testing.T) {
	info := infoOf(ascend.Family910)
	info.Faults = mindcluster.FaultsOf("Ascend910-4", health.Report{Chip: health.Class{Unhealthy: true}, Network: health.Class{Unhealthy: true}})
	lists, _ := decode(t, info.Data(1, nil))
	const rest = `","npu_name":"Ascend910-4","large_model_fault_level":"NormalNPU","fault_level":"NormalNPU","fault_handling":"NormalNPU","fault_code":"","fault_time_and_level_map":{}}`
	equal(t, "faults", lists["huawei.com/Ascend910-Fault"], `[{"fault_type":"CardNetworkUnhealthy`+rest+`,{"fault_type":"CardUnhealthy`+rest+`]`)
}

func TestSwitches(t *testing.T) {
	event := ascend.SwitchEvent{Type: 0x08520003, PeerDevice: 1, PeerPort: 3, Chip: 2, Port: 7, Severity: 2, Assertion: 1, RaisedAt: at(0)}
	for want, report := range map[string]*health.SwitchReport{
		`{"FaultCode":["{\"EventType\":139591683,\"AssembledFaultCode\":\"[0x08520003,na,npu,na]\",\"PeerPortDevice\":1,\"PeerPortId\":3,\"SwitchChipId\":2,\"SwitchPortId\":7,\"Severity\":2,\"Assertion\":1,\"AlarmRaisedTime\":1700000000000}"],"FaultLevel":"Separate","UpdateTime":1700000001,"NodeStatus":"UnHealthy","FaultTimeAndLevelMap":{"[0x08520003,na,npu,na]_2_7":{"fault_time":1700000000000,"fault_level":"Separate"}}}`: {
			Level: health.SwitchSeparate, Faults: []health.SwitchFault{{SwitchEvent: event, Code: "[0x08520003,na,npu,na]", Level: health.SwitchSeparate}},
		},
		`{"FaultCode":[],"FaultLevel":"","UpdateTime":1700000001,"NodeStatus":"Healthy","FaultTimeAndLevelMap":{}}`: {},
		`{"FaultCode":null,"FaultLevel":"","UpdateTime":0,"NodeStatus":"","FaultTimeAndLevelMap":null}`:             nil,
	} {
		info := infoOf(ascend.FamilyA3)
		info.Switches = report
		equal(t, "SwitchInfoCfg", info.Data(1700000001, nil)["SwitchInfoCfg"], want)
	}
}

func TestA5(t *testing.T) {
	info := infoOf(ascend.FamilyA5)
	info.SuperPod = &ascend.SuperPod{ID: 0xFFFFFFFF, ServerIndex: 3}
	info.Faults = []mindcluster.Fault{mindcluster.DPUSubhealthy("npu-0", at(0))}
	info.DPUs = &mindcluster.DPUs{Bus: "ub", ByPosition: map[int][]string{0: {"enps1", "enps3"}}, Interfaces: []mindcluster.DPU{
		{Name: "enps3", Operstate: "down", DeviceID: "0x1825", VendorID: "0x10b5"}, {Name: "enps1", Operstate: "up", DeviceID: "0x1825", VendorID: "0x10b5"},
	}}
	info.Escalations = mindcluster.Escalations{Separated: chips{1}, Reasons: reasons{1: {{Time: at(0), Level: ascend.ManuallySeparateNPU, Type: health.Autofill}}}}
	data := info.Data(1700000000, nil)
	lists, code := decode(t, data)
	_, tail, _ := strings.Cut(data["DeviceInfoCfg"], `"SuperPodID"`)
	equal(t, "end of DeviceInfoCfg", tail, `:-1,"ServerIndex":3,"CheckCode":"`+code+`","RackID":0}`)
	equal(t, "faults", lists["huawei.com/npu-Fault"], `[{"fault_type":"DpuSubhealthy","npu_name":"npu-0","large_model_fault_level":"NotHandleFault","fault_level":"NotHandleFault","fault_handling":"NotHandleFault","fault_code":"200001001","fault_time_and_level_map":{"200001001":{"fault_time":1700000000000,"fault_level":"NotHandleFault"}}}]`)
	equal(t, "DpuInfoCfg", data["DpuInfoCfg"], `{"BusType":"ub","DPUList":[{"Name":"enps1","Operstate":"up","DeviceID":"0x1825","VendorID":"0x10b5"},{"Name":"enps3","Operstate":"down","DeviceID":"0x1825","VendorID":"0x10b5"}],"NpuToDpusMap":{"0":["enps1","enps3"]},"UpdateTime":1700000000}`)
	equal(t, "list", data["ManuallySeparateNPU"], "Ascend910-1")
	equal(t, "reasons", data["UpgradeFaultReason"], `{"npu-1":[{"upgrade_time":1700000000000,"fault_code":"AutofillFaultCode","fault_level":"ManuallySeparateNPU","upgrade_type":"FaultAutofill"}]}`)
	parsed, err := mindcluster.ParseEscalations(info.Family, info.Names, data)
	equal(t, "read back", []any{parsed, err}, []any{info.Escalations, nil})
}

func TestHandEditedEscalations(t *testing.T) {
	const good = `{"upgrade_time":1700000000000,"fault_code":" 0X80C98008","fault_level":"separatenpu ","upgrade_type":"faultfrequency"}`
	one := reasons{2: {{Time: at(0), Code: 0x80C98008, Level: ascend.SeparateNPU, Type: health.ByFrequency}}}
	for _, c := range []struct {
		list, reasons string
		want          mindcluster.Escalations
		problem       string
	}{
		{list: " \r\n,", reasons: "\n"},
		{list: "\uFEFF\"Ascend910-5\" ，ascend910-2;\r\nASCEND910-02,", want: mindcluster.Escalations{Separated: chips{2, 5}}},
		{list: "Ascend910-2,Ascend910_5", want: mindcluster.Escalations{Separated: chips{2}}, problem: `ManuallySeparateNPU cannot be read: "Ascend910_5"`},
		{reasons: "\uFEFF{\r\n\"ascend910-2\": [" + good + "]}\r\n", want: mindcluster.Escalations{Reasons: one}},
		{reasons: `{"Ascend910-2":[{"fault_level":"x"},` + good + `]}`, want: mindcluster.Escalations{Reasons: one}, problem: `"Ascend910-2": "x" is not a fault level`},
		{reasons: `{"gpu":[` + good + `]}`, problem: "not a chip's name"},
		{list: "Ascend910-2", reasons: "{", want: mindcluster.Escalations{Separated: chips{2}}, problem: "UpgradeFaultReason: "},
	} {
		got, err := mindcluster.ParseEscalations(ascend.Family910, ascend.NamesOf(ascend.Family910), map[string]string{"ManuallySeparateNPU": c.list, "UpgradeFaultReason": c.reasons})
		equal(t, c.list+c.reasons, got, c.want)
		if (err != nil) != (c.problem != "") || err != nil && !strings.Contains(err.Error(), c.problem) {
			t.Errorf("%q %q: error %v, want %q", c.list, c.reasons, err, c.problem)
		}
	}
}

func TestMissingListIsEmptyUnlessAllDataHasGone(t *testing.T) {
	info := infoOf(ascend.Family910)
	data := info.Data(1, nil)
	delete(data, "ManuallySeparateNPU")
	_, err := mindcluster.ParseEscalations(info.Family, info.Names, data)
	equal(t, "error", err, nil)
	_, err = mindcluster.ParseEscalations(info.Family, info.Names, nil)
	equal(t, "unreadable", errors.Is(err, mindcluster.ErrSeparatedUnreadable), true)
}
