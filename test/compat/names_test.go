package compat

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func TestReleasedNamesStay(t *testing.T) {
	hold(t, "testdata/names.txt", slices.Concat(commands(t), metrics(t), chartValues(t)))
}

func find(pattern, text string) [][]string {
	return regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1)
}

// commands are read from the help of the built programs.
func commands(t *testing.T) (lines []string) {
	bin, programs := t.TempDir(), []string{"ascend-device-plugin", "berth-conformance"}
	var visit func(words ...string)
	visit = func(words ...string) {
		command := strings.Join(words, " ")
		help, err := exec.CommandContext(t.Context(), filepath.Join(bin, words[0]), slices.Concat(words[1:], []string{"-h"})...).CombinedOutput()
		if err != nil {
			t.Fatalf("%s -h: %v\n%s", command, err, help)
		}
		lines = append(lines, "command "+command)
		for _, flag := range find(`(?m)^ {2,3}--?(\w[\w-]*)`, string(help)) {
			lines = append(lines, "flag "+command+" -"+flag[1])
		}
		for _, variable := range find(`\[\$(\w+)\]`, string(help)) {
			lines = append(lines, "variable "+command+" "+variable[1])
		}
		for _, section := range find(`(?s)\nCOMMANDS:\n(.*?)\n\n`, string(help)) {
			for _, sub := range find(`(?m)^ +(\w+)`, section[1]) {
				visit(slices.Concat(words, sub[1:])...)
			}
		}
	}
	for _, program := range programs {
		_, _ = os.ReadDir(root + "cmd/" + program) // go test then knows that a change there outdates a cached result.
		if output, err := exec.CommandContext(t.Context(), "go", "build", "-o", bin, root+"cmd/"+program).CombinedOutput(); err != nil {
			t.Fatalf("building %s: %v\n%s", program, err, output)
		}
		visit(program)
	}
	return lines
}

// metrics are read from the page that the plugin's own tests hold to what it exposes.
func metrics(t *testing.T) (lines []string) {
	for _, row := range find("(?m)^\\| `(berth_\\w+)` \\|(.*?)\\|", read(t, root+"docs/operating.md")) {
		lines = append(lines, "metric "+row[1])
		for _, label := range find("`(\\w+)`", row[2]) {
			lines = append(lines, "metric "+row[1]+" label "+label[1])
		}
	}
	return lines
}

type schema struct {
	Properties  map[string]schema
	Definitions map[string]schema
	Enum        []json.RawMessage
}

// chartValues are read from the schema, without which Helm refuses a value.
func chartValues(t *testing.T) []string {
	var values schema
	if err := json.Unmarshal([]byte(read(t, root+"deployments/helm/berth-ascend/values.schema.json")), &values); err != nil {
		t.Fatal(err)
	}
	return append(values.lines("value "), values.Definitions["pool"].lines("value pools.*.")...)
}

func (s schema) lines(prefix string) (lines []string) {
	for name, property := range s.Properties {
		lines = append(append(lines, prefix+name), property.lines(prefix+name+".")...)
		for _, choice := range property.Enum {
			lines = append(lines, prefix+name+" = "+string(choice))
		}
	}
	return lines
}
