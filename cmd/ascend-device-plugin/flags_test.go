package main

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/urfave/cli/v2"

	"github.com/berth/berth/ascend/a5"
	"github.com/berth/berth/test/apitest"
)

const flagsPage = "../../docs/flags.md"

var update = flag.Bool("update", false, "rewrite the tables of "+flagsPage) //nolint:gochecknoglobals // Test flags have to be.

type numberFlag struct {
	name                 string
	initial, least, most int
}

// mindClusterNumbers has the wider range where its releases differ.
func mindClusterNumbers() []numberFlag {
	return []numberFlag{
		{"listWatchPeriod", 5, 3, 1800}, {"hotReset", -1, -1, 2}, {"thirdPartyScanDelay", 300, 0, 1<<31 - 1},
		{"deviceResetTimeout", 60, 10, 600}, {"linkdownTimeout", 30, 1, 30}, {"shareDevCount", 1, 1, 100},
		{"logLevel", 0, -1, 3}, {"maxAge", 7, 7, 700}, {"maxBackups", 30, 1, 180}, {"healthz-address", 11251, 1025, 65535},
	}
}

func numbersAt(value func(numberFlag) int) (args []string) {
	for _, f := range mindClusterNumbers() {
		args = append(args, fmt.Sprintf("-%s=%d", f.name, value(f)))
	}
	return args
}

func TestMindClusterFlagsHaveTheirDefaults(t *testing.T) {
	h := newHost(t)
	defaults := map[string]string{
		"version": "false", "volcanoType": "false", "presetVirtualDevice": "true", "useAscendDocker": "true", "autoStowing": "true",
		"softShareDevConfigDir": "", "useSingleDieMode": "false", "use310PMixedInsert": "false", "enableSlowNode": "false",
		"dealWatchHandler": "false", "checkCachedPods": "true", "fdFlag": "false", "getPodFromKubelet": "false",
		"logFile": "/var/log/mindx-dl/devicePlugin/devicePlugin.log", "edgeLogFile": "/var/alog/AtlasEdge_log/devicePlugin.log",
		"enable-healthz": "false", "tls-cert-file": "", "tls-private-key-file": "",
	}
	for _, f := range mindClusterNumbers() {
		defaults[f.name] = fmt.Sprint(f.initial)
	}
	help, args := h.exits(0, "-h"), []string{}
	for name, want := range defaults {
		line := regexp.MustCompile(`(?m)^ +--` + name + ` .*?(?:\(default: "?(.*?)"?\))?$`).FindStringSubmatch(help)
		if line == nil || line[1] != want {
			t.Errorf("-%s: the help has %q, want the default %q", name, line, want)
		}
		args = append(args, "-"+name+"="+want)
	}
	h.start(append(args, "-logFile="+h.path("log"))...)
}

func TestNumbersAreAcceptedToTheEndsOfTheirRanges(t *testing.T) {
	h := newHost(t)
	h.start(numbersAt(func(f numberFlag) int { return f.least })...).stop(syscall.SIGTERM)
	h.must(h.kubelet.AwaitGone(h.ctx, res910))
	h.launch(append(numbersAt(func(f numberFlag) int { return f.most }), "--simulate=910B")...)
	h.awaitHealthy(8)
}

func TestAllProblemsAreReportedTogether(t *testing.T) {
	h := newHost(t)
	h.env = []string{"NODE_NAME=Not_A_Node"}
	for _, value := range []func(numberFlag) int{func(f numberFlag) int { return f.least - 1 }, func(f numberFlag) int { return f.most + 1 }} {
		stderr := h.exits(2, append(numbersAt(value), "--inject=magic", "--log-format=xml", "--simulate=999", "-presetVirtualDevice=false", "--metrics-address=9400")...)
		h.contains(stderr, "--inject is", "--log-format is", "--simulate:", "needs -volcanoType=true", "NODE_NAME is", "--metrics-address is")
		for _, f := range mindClusterNumbers() {
			h.contains(stderr, fmt.Sprintf(`-%s is "%d"`, f.name, value(f)))
		}
	}
	h.contains(h.exits(2, "-hotReset=soon", "-volcanotype"), `-hotReset is "soon"`, "not defined: -volcanotype")
	if registrations := h.kubelet.Registrations(); len(registrations) > 0 {
		t.Errorf("registered all the same: %v", registrations)
	}
}

