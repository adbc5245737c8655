package main

import (
	"math"

	"github.com/urfave/cli/v2"

	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/podresources"
	plugin "github.com/berth/berth/vendors/ascend"
)

// These stand in for flags, so that commands run in the plugin's container need none.
const (
	stateDirEnv = "BERTH_STATE_DIR"
	hostRootEnv = "BERTH_HOST_ROOT"
)

// settings are what the flags are read into. Those that the plugin takes as they
// are go straight into options.
type settings struct {
	options plugin.Options
	log     logSettings

	version                               bool
	simulate                              string
	preset, autoStowing                   bool
	sharePolicy, eidLayout                string
	period, startTimeout, linkDownTimeout int
	hotReset, scanDelay                   int
	logFile, edgeLogFile                  string
	healthz                               bool
	healthzPort                           int

	// problems stop the start, and notes are logged.
	problems []error
	notes    []string
}

func newSettings() *settings {
	return &settings{
		options: plugin.Options{
			Shares: 1, PluginDir: framework.DefaultPluginDir, PodResourcesSocket: podresources.DefaultSocket,
			ConfigDir: health.TableDir, CDIDir: "/var/run/cdi", HostRoot: "/",
		},
		log:    logSettings{maxAge: 7, maxBackups: 30},
		preset: true, autoStowing: true, period: 5, startTimeout: 60, linkDownTimeout: 30,
		hotReset: -1, scanDelay: 300, healthzPort: 11251,
		logFile:     "/var/log/mindx-dl/devicePlugin/devicePlugin.log",
		edgeLogFile: "/var/alog/AtlasEdge_log/devicePlugin.log",
	}
}

// flags in camelCase are MindCluster's, with its defaults and ranges.
func (s *settings) flags() []cli.Flag {
	const (
		modes      = "Handing out chips"
		containers = "Containers"
		faults     = "Faults"
		paths      = "Paths"
		logs       = "Logs"
		probes     = "Probes and metrics"
		unneeded   = "Unneeded, and accepted for MindCluster's manifests"
	)
	o := &s.options
	return []cli.Flag{
		boolean("", "version", &s.version, "print the version and exit"),
		text("", "simulate", &s.simulate, "serve the simulated node `PROFILE`, a name or the path of a JSON file, instead of real chips"),
		boolean("", "wait-for-npus", &o.WaitForNPUs, "without a driver or chips, idle and look again instead of exiting"),

		boolean(modes, "volcanoType", &o.Volcano, "give each pod the chips that the Volcano scheduler wrote on it"),
		boolean(modes, "presetVirtualDevice", &s.preset, "if false, serve AI cores and create vNPUs on demand"),
		s.number(modes, "shareDevCount", &o.Shares, 1, 100, "how many containers may share a 310B or 310P chip"),
		choice(s, modes, "share-policy", &s.sharePolicy, "whether shares come from different chips or from one", "spread", "pack"),
		text(modes, "softShareDevConfigDir", &o.SoftShareDir, "share chips by quota, with their shared-memory files in the host's `DIR`"),
		boolean(modes, "useSingleDieMode", &o.SingleDie, "let the two dies of an A3 card go to different containers"),
		boolean(modes, "use310PMixedInsert", &o.MixedInsert, "serve a resource for each model of 310P card"),
		boolean(modes, "fdFlag", &o.FusionDirector, "use the names, device nodes and log file of FusionDirector"),
		boolean(modes, "numa-hints", &o.NUMAHints, "tell the kubelet's Topology Manager where chips are"),

		choice(s, containers, "inject", &o.Inject, "how chips get into a container", "auto", "env", "nodes", "cdi"),
		boolean(containers, "mount-driver", &o.MountDriver, "with --inject=nodes, also mount the driver's libraries and tools"),
		boolean(containers, "enableSlowNode", &o.SlowNode, "set the variables of slow-node detection"),
		choice(s, containers, "eid-layout", &s.eidLayout, "the MindCluster release whose reading of A5 endpoint IDs fits the driver", "v26.0", "v26.1"),

		s.number(faults, "listWatchPeriod", &s.period, 3, 1800, "`SECONDS` between polls of the driver"),
		s.number(faults, "deviceResetTimeout", &s.startTimeout, 10, 600, "`SECONDS` to wait at start for the driver to list a chip"),
		s.number(faults, "linkdownTimeout", &s.linkDownTimeout, 1, 30, "`SECONDS` that a link may be down; if given, it replaces the fault table's value"),
		boolean(faults, "autoStowing", &s.autoStowing, "if false, a chip that has recovered waits for an operator"),
		s.number(faults, "hotReset", &s.hotReset, -1, 2, "reset idle faulty chips: -1 never, 0 at once, 1 or 2 after a minute"),
		s.number(faults, "thirdPartyScanDelay", &s.scanDelay, 0, math.MaxInt32, "`SECONDS` before looking again at a chip whose reset was left to others"),
		boolean(faults, "dpu-withdraw", &o.DPUWithdraw, "withhold an idle A5 chip whose network interfaces are all down"),

		text(paths, "plugin-dir", &o.PluginDir, "the kubelet's `DIR` for device plugins"),
		text(paths, "pod-resources-socket", &o.PodResourcesSocket, "the kubelet's pod-resources `SOCKET`"),
		text(paths, "state-dir", &o.StateDir, "`DIR` for what outlives a restart (default: berth-ascend in the plugin folder)", stateDirEnv),
		text(paths, "config-dir", &o.ConfigDir, "`DIR` of the fault tables and the name customisation"),
		text(paths, "cdi-dir", &o.CDIDir, "`DIR` from which the container runtime reads CDI specs"),
		text(paths, "host-root", &o.HostRoot, "`DIR` under which the host's files are visible", hostRootEnv),
		text(paths, "kubeconfig", &o.Kubeconfig, "`FILE` that leads to the API server (default: the pod's service account)"),

		choice(s, logs, "log-format", &s.log.format, "the form of log lines", "text", "json"),
		s.number(logs, "logLevel", &s.log.level, -1, 3, "-1 debug, 0 info, 1 warning, 2 error, 3 critical"),
		text(logs, "logFile", &s.logFile, "if given, also log to `FILE`"),
		text(logs, "edgeLogFile", &s.edgeLogFile, "with -fdFlag, also log to `FILE`"),
		s.number(logs, "maxAge", &s.log.maxAge, 7, 700, "`DAYS` to keep rotated log files"),
		s.number(logs, "maxBackups", &s.log.maxBackups, 1, 180, "how many rotated log files to keep"),

		boolean(probes, "enable-healthz", &s.healthz, "answer liveness probes"),
		s.number(probes, "healthz-address", &s.healthzPort, 1025, 65535, "the `PORT` for them"),
		text(probes, "tls-cert-file", &o.CertFile, "answer them over HTTPS, with the certificate in `FILE`"),
		text(probes, "tls-private-key-file", &o.KeyFile, "the `FILE` of that certificate's key"),
		text(probes, "metrics-address", &o.MetricsAddress, "serve Prometheus metrics on `HOST:PORT`"),

		boolean(unneeded, "useAscendDocker", new(true), "see --inject"),
		boolean(unneeded, "dealWatchHandler", new(false), "a broken watch is always renewed"),
		boolean(unneeded, "checkCachedPods", new(true), "pods are tracked by UID"),
		boolean(unneeded, "getPodFromKubelet", new(false), "the kubelet is always asked, through pod-resources"),
	}
}
