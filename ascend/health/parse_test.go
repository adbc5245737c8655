package health

import (
	"errors"
	"io/fs"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/berth/berth/ascend"
)

const testSwitchCodes = `{
"NotHandleFaultCodes": ["[0x08520003,na,L2,na]"],
"SubHealthFaultCodes": ["[0x00000001,1,cpu,na]"],
"RestartRequestFaultCodes": ["[0x00000001,2,cpu,na]"],
"PreSeparateFaultCodes": ["[0x00000001,3,cpu,na]"],
"ResetFaultCodes": ["[0x00000001,4,cpu,na]"],
"SeparateFaultCodes": ["[0x08520003,na,npu,na]", "[0x000000ab,5,na,na]"]
}`

func testDocuments() map[Document]string {
	return map[Document]string{FaultCodes: testCodes, Customization: testRules, SwitchCodes: testSwitchCodes}
}

func TestHandEditedFormsMeanTheSame(t *testing.T) {
	utf16 := func(s string) string {
		s, _ = unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(s)
		return s
	}
	for name, edit := range map[string]func(string) string{
		"byte-order mark": func(s string) string { return "\uFEFF" + s },
		"UTF-16":          utf16,
		"CRLF":            strings.NewReplacer("\n", "\r\n").Replace,
		"lower case":      strings.ToLower,
		"upper case":      strings.ToUpper,
		"0x":              strings.NewReplacer(`"8`, `"0x8`, `"7`, `"0X7`, `"02`, `"0x02`, "[0x", "[").Replace,
		"spaces":          strings.NewReplacer(`["`, `[" `, `"]`, "\u00a0\"]", ",na", " , na", `":`, ` ":`, `NPU"`, `NPU "`).Replace,
	} {
		for document, text := range testDocuments() {
			want, got := parse(document, "x", []byte(text)), parse(document, "x", []byte(edit(text)))
			if !want.usable() || !reflect.DeepEqual(got, want) {
				t.Errorf("%s with %s gives %s %q", document, name, got.text, got.problems)
			}
		}
	}
}

func TestRefusedDocuments(t *testing.T) {
	for _, row := range []struct {
		document   Document
		text, want string
	}{
		{FaultCodes, " \r\n", "it is empty"},
		{FaultCodes, "null", "want an object"},
		{FaultCodes, `["80E21007"]`, "want an object"},
		{FaultCodes, "{}", "none of the expected keys"},
		{FaultCodes, `{"SeparateNPUCodes":null}`, "none of the expected keys"},
		{FaultCodes, testRules, "none of the expected keys"},
		{FaultCodes, "{\n\"SeparateNPUCodes\": [\n\"1\",\n]}", "line 3: no comma may follow"},
		{FaultCodes, "{\n// mine\n}", `line 2, at "// mine"`},
		{FaultCodes, "{\n\"SeparateNPUCodes\": [", "line 2"},
		{FaultCodes, testCodes + "}", "line 10"},
		{FaultCodes, `{"RestartNPUCodes":["1"],"SeperateNPUCodes":["2"]}`, `"SeperateNPUCodes": is it meant to be SeparateNPUCodes`},
		{FaultCodes, `{"SeparateNPUCodes":["1"],"separatenpucodes":[]}`, "SeparateNPUCodes appears twice"},
		{FaultCodes, `{"SeparateNPUCodes":[81078603]}`, "SeparateNPUCodes: want a list of quoted codes, but found a JSON number"},
		{FaultCodes, `{"SeparateNPUCodes":["1,2"]}`, "none of its entries is valid"},
		{FaultCodes, testCodes + strings.Repeat(" ", maxDocument), "larger than 10 MiB"},
		{Customization, "{}", "none of the expected keys"},
		{Customization, `{"FaultFrequncy":[],"FaultDuration":[]}`, "meant to be FaultFrequency"},
		{Customization, `{"FaultDuration":[{"FaultTimout":20}]}`, "rule 1: unknown key"},
		{Customization, `{"FaultFrequency":[{},{"Times":"2"}]}`, "FaultFrequency, rule 2: Times: want a number"},
		{Customization, `{"GraceTolerance":[]}`, "GraceTolerance: want an object"},
		{SwitchCodes, `{"SeparateFaultCodes":"[0x1,na,na,na]"}`, "SeparateFaultCodes: want a list"},
	} {
		t.Run(row.want, func(t *testing.T) {
			got := parse(row.document, "the.json", []byte(row.text))
			equal(t, "usable", got.usable(), false)
			mentions(t, got.problems, "the.json is not used", row.want)
		})
	}
}

