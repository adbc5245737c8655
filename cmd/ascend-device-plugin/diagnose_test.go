package main

import (
	"encoding/json"
	"io"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/urfave/cli/v2"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/dcmi/dcmitest"
	"github.com/berth/berth/ascend/sim"
)

func TestReportOfALibraryLoadsAsTheSameNode(t *testing.T) {
	h := newHost(t)
	h.env = append(h.env, h.driverEnv())
	h.must(dcmitest.Build(h.path(libraryDir), ""))
	for _, name := range []string{"310", "300I-Duo", "910", "910B-shuffled", "A3-shuffled", "A5-card-4P", "A5-pod"} {
		chips, err := sim.New(name)
		h.must(err)
		server, err := dcmitest.Serve(h.path("dcmi.sock"), chips)
		h.must(err)
		report := h.exits(0, "doctor", "--report")
		h.must(server.Close())
		h.write("node.json", report)

		var loaded sim.Profile
		h.must(json.Unmarshal([]byte(h.exits(0, "doctor", "--report", "--simulate", h.path("node.json"))), &loaded))
		original := chips.Profile()
		disguised := cmp.Options{
			cmpopts.IgnoreFields(ascend.Chip{}, "IP", "Die"), cmpopts.IgnoreFields(ascend.SuperPod{}, "ID", "DeviceID", "ServerIndex", "RackID"),
			cmp.Comparer(func(_, _ ascend.EID) bool { return true }),
		}
		untold := cmpopts.IgnoreFields(sim.Chip{}, "ResetGroup", "OutOfBand", "Fails")
		if diff := cmp.Diff(original, loaded, disguised, untold); diff != "" {
			t.Errorf("%s (-driver +report):\n%s", name, diff)
		}
		if last := original.Chips[len(original.Chips)-1]; strings.Contains(report, string(last.Die)) || strings.Contains(report, "198.51.100") {
			t.Errorf("%s: the report identifies the node:\n%s", name, report)
		}
	}
	h.write("node.json", h.exits(0, "--simulate=910B", "doctor", "--report"))
	h.launch("--simulate=" + h.path("node.json"))
	h.awaitHealthy(8)
}

func TestDoctorTakesFlagsOnEitherSideOfItsName(t *testing.T) {
	h := newHost(t)
	cmd := h.command("--simulate=310P", "--inject=cdi", "doctor", "-shareDevCount", "4", "--numa-hints")
	out, _ := cmd.Output() // The exit code is checked.
	if code := cmd.ProcessState.ExitCode(); code != 1 {
		t.Errorf("exit code %d, want 1", code)
	}
	h.contains(string(out), "Ascend310P, chips: 4", "FAIL  share mode", "has CDI on", h.path("plugins/kubelet.sock"))
	h.contains(h.exits(2, "doctor", "-volcanoType", "false"), `"false" is neither`)
	h.contains(h.exits(2, "compare", "--report"), "not defined: -report")
	h.contains(h.exits(2, "doctor", "-shareDevCount=0"), "1 to 100")
	h.contains(h.exits(0, "doctor", "-h"), "--report")
	h.contains(h.exits(1, "compare", "--simulate=910B"), "no API server")
}

func TestFlagsAreInheritedOnlyFromAServingPlugin(t *testing.T) {
	for line, wantVolcano := range map[string]bool{
		"/usr/local/bin/device-plugin -volcanoType=true -shareDevCount=9 ": true,
		"device-plugin -volcanoType=true doctor ":                          false,
		"device-plugin -volcanoType=true -unheardOf ":                      false,
		"/sbin/init -volcanoType=true ":                                    false,
		"":                                                                 false,
	} {
		s := newSettings()
		app := &cli.App{Flags: s.flags(), ErrWriter: io.Discard, Commands: []*cli.Command{{Name: "doctor", Action: func(c *cli.Context) error {
			inherit(c, strings.ReplaceAll(line, " ", "\x00"))
			return nil
		}}}}
		if err := app.Run([]string{"", "-shareDevCount=3", "doctor"}); err != nil || s.options.Volcano != wantVolcano || s.options.Shares != 3 {
			t.Errorf("%q: error %v, Volcano %v, shares %d", line, err, s.options.Volcano, s.options.Shares)
		}
	}
}