func TestRefusedCombinationsAreNamedAndDocumented(t *testing.T) {
	h := newHost(t)
	page, err := os.ReadFile(flagsPage)
	h.must(err)
	for line, want := range map[string]string{
		"-presetVirtualDevice=false":                               "-presetVirtualDevice=false needs -volcanoType=true",
		"-presetVirtualDevice=false -volcanoType -shareDevCount=2": "-presetVirtualDevice=false cannot be combined with -shareDevCount above 1",
		"-use310PMixedInsert -volcanoType":                         "-use310PMixedInsert cannot be combined with -volcanoType=true",
		"-use310PMixedInsert -shareDevCount=2":                     "-use310PMixedInsert cannot be combined with -shareDevCount above 1",
		"-softShareDevConfigDir=/s -volcanoType":                   "-softShareDevConfigDir needs -shareDevCount=100",
		"-softShareDevConfigDir=/s -shareDevCount=100":             "-softShareDevConfigDir needs -volcanoType=true",
		"-softShareDevConfigDir=s -shareDevCount=100 -volcanoType": "-softShareDevConfigDir must be an absolute path",
		"-logFile=" + h.root + "/a/../log":                         `-logFile must contain neither ".." nor "./"`,
		"-edgeLogFile=" + h.root + "/./log":                        `-edgeLogFile must contain neither ".." nor "./"`,
		"--tls-cert-file=cert":                                     "--tls-cert-file and --tls-private-key-file must be given together",
		"--enable-healthz --metrics-address=127.0.0.1:11251":       "--metrics-address and --healthz-address need different ports",
	} {
		if got := h.exits(2, strings.Fields(line)...); got != want+"\n" {
			t.Errorf("%s: got %q, want %q", line, got, want)
		}
		h.contains(strings.ReplaceAll(string(page), "`", ""), want)
	}
	h.contains(h.exits(2, "--enable-healthz", "--tls-cert-file="+h.path("cert"), "--tls-private-key-file="+h.path("key")), h.path("cert"))
}

func TestModesThatTheNodeCannotHaveEndTheStart(t *testing.T) {
	h := newHost(t)
	for line, want := range map[string]string{
		"--simulate=910 -volcanoType -presetVirtualDevice=false":                     "-presetVirtualDevice=false needs a 310P",
		"--simulate=910B -use310PMixedInsert":                                        "-use310PMixedInsert needs cards",
		"--simulate=910B -volcanoType -shareDevCount=100 -softShareDevConfigDir=/s/": "soft share needs the host's folder /s",
		"--simulate=910B -volcanoType --wait-for-npus":                               "-volcanoType needs the API server",
	} {
		h.contains(h.exits(1, strings.Fields(line)...), want)
	}
}

func TestLeftoverArgumentsAreRefused(t *testing.T) {
	h := newHost(t)
	for line, want := range map[string]string{
		"-volcanoType false": `"false" is neither a command nor a flag`,
		"stauts":             `"stauts" is neither a command nor a flag`,
		"demo now":           "demo takes no arguments",
		"status all":         "status takes no arguments",
		"status -o yaml":     "must be one of text, json",
		"cordon":             "cordon takes CHIP",
		"cordon a b":         "cordon takes CHIP",
		"cordon a --why=b":   "not defined: -why",
		"cordon a --reason":  "needs an argument",
		"fault raise a":      "raise takes CHIP CODE",
		"probe":              "followed by live or ready",
		"probe alive":        "followed by live or ready",
	} {
		h.contains(h.exits(2, strings.Fields(line)...), want)
	}
}