func TestCodeLevels(t *testing.T) {
	for _, row := range []struct {
		text    string
		code    ascend.FaultCode
		level   ascend.Level
		problem string
	}{
		{`"SeparateNPUCodes":["a"],"RestartNPUCodes":["A"]`, 0xA, ascend.SeparateNPU, ""},
		{`"SubHealthFaultCodes":["a"],"NotHandleFaultCodes":["A"]`, 0xA, ascend.SubHealthFault, ""},
		{`"SubHealthFaultNetworkCodes":["110001024"]`, 0x110001024, ascend.SubHealthFault, ""},
		{`"SeparateNPUCodes":["81078603"]`, linkDown, ascend.SeparateNPU, ""},
		{`"RestartNPUCodes":["81078603"]`, linkDown, ascend.NotHandleFault, "counts as NotHandleFault"},
		{`"SubHealthFaultCodes":["81078603","1"]`, linkDown, ascend.PreSeparateNPU, "belongs under"},
		{`"SeparateNPUNetworkCodes":["81078603","1"]`, 1, ascend.NormalNPU, "1 is not a network code"},
		{`"RestartNPUCodes":["8OE21007","1"]`, 1, ascend.RestartNPU, `RestartNPUCodes: entry skipped: "8OE21007"`},
		{`"RestartNPUCodes":["1234567890","1"]`, 0x1234567890, ascend.NormalNPU, "up to 9 hex digits"},
		{`"RestartNPUCodes":["1"],"Comment":"x"`, 1, ascend.RestartNPU, `unknown key "Comment"`},
		{`"RestartNPUCodes":["1"` + strings.Repeat(`,""`, 50) + `]`, 1, ascend.RestartNPU, "and 30 more problems"},
	} {
		got := parse(FaultCodes, "x", []byte("{"+row.text+"}"))
		level, _ := got.fixedLevel(row.code)
		equal(t, row.text, level, row.level)
		equal(t, "problems of "+row.text, len(got.problems) > 0, row.problem != "")
		mentions(t, got.problems, row.problem)
	}
}

func TestInvalidRulesAreDroppedAndReported(t *testing.T) {
	const frequency, duration = `{"FaultFrequency":[{"EventId":["1"],`, `{"FaultDuration":[{"EventId":["1"],`
	for text, want := range map[string]string{
		frequency + `"TimeWindow":59,"Times":1,"FaultHandling":"ManuallySeparateNPU"`:                       "TimeWindow is 59",
		frequency + `"TimeWindow":60,"Times":101,"FaultHandling":"ManuallySeparateNPU"`:                     "Times is 101",
		frequency + `"TimeWindow":60,"Times":1.5,"FaultHandling":"ManuallySeparateNPU"`:                     "Times is 1.5",
		frequency + `"TimeWindow":60,"Times":1,"FaultHandling":"NormalNPU"`:                                 `FaultHandling "NormalNPU"`,
		frequency + `"TimeWindow":60,"Times":1,"FaultHandling":"SeparateNPU"`:                               "needs a ReleaseTimeWindow",
		frequency + `"TimeWindow":60,"Times":1,"FaultHandling":"RestartNPU","ReleaseTimeWindow":59`:         "ReleaseTimeWindow is 59",
		frequency + `"TimeWindow":60,"Times":1,"FaultHandling":"RestartNPU","ReleaseTimeWindow":4294967296`: "needs a ReleaseTimeWindow",
		duration + `"FaultTimeout":601,"FaultHandling":"SeparateNPU"`:                                       "FaultTimeout is 601",
		duration + `"RecoverTimeout":-1,"FaultHandling":"SeparateNPU"`:                                      "RecoverTimeout is -1",
		duration + `"FaultHandling":"ManuallySeparateNPU"`:                                                  "FaultHandling",
		`{"FaultDuration":[{"FaultHandling":"SeparateNPU"`:                                                  "names no code",
	} {
		got := parse(Customization, "x", []byte(text+"}]}"))
		mentions(t, got.problems, "rule 1: dropped", want)
		equal(t, "rules", len(got.rules.frequency)+len(got.rules.duration), 0)
	}
}

