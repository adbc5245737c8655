package deployments

import (
	"encoding/json"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/berth/berth/ascend/sim"
)

func TestMistakesAreRefusedByName(t *testing.T) {
	for setting, want := range map[string]string{
		"vulcano=true":                                          "vulcano",
		"volcano=yes":                                           "volcano",
		"image.tags=v1":                                         "tags",
		"simulate=910b":                                         "simulate",
		"inject=CDI":                                            "inject",
		"metricsPort=65536":                                     "metricsPort",
		"maxUnavailable=0":                                      "maxUnavailable",
		"maxUnavailable=0%":                                     "maxUnavailable",
		"extraArgs=-hotReset":                                   "extraArgs",
		"extraArgs={--state-dir=/s}":                            "set BERTH_STATE_DIR in extraEnv",
		"pools.a.extraArgs={-plugin-dir,/p}":                    "set kubelet.pluginDir",
		"files.faultCodes=[]":                                   "faultCodes",
		"files.faultCode=faultCode.json":                        "faultCode",
		"kubelet.pluginDir=plugins":                             "pluginDir",
		"kubelet.podResourcesDir=/data/kubelet.sock":            "podResourcesDir",
		"softShareDir=/,volcano=true":                           "softShareDir",
		"pools.a.vulcano=true":                                  "vulcano",
		"pools.a.kubelet.pluginsDir=/a":                         "pluginsDir",
		"pools.a.pools.b.volcano=true":                          "pools",
		"pools.Big.volcano=true":                                "Big",
		"pools.default.volcano=true":                            "default",
		"dynamicVNPU=true":                                      "dynamicVNPU needs volcano",
		"pools.a.softShareDir=/s":                               "pool a: softShareDir needs volcano",
		"volcano=true,dynamicVNPU=true,pools.a.softShareDir=/s": "exclude each other",
	} {
		t.Run(setting, func(t *testing.T) {
			t.Parallel()
			if _, problems, err := helm(t, "template", chart, "--set", setting); err == nil || !strings.Contains(problems, want) {
				t.Errorf("got %v, %q; want a refusal that mentions %q", err, problems, want)
			}
		})
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}

type schema struct {
	Properties, Definitions map[string]schema
	Enum                    []json.RawMessage
}

func readSchema(t *testing.T) (s schema) {
	t.Helper()
	if err := json.Unmarshal([]byte(read(t, chart+"/values.schema.json")), &s); err != nil {
		t.Fatal(err)
	}
	return s
}

func TestEveryValueIsInTheSchemaThePoolsAndTheManual(t *testing.T) {
	s, manual := readSchema(t), read(t, "../docs/install.md")
	values := slices.Sorted(maps.Keys(decode[map[string]json.RawMessage](t, read(t, chart+"/values.yaml"))))
	delete(s.Properties, "global")
	s.Definitions["pool"].Properties["pools"] = schema{}
	for _, listed := range []schema{s, s.Definitions["pool"]} {
		if diff := cmp.Diff(values, slices.Sorted(maps.Keys(listed.Properties))); diff != "" {
			t.Errorf("(-values +schema):\n%s", diff)
		}
	}
	for _, value := range values {
		if !strings.Contains(manual, "`"+value+"`") && !strings.Contains(manual, "`"+value+".") {
			t.Errorf("the manual lacks %s", value)
		}
	}
}

func TestTheSchemaKnowsTheSimulatorsProfiles(t *testing.T) {
	var listed []string
	for _, value := range readSchema(t).Properties["simulate"].Enum {
		listed = append(listed, strings.Trim(string(value), `"`))
	}
	want := append(sim.Profiles(), "")
	if diff := cmp.Diff(slices.Sorted(slices.Values(want)), slices.Compact(slices.Sorted(slices.Values(listed)))); diff != "" {
		t.Errorf("(-simulator +schema):\n%s", diff)
	}
}
