package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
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

func TestFlagsAreInheritedOnlyFromThePluginInThisContainer(t *testing.T) {
	type process struct{ namespace, user, line string }
	ours := func(line string) process { return process{"mnt:[2]", "0", line} }
	const volcano = "/usr/local/bin/device-plugin -volcanoType=true -shareDevCount=9"
	for name, c := range map[string]struct {
		processes []process
		want      string
	}{
		"first process":     {[]process{ours(volcano)}, "those of process 1: -volcanoType"},
		"hostPID":           {[]process{{"mnt:[1]", "0", "/sbin/init"}, {"mnt:[3]", "0", "nvidia-device-plugin -x"}, ours(volcano)}, "those of process 3:"},
		"probe and fork":    {[]process{ours("device-plugin probe live"), ours(volcano), ours(volcano)}, "those of process 2:"},
		"another container": {[]process{{"mnt:[3]", "0", volcano}}, "No flags were inherited: no plugin"},
		"another user":      {[]process{{"mnt:[2]", "1000", volcano}}, "No flags were inherited: no plugin"},
		"no plugin":         {[]process{ours("/sbin/init -volcanoType=true"), ours(volcano + " doctor"), ours("")}, "No flags were inherited: no plugin"},
		"two plugins":       {[]process{ours(volcano), ours("device-plugin")}, "No flags were inherited: several"},
		"unknown flag":      {[]process{ours(volcano + " -unheardOf -logLevel=0")}, "No flags were inherited: those of process 1 cannot"},
	} {
		t.Run(name, func(t *testing.T) {
			h := &host{T: t, root: t.TempDir()}
			add := func(dir string, p process) {
				h.write(dir+"/cmdline", strings.ReplaceAll(p.line+" ", " ", "\x00"))
				h.write(dir+"/status", "Name:\t"+dir+"\nUid:\t"+p.user+"\n")
				h.must(errors.Join(os.Mkdir(h.path(dir+"/ns"), 0o755), os.Symlink(p.namespace, h.path(dir+"/ns/mnt"))))
			}
			add("self", ours("device-plugin doctor"))
			for i, p := range c.processes {
				add(strconv.Itoa(i+1), p)
			}
			var said strings.Builder
			s := newSettings()
			app := &cli.App{Flags: s.flags(), ErrWriter: &said, Commands: []*cli.Command{{Name: "doctor", Action: func(c *cli.Context) error {
				inherit(c, h.root)
				return nil
			}}}}
			h.must(app.Run([]string{"", "-shareDevCount=3", "doctor"}))
			h.contains(said.String(), c.want)
			if s.options.Volcano != strings.HasPrefix(c.want, "those") || s.options.Shares != 3 {
				t.Errorf("Volcano %v, shares %d", s.options.Volcano, s.options.Shares)
			}
		})
	}
}

func TestDoctorTakesTheFlagsAndTheRuntimeOfTheRunningPlugin(t *testing.T) {
	h := newHost(t)
	doctor := func(args ...string) string {
		out, _ := h.command(append(args, "doctor")...).CombinedOutput() // This host fails other checks.
		return string(out)
	}
	h.contains(doctor("--simulate=910B"), "No flags were inherited", "containers get device nodes")
	h.env = []string{"ASCEND_DOCKER_RUNTIME=True"}
	p := h.start()
	h.env = nil
	h.contains(doctor(), fmt.Sprintf("those of process %d:", p.cmd.Process.Pid), "Ascend910B, chips: 8", "the Ascend Docker Runtime started this container")
}
