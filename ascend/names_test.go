package ascend_test

import (
	"strings"
	"testing"

	"github.com/berth/berth/ascend"
)

func TestFamilyOf(t *testing.T) {
	for _, tc := range []struct {
		name  string
		board ascend.BoardID
		want  ascend.Family
	}{
		{"310P3", 0, ascend.Family310P}, {"I2", 0, ascend.Family310P}, {"310B1", 0, ascend.Family310B}, {"310", 0, ascend.Family310},
		{"910B3", 0, ascend.Family910B}, {"910B2C", 0, ascend.Family910B}, {"A2G3", 0, ascend.Family910B},
		{"910A", 0, ascend.Family910}, {"910ProB", 0, ascend.Family910}, {"910B", 0, ascend.Family910},
		{"anything", 0xb1, ascend.FamilyA3}, {"Ascend950PR", 0x28, ascend.FamilyA5}, {"Ascend910B3", 0, ""}, {"", 0, ""},
	} {
		if got, err := ascend.FamilyOf(tc.name, tc.board); got != tc.want || (err != nil) != (tc.want == "") {
			t.Errorf("FamilyOf(%q, %#x) = %q, %v; want %q", tc.name, tc.board, got, err, tc.want)
		}
	}
}

func TestVNPUNames(t *testing.T) {
	for family, want := range map[ascend.Family]string{
		ascend.Family310P: "1c 2c 2c.1cpu 4c 4c.3cpu 4c.3cpu.ndvpp 4c.4cpu.dvpp",
		ascend.Family910:  "1c 2c 4c 8c 16c",
		ascend.Family910B: "3c.1cpu.8g 5c.1cpu.8g 5c.1cpu.16g 6c.1cpu.16g 10c.3cpu.16g 10c.3cpu.16g.ndvpp 10c.4cpu.16g.dvpp 10c.3cpu.32g 12c.3cpu.32g",
		ascend.FamilyA3:   "5c.1cpu.16g 6c.1cpu.16g 10c.3cpu.32g 12c.3cpu.32g",
	} {
		names, traits, suffixes := ascend.NamesOf(family), family.Traits(), strings.Fields(want)
		if len(suffixes) != len(traits.Templates) {
			t.Fatalf("%s has the templates %v", family, traits.Templates)
		}
		for i, template := range traits.Templates {
			device, stem := ascend.Device{Chip: 2, VNPU: 132, Template: template}, traits.Base+"-"+suffixes[i]
			name := names.Device(device)
			parsed, err := names.Parse(name)
			if resource := names.ForTemplate(template).Resource; string(name) != stem+"-132-2" || string(resource) != "huawei.com/"+stem || parsed != device {
				t.Errorf("%s on %s is %s of %s, which parses as %v, %v", template, family, name, resource, parsed, err)
			}
		}
	}
}

func TestBehind(t *testing.T) {
	names := ascend.NamesOf(ascend.Family310P)
	for name, want := range map[ascend.DeviceName]ascend.PhysicalID{
		"Ascend310P-5": 5, "Ascend310P-1-7": 1, "Ascend310P-VPro-5": 5, "Ascend310P-2c-100-3": 3,
		"Ascend310P-05": -1, "Ascend310P--1": -1, "Ascend310P-1-x": -1, "Ascend310P-2c-100-3-1": -1, "Ascend310-1": -1, "npu-core-1": -1, "0": -1, "": -1,
	} {
		if device, ok := names.Behind(name); ok != (want >= 0) || ok && device.Chip != want {
			t.Errorf("Behind(%q) = %v, %v", name, device, ok)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{"Ascend910-3", "Ascend910-10c.3cpu.16g.ndvpp-132-2", "Ascend910-0-99", "Ascend910-+1", "-"} {
		f.Add(seed)
	}
	names := ascend.NamesOf(ascend.Family910B)
	f.Fuzz(func(t *testing.T, text string) {
		name := ascend.DeviceName(text)
		device, err := names.Parse(name)
		if behind, ok := names.Behind(name); err == nil && (names.Device(device) != name || !ok || behind != device) {
			t.Errorf("%q parses as %v, which is named %q", name, device, names.Device(device))
		}
	})
}

const renamed = `{"ResourceType":"Ascend910","DevicePublicType":"example.com/xpu","DevicePublicNamePre":"xpu-"}`

func TestCustomised(t *testing.T) {
	standard := ascend.NamesOf(ascend.FamilyA3)
	for _, text := range []string{
		"[" + renamed + "]",
		"\ufeff[\r\n{\"ResourceType\":\"\",\"_note\":1},\r\n" + strings.ReplaceAll(renamed, `xpu"`, `xpu "`) + "\r\n]\r\n",
		`[{"ResourceType":"Ascend310","DevicePublicType":"huawei.com/ascend-1980","DevicePublicNamePre":"other-"},` + renamed + "]",
	} {
		got, err := standard.Customised(strings.NewReader(text))
		if err != nil || got.Resource != "example.com/xpu" || got.Chip(0) != "xpu-0" || got.Type != "Ascend910" || got.ForTemplate("vir02").Resource != "huawei.com/Ascend910-2c" {
			t.Errorf("%q gives %+v, %v", text, got, err)
		}
	}
	for text, want := range map[string]string{
		renamed: "not a JSON array",
		"":      "not a JSON array",
		"[" + renamed + `,{"ResourceType":"npu"}]`:              "entry 2: ResourceType",
		"[" + strings.Replace(renamed, "com/", "com.", 1) + "]": "entry 1: DevicePublicType",
		"[" + strings.Replace(renamed, "xpu-", "x,u-", 1) + "]": "entry 1: DevicePublicNamePre",
		"[" + renamed + strings.Repeat(" ", 1<<20) + "]":        "larger than",
	} {
		if got, err := standard.Customised(strings.NewReader(text)); got != standard || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.80q gives %+v, %v; want %q", text, got, err, want)
		}
	}
	for _, untouched := range []ascend.Names{ascend.NamesOf(ascend.FamilyA5), ascend.NamesOf(ascend.Family310).ForFusionDirector()} {
		text := "[" + renamed + "," + strings.Replace(renamed, "910", "310", 1) + "]"
		if got, err := untouched.Customised(strings.NewReader(text)); got != untouched || err != nil {
			t.Errorf("%+v became %+v, %v", untouched, got, err)
		}
	}
}

func FuzzCustomised(f *testing.F) {
	f.Add("[" + renamed + "]")
	f.Fuzz(func(t *testing.T, text string) {
		names, _ := ascend.NamesOf(ascend.Family910).Customised(strings.NewReader(text))
		if device, err := names.Parse(names.Chip(7)); err != nil || device.Chip != 7 || strings.Contains(names.Prefix, ",") {
			t.Errorf("%+v cannot name chip 7: %v", names, err)
		}
	})
}