func TestFirstValidRuleWins(t *testing.T) {
	got := parse(Customization, "x", []byte(`{"FaultDuration":[
		{"EventId":["1"],"FaultTimeout":999,"FaultHandling":"RestartNPU"},
		{"EventId":["1"],"FaultTimeout":2,"FaultHandling":"RestartNPU"},
		{"EventId":["01"],"FaultTimeout":3,"FaultHandling":"RestartNPU"}]}`))
	equal(t, "timeout", got.rules.duration[1].window, 2*time.Second)
	mentions(t, got.problems, "rule 3: EventId skipped: 01 already has a rule")
}

func TestGraceFallsBackSettingBySetting(t *testing.T) {
	got := parse(Customization, "x", []byte(`{"GraceTolerance":{"WaitProcessReadCMTime":5,"WaitDeviceResetTime":181}}`))
	equal(t, "grace", got.Grace(), Grace{150 * time.Second, 5 * time.Second, 15 * time.Second})
	mentions(t, got.problems, "WaitDeviceResetTime is 181", "using 150")
}

func TestBadSwitchEntriesAreSkipped(t *testing.T) {
	got := parse(SwitchCodes, "x", []byte(`{"ResetFaultCodes":["[1,2,L2,na]","0x1,2,L2,na","[1,2,L2]","[1,x,L2,na]","[1,2,gpu,na]"]}`))
	equal(t, "codes", got.switches, map[string]SwitchLevel{"[0x00000001,2,L2,na]": SwitchSeparate})
	equal(t, "problems", len(got.problems), 4)
}

func TestSampleTables(t *testing.T) {
	const dir = "../../../shared/samples/mindcluster"
	if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) {
		t.Skip("the sample tables are absent")
	}
	sources := NewSources(dir, nil)
	equal(t, "problems", sources.Problems(), nil)
	config := sources.Config()
	equal(t, "sizes", []int{len(config.codes), len(config.rules.frequency), len(config.rules.duration), len(config.switches)}, []int{385, 43, 2, 30})
	equal(t, "a code that is listed twice", config.codes[0xA2301001].level, ascend.SeparateNPU)
	fourFaultyChips(t, config)
}

func fuzzDocument(f *testing.F, document Document) {
	for _, text := range testDocuments() {
		f.Add([]byte(text))
	}
	f.Add([]byte(`{"GraceTolerance":{"WaitDeviceResetTime":60},"SeparateNPUCodes":[null,"01","1"],"ResetFaultCodes":[]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		got := parse(document, "x", data)
		if !got.usable() {
			mentions(t, got.problems, "x is not used")
		} else if again := parse(document, "x", []byte(got.text)); !reflect.DeepEqual(again.Config, got.Config) {
			t.Fatalf("the saved form %s means something else: %q", got.text, again.problems)
		}
	})
}

func FuzzFaultCodes(f *testing.F)    { fuzzDocument(f, FaultCodes) }
func FuzzCustomization(f *testing.F) { fuzzDocument(f, Customization) }
func FuzzSwitchCodes(f *testing.F)   { fuzzDocument(f, SwitchCodes) }
