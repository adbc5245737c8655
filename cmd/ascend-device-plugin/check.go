package main

import (
	"crypto/tls"
	"errors"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/berth/berth/ascend/a5"
	"github.com/berth/berth/ascend/sim"
	plugin "github.com/berth/berth/vendors/ascend"
)

// finish completes the options from the flags and the environment, and returns
// everything that is wrong with them.
func (s *settings) finish(c *cli.Context) error {
	o := &s.options
	o.DynamicVNPU, o.HoldRecovered, o.PackShares = !s.preset, !s.autoStowing, s.sharePolicy == "pack"
	o.Period, o.StartTimeout = seconds(s.period), seconds(s.startTimeout)
	o.HotReset, o.RescanDelay = s.hotReset >= 0, seconds(s.scanDelay)
	if s.hotReset > 0 {
		o.ResetDelay = time.Minute
	}
	if c.IsSet("linkdownTimeout") {
		o.LinkDownTimeout = seconds(s.linkDownTimeout)
	}
	if s.healthz {
		o.HealthzAddress = ":" + strconv.Itoa(s.healthzPort)
	}
	o.EIDLayout, _ = a5.ParseLayout(s.eidLayout) // The flag has checked it.
	o.NodeName, o.PodName = os.Getenv("NODE_NAME"), os.Getenv("HOSTNAME")
	o.AscendRuntime, o.RASDir = os.Getenv("ASCEND_DOCKER_RUNTIME") == "True", os.Getenv(a5.RASEnv)
	if !isObjectName(o.PodName) {
		o.PodName = ""
	}
	switch {
	case o.FusionDirector:
		s.log.file = s.edgeLogFile
	case c.IsSet("logFile"):
		s.log.file = s.logFile
	}
	if s.simulate != "" && o.Inject == plugin.InjectAuto && !c.IsSet("host-root") {
		o.Inject = plugin.InjectEnv // Simulated chips have no device nodes.
	}
	s.check(c)
	s.note(c)
	return errors.Join(s.problems...)
}

func seconds(n int) time.Duration { return time.Duration(n) * time.Second }

func isObjectName(name string) bool {
	const label = `[a-z0-9]([-a-z0-9]*[a-z0-9])?`
	return len(name) <= 230 && regexp.MustCompile(`^`+label+`(\.`+label+`)*$`).MatchString(name)
}

func (s *settings) check(c *cli.Context) {
	o := s.options
	if c.Args().Present() {
		s.problem(`%q is neither a command nor a flag; a switch takes its value as in "-volcanoType=false"`, c.Args().First())
	}
	if c.IsSet("simulate") {
		if _, err := sim.Lookup(s.simulate); err != nil {
			s.problem("--simulate: %w", err)
		}
	}
	if o.NodeName != "" && !isObjectName(o.NodeName) {
		s.problem("NODE_NAME is %.240q, but must be a lower-case DNS name of at most 230 bytes", o.NodeName)
	}
	if o.MetricsAddress != "" {
		_, port, _ := net.SplitHostPort(o.MetricsAddress)
		if _, err := strconv.ParseUint(port, 10, 16); err != nil {
			s.problem(`--metrics-address is %q, but must be HOST:PORT, as in "127.0.0.1:9400" or ":9400"`, o.MetricsAddress)
		}
	}
	if s.healthz && o.CertFile != "" && o.KeyFile != "" {
		if _, err := tls.LoadX509KeyPair(o.CertFile, o.KeyFile); err != nil {
			s.problem("--tls-cert-file and --tls-private-key-file cannot be used: %w", err)
		}
	}
	soft := o.SoftShareDir != ""
	unclean := func(path string) bool { return strings.Contains(path, "..") || strings.Contains(path, "./") }
	for _, rule := range []struct {
		broken bool
		text   string
	}{
		{o.DynamicVNPU && !o.Volcano, "-presetVirtualDevice=false needs -volcanoType=true"},
		{o.DynamicVNPU && o.Shares > 1, "-presetVirtualDevice=false cannot be combined with -shareDevCount above 1"},
		{o.MixedInsert && o.Volcano, "-use310PMixedInsert cannot be combined with -volcanoType=true"},
		{o.MixedInsert && o.Shares > 1, "-use310PMixedInsert cannot be combined with -shareDevCount above 1"},
		{soft && o.Shares != 100, "-softShareDevConfigDir needs -shareDevCount=100"},
		{soft && !o.Volcano, "-softShareDevConfigDir needs -volcanoType=true"},
		{soft && !filepath.IsAbs(o.SoftShareDir), "-softShareDevConfigDir must be an absolute path"},
		{unclean(s.logFile), `-logFile must contain neither ".." nor "./"`},
		{unclean(s.edgeLogFile), `-edgeLogFile must contain neither ".." nor "./"`},
		{(o.CertFile == "") != (o.KeyFile == ""), "--tls-cert-file and --tls-private-key-file must be given together"},
		{s.healthz && strings.HasSuffix(o.MetricsAddress, o.HealthzAddress), "--metrics-address and --healthz-address need different ports"},
	} {
		if rule.broken {
			s.problems = append(s.problems, errors.New(rule.text))
		}
	}
}

// note explains the flags that were given but change nothing.
func (s *settings) note(c *cli.Context) {
	o := s.options
	for _, rule := range []struct {
		idle  bool
		why   string
		flags []string
	}{
		{true, "the plugin keeps its view of pods right by itself", []string{"dealWatchHandler", "checkCachedPods", "getPodFromKubelet"}},
		{true, "as in MindCluster, ASCEND_DOCKER_RUNTIME decides; --inject overrides it", []string{"useAscendDocker"}},
		{s.hotReset == -1, "-hotReset is off", []string{"thirdPartyScanDelay"}},
		{o.WaitForNPUs, "--wait-for-npus waits for as long as it takes", []string{"deviceResetTimeout"}},
		{!s.healthz, "--enable-healthz is off", []string{"healthz-address", "tls-cert-file", "tls-private-key-file"}},
		{s.log.file == "", "there is no log file", []string{"maxAge", "maxBackups"}},
		{!o.FusionDirector, "-fdFlag is off", []string{"edgeLogFile"}},
		{o.FusionDirector, "-fdFlag logs to -edgeLogFile", []string{"logFile"}},
		{o.Shares == 1 || o.Volcano, "the kubelet chooses no shares", []string{"share-policy"}},
	} {
		for _, flag := range rule.flags {
			if rule.idle && c.IsSet(flag) {
				s.notes = append(s.notes, "-"+flag+" is not needed and has no effect: "+rule.why)
			}
		}
	}
	if s.hotReset == 1 {
		s.notes = append(s.notes, "-hotReset=1 works as 2: no chip is reset under a running job, and reset-config ConfigMaps are not written, "+
			"so a job on a faulty chip is rescheduled instead of resuming in place")
	}
	if s.simulate != "" {
		s.notes = append(s.notes, "The chips are SIMULATED, from the profile "+s.simulate)
	}
}
