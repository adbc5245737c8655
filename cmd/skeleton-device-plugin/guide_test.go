package main

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

// The guide copies the skeleton into a module of its own, builds it without cgo
// and runs the conformance suite on it, in a test and as a binary.
func TestTheGuideLeadsToAPassingSuite(t *testing.T) {
	guide, err := os.ReadFile("../../docs/writing-a-plugin.md")
	if err != nil {
		t.Fatal(err)
	}
	var script strings.Builder
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllSubmatch(guide, -1) {
		script.Write(block[1])
	}
	// The copy goes in a temporary folder, and the times suit a quick test on a busy machine.
	cmd := exec.CommandContext(t.Context(), "sh", "-exc", strings.NewReplacer(
		"~/", `"$COPY_HOME"/`,
		"./berth-conformance ", "./berth-conformance --restart-limit=0 --quiet=50ms ",
		"./accel-plugin ", "./accel-plugin -interval=5ms ",
	).Replace(script.String()))
	cmd.Dir = "../.."
	cmd.Env = append(cmd.Environ(), "COPY_HOME="+t.TempDir(), "GOWORK=", "GOFLAGS=-buildvcs=false")
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	for _, want := range []string{"CGO_ENABLED=0", "ok  \texample.com/accel-plugin/skeleton", "16 passed, 0 failed, 1 skipped"} {
		if !strings.Contains(string(output), want) {
			t.Errorf("the output lacks %q:\n%s", want, output)
		}
	}
}
