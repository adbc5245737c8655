// Package ascend is the device plugin for Huawei Ascend NPUs. It joins the
// hardware, as package berth/ascend knows it, to the kubelet and the cluster.
package ascend

import (
	"cmp"
	"path/filepath"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/berth/berth/ascend/a5"
	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/vendors/ascend/internal/inject"
)

// Injection is the way by which devices get into a container.
type Injection string

// The ways of injection.
const (
	// InjectAuto picks InjectEnv or InjectNodes as MindCluster's plugin does.
	InjectAuto Injection = "auto"
	// InjectEnv sets variables that the Ascend Docker Runtime acts on.
	InjectEnv Injection = "env"
	// InjectNodes names device nodes.
	InjectNodes Injection = "nodes"
	// InjectCDI names devices of a CDI spec that the plugin keeps.
	InjectCDI Injection = "cdi"
)

// Options are the plugin's settings. The zero value serves whole chips on a
// standard node. docs/modes.md tells which modes fit which chips; [Run] refuses
// those that do not.
type Options struct {
	// Volcano gives each pod the chips that the Volcano scheduler wrote on it. It
	// needs the API server.
	Volcano bool
	// DynamicVNPU serves AI cores, and creates vNPUs for pods. It needs Volcano.
	DynamicVNPU bool
	// Shares is how many containers may share a chip. 0 and 1 mean no sharing.
	Shares int
	// PackShares prefers shares of one chip to shares of different ones.
	PackShares bool
	// SoftShareDir turns on sharing by quota, which needs Volcano and 100 Shares.
	// It is the host's folder for the chips' shared-memory files.
	SoftShareDir string
	// MixedInsert serves a resource for each model of 310P card.
	MixedInsert bool
	// FusionDirector uses the names and device nodes of FusionDirector.
	FusionDirector bool
	// SingleDie lets the two dies of an A3 card go to different containers.
	SingleDie bool
	// NUMAHints tells the kubelet's Topology Manager where chips are.
	NUMAHints bool

	// Inject is how chips get into a container. Empty means InjectAuto.
	Inject Injection
	// AscendRuntime says that the Ascend Docker Runtime started this process.
	AscendRuntime bool
	// MountDriver adds the driver's libraries and tools to InjectNodes.
	MountDriver bool
	// SlowNode sets the variables of slow-node detection in containers.
	SlowNode bool

	// Period is the time between polls of the driver. Zero means 5 s.
	Period time.Duration
	// StartTimeout is how long the driver may take to list a chip. Zero means a minute.
	StartTimeout time.Duration
	// WaitForNPUs makes Run idle past StartTimeout, until there is a chip.
	WaitForNPUs bool
	// LinkDownTimeout is how long a link may be down. Zero leaves it to the fault table.
	LinkDownTimeout time.Duration
	// HoldRecovered keeps a chip that has recovered off the published free list
	// until an operator releases it.
	HoldRecovered bool
	// HotReset resets idle chips whose faults a reset can cure.
	HotReset bool
	// ResetDelay is the time that such a fault is given to heal by itself.
	ResetDelay time.Duration
	// RescanDelay is the time before looking again at a chip whose reset was left
	// to a third party.
	RescanDelay time.Duration
	// DPUWithdraw withholds an idle A5 chip whose network interfaces are all down.
	DPUWithdraw bool
	// EIDLayout is how an A5's endpoint IDs are read.
	EIDLayout a5.Layout

	// PluginDir is the kubelet's folder for device plugins. Empty means
	// [framework.DefaultPluginDir].
	PluginDir string
	// PodResourcesSocket is the kubelet's. Empty means the standard one.
	PodResourcesSocket string
	// StateDir has the state file and the status socket. Empty means berth-ascend
	// in PluginDir.
	StateDir string
	// ConfigDir has the fault tables and the name customisation. Empty means
	// [health.TableDir].
	ConfigDir string
	// CDIDir is where the container runtime reads CDI specs. Empty means /var/run/cdi.
	CDIDir string
	// RASDir is where an A5's topology file is copied for network diagnosis. Empty
	// means that it is not.
	RASDir string
	// HostRoot is the folder under which the host's files are visible. Empty means /.
	HostRoot string

	// MetricsAddress and HealthzAddress are the host:port of Prometheus metrics and
	// of liveness probes. An empty address opens no port.
	MetricsAddress, HealthzAddress string
	// CertFile and KeyFile make HealthzAddress speak HTTPS.
	CertFile, KeyFile string

	// Kubeconfig leads to the API server. Empty means the pod's service account.
	Kubeconfig string
	// NodeName is needed to talk to the API server. PodName is the plugin's own.
	NodeName, PodName string

	// Log takes the plugin's log. Nil means standard error.
	Log logrus.FieldLogger
	// Reregister makes every resource register afresh when it yields a value.
	Reregister <-chan struct{}

	// beat replaces the second in which a reset's pauses are counted.
	beat time.Duration
	// stuckLimit replaces the minutes after which being stuck fails liveness.
	stuckLimit time.Duration
	// waiting is told why there is no chip yet.
	waiting func(error)
}

func (o Options) withDefaults() Options {
	o.PluginDir = cmp.Or(o.PluginDir, framework.DefaultPluginDir)
	o.StateDir = cmp.Or(o.StateDir, filepath.Join(o.PluginDir, "berth-ascend"))
	o.ConfigDir = cmp.Or(o.ConfigDir, health.TableDir)
	o.CDIDir = cmp.Or(o.CDIDir, "/var/run/cdi")
	o.HostRoot = cmp.Or(o.HostRoot, "/")
	o.Inject = cmp.Or(o.Inject, InjectAuto)
	o.Period = cmp.Or(o.Period, 5*time.Second)
	o.StartTimeout = cmp.Or(o.StartTimeout, time.Minute)
	if o.Log == nil {
		o.Log = logrus.New()
	}
	return o
}

func (o Options) injection(method inject.Method) inject.Config {
	return inject.Config{Method: method, HostRoot: o.HostRoot, CDIDir: o.CDIDir, MountDriver: o.MountDriver, FusionDirector: o.FusionDirector}
}