func TestMindClusterCommandLinesStart(t *testing.T) {
	for _, line := range []string{
		"-useAscendDocker=true",
		"-useAscendDocker=true -volcanoType=true",
		"-useAscendDocker=true -volcanoType=true -presetVirtualDevice=true",
		"-useAscendDocker=false -volcanoType=true -presetVirtualDevice=true",
		"--enable-healthz=true --healthz-address=PORT",
		"-volcanoType=true -presetVirtualDevice=true --enable-healthz=true --healthz-address=PORT",
	} {
		t.Run(line, func(t *testing.T) {
			h := newHost(t)
			h.env = []string{"NODE_NAME=node-1", "HOST_IP=127.0.0.1", "ASCEND_DOCKER_RUNTIME=True"}
			args := strings.Fields(strings.Replace(line, "PORT", h.freePort(), 1))
			p := h.start(append(args, "-logFile="+h.path("log"), "-logLevel=0", "--kubeconfig="+apitest.Start(t).Kubeconfig)...)
			h.awaitHealthy(8)
			h.contains(p.log(), `get their chips by \"env\"`)
		})
	}
}

func TestUnneededFlagsAreLogged(t *testing.T) {
	h := newHost(t)
	flags := []string{"-dealWatchHandler", "-checkCachedPods", "-getPodFromKubelet", "-useAscendDocker=false", "-thirdPartyScanDelay=1", "-healthz-address=2000", "-maxAge=8"}
	log := h.start(flags...).log()
	for _, given := range flags {
		name, _, _ := strings.Cut(given, "=")
		h.contains(log, name+" is not needed")
	}
	if got := strings.Count(log, "is not needed"); got != len(flags) {
		t.Errorf("%d flags were called unneeded, want %d", got, len(flags))
	}
}

func TestFlagsPageIsCurrent(t *testing.T) {
	h := newHost(t)
	text, err := os.ReadFile(flagsPage)
	h.must(err)
	const begin, end = "<!-- go test ./cmd/ascend-device-plugin -run FlagsPage -update -->\n", "\n<!-- end -->"
	before, rest, _ := strings.Cut(string(text), begin)
	_, after, _ := strings.Cut(rest, end)
	want := before + begin + flagTables() + end + after
	if *update {
		h.must(os.WriteFile(flagsPage, []byte(want), 0o644))
	} else if diff := cmp.Diff(want, string(text)); diff != "" {
		t.Errorf("run this test with -update (-want +got):\n%s", diff)
	}

	named := []string{stateDirEnv, hostRootEnv, a5.RASEnv}
	sources, err := filepath.Glob("*.go")
	h.must(err)
	for _, name := range slices.DeleteFunc(sources, func(name string) bool { return strings.HasSuffix(name, "_test.go") }) {
		source, err := os.ReadFile(name)
		h.must(err)
		for _, match := range regexp.MustCompile(`Getenv\("(\w+)"\)|syscall\.(SIG\w+)`).FindAllStringSubmatch(string(source), -1) {
			named = append(named, match[1]+match[2])
		}
	}
	for _, command := range newApp(nil).Commands {
		named = append(named, command.Name)
	}
	for _, name := range named {
		h.contains(before+after, "`"+name+"`")
	}
}

func flagTables() string {
	var out strings.Builder
	category := "none yet"
	for _, f := range newSettings().flags() {
		if next := f.(cli.CategorizableFlag).GetCategory(); next != category {
			if category = next; category == "" {
				next = "General"
			}
			fmt.Fprintf(&out, "\n### %s\n\n| Flag | Default | Meaning |\n|---|---|---|\n", next)
		}
		name, doc := "-"+f.Names()[0], f.(cli.DocGenerationFlag)
		if name == strings.ToLower(name) {
			name = "-" + name
		}
		initial := doc.GetValue()
		if on, ok := f.(*cli.BoolFlag); ok {
			initial = fmt.Sprint(on.Value)
		}
		if initial != "" {
			initial = "`" + initial + "`"
		}
		fmt.Fprintf(&out, "| `%s` | %s | %s |\n", name, initial, doc.GetUsage())
	}
	return out.String()
}
