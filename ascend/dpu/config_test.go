package dpu

import (
	"fmt"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
)

func ubConfig(selectors string) string {
	return `{"configList":[{"busType":"ub","selectors":{` + selectors + `}}]}`
}

func TestHandTypedConfigurationGivesTheSameResult(t *testing.T) {
	want := newUBHost(t).settle()
	for _, text := range []string{
		"\ufeff{\r\n\"configList\": [{\r\n\"busType\": \" UB \", \"selectors\": {\"vendor\": [\"10B5\"]}}]}\r\n",
		ubConfig(`"DeviceIDs":[" 0X1825 "],"devices":["enps1 ","enps2"," enps3","enps4"],"note":1`),
		`{"configList":[{"busType":"ub","selectors":{"vendor":["0x1","0x000010b5"]}},{"busType":"ignored"}]}`,
	} {
		h := newUBHost(t)
		h.write(ConfigPath, text)
		if got := h.settle(); !reflect.DeepEqual(got, want) {
			t.Errorf("%q gives %+v", text, got)
		}
	}
}

func TestEditedSelectorsApplyAtOnce(t *testing.T) {
	h := newUBHost(t)
	h.settle()
	h.write(ConfigPath, ubConfig(`"vendor":["0x10b5"],"devices":["enps2","enps4"]`))
	h.expect(h.after(0), "----hhhh", "slots 1 and 9")
	for _, selectors := range []string{`"vendor":["0x10b6"],"deviceIds":["0x1825"]`, `"vendor":["0x10b5"],"deviceIds":["0x1826"]`} {
		h.write(ConfigPath, ubConfig(selectors))
		h.expect(h.after(0), "--------", "none was found")
	}
}

func TestBadConfigurationIsNamedAndLeavesTheMappingAlone(t *testing.T) {
	for cause, text := range map[string]string{
		"line 1: not valid JSON":           "",
		"line 2: not valid JSON":           "{\"configList\":[\n{},]}",
		"configList is missing":            "null",
		`busType is "ub/pcie"`:             `{"configList":[{"busType":"ub/pcie"}]}`,
		"selectors must list a vendor":     ubConfig(`"devices":["enps1"]`),
		"line 1: expected a list":          ubConfig(`"vendor":"0x10b5"`),
		"line 1: expected a string":        ubConfig(`"deviceIds":[1825]`),
		`vendor: "Huawei" is not a hex`:    ubConfig(`"vendor":["Huawei"]`),
		`devices: "../x" is not an interf`: ubConfig(`"vendor":["1"],"devices":["../x"]`),
		"vendor has more than the limit":   ubConfig(`"vendor":[` + strings.Repeat(`"1",`, listLimit) + `"1"]`),
		"it is larger than the limit":      strings.Repeat(" ", 1<<20+1),
	} {
		h := newUBHost(t)
		h.inv.Chips = h.inv.Chips[:1]
		h.write(ConfigPath, text)
		h.write(MappingPath, `{"npuNics":[{"npuId":0,"nicNames":["enps4"]}]}`)
		h.equal(h.expect(h.settle(), "-", filepath.Base(ConfigPath)+": "+cause).RoCE.Addresses, "map[0:[203.0.113.4]]")
	}
}

func TestBadMappingIsNamedAndLeavesDiscoveryAlone(t *testing.T) {
	for cause, text := range map[string]string{
		"npuNics is missing":                 `{}`,
		"entry 1 of npuNics needs an npuId":  `{"npuNics":[{"nicNames":["a"]}]}`,
		"npuId 0 is listed twice":            `{"npuNics":[{"npuId":0},{"npuId":0}]}`,
		"line 1: expected a whole number":    `{"npuNics":[{"npuId":"0"}]}`,
		`npuId 0: nicNames: "a, b" is not a`: `{"npuNics":[{"npuId":0,"nicNames":["a, b"]}]}`,
	} {
		h := newUBHost(t)
		h.write(MappingPath, text)
		h.equal(h.expect(h.settle(), "hhhhhhhh", filepath.Base(MappingPath)+": "+cause).RoCE.Addresses[0], "[203.0.113.1 203.0.113.3]")
	}
}

func TestBrokenEditKeepsTheLastGoodConfiguration(t *testing.T) {
	h := newUBHost(t)
	before := h.settle()
	h.write(ConfigPath, "{")
	h.equal(h.expect(h.settle(), "hhhhhhhh", "not valid JSON").Info, fmt.Sprint(before.Info))
}

func checkNames(t *testing.T, names []string) {
	for _, name := range names {
		if !filepath.IsLocal(name) || filepath.Base(name) != name || name == "." || isVacancy(name) {
			t.Fatalf("accepted the name %q", name)
		}
	}
}

func FuzzSelection(f *testing.F) {
	f.Add([]byte(ubConfig(`"vendor":["0x10B5"],"deviceIds":["1825"],"devices":["enps1"]`)))
	f.Fuzz(func(t *testing.T, text []byte) {
		if s, err := parseSelection(text); err == nil {
			checkNames(t, s.names)
			if s.selects(nic{vendor: "other", device: "other"}) {
				t.Fatal("selects any hardware")
			}
		}
	})
}

func FuzzMapping(f *testing.F) {
	f.Add([]byte(`{"npuNics":[{"npuId":0,"nicNames":["ens0f0","bond0.100"]}]}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		if m, err := parseMapping(text); err == nil {
			for _, names := range *m {
				checkNames(t, names)
			}
		}
	})
}
