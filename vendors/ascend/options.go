// Package ascend is the device plugin for Huawei Ascend NPUs. It joins the
// hardware, as package berth/ascend knows it, to the kubelet and the cluster.
package ascend

import (
	"time"

	"github.com/sirupsen/logrus"

	"github.com/berth/berth/ascend/a5"
	"github.com/berth/berth/vendors/ascend/internal/inject"
)

// Injection is the way by which devices get into a container.
type Injection = inject.Method

// The ways of injection.
const (
	// InjectAuto picks InjectEnv or InjectNodes as MindCluster's plugin does.
	InjectAuto = inject.Auto
	// InjectEnv sets variables that the Ascend Docker Runtime acts on.
	InjectEnv = inject.Env
	// InjectNodes names device nodes.
	InjectNodes = inject.Nodes
	// InjectCDI names devices of a CDI spec that the plugin keeps.
	InjectCDI = inject.CDI
)

// Options are the plugin's settings. Each is described, with its range and
// default, by the flag of ascend-device-plugin that sets it. The zero value
// serves whole chips on a standard node.
type Options struct {
	// How chips are handed out.
	Volcano        bool
	DynamicVNPU    bool
	Shares         int
	PackShares     bool
	SoftShareDir   string
	MixedInsert    bool
	FusionDirector bool
	SingleDie      bool
	NUMAHints      bool

	// What containers are given.
	Inject Injection
	// AscendRuntime says that the Ascend Docker Runtime started this process.
	AscendRuntime bool
	MountDriver   bool
	SlowNode      bool

	// How faults are handled.
	Period          time.Duration
	StartTimeout    time.Duration
	LinkDownTimeout time.Duration
	HoldRecovered   bool
	HotReset        bool
	ResetDelay      time.Duration
	RescanDelay     time.Duration
	DPUWithdraw     bool
	EIDLayout       a5.Layout

	// Where things are.
	PluginDir          string
	PodResourcesSocket string
	StateDir           string
	ConfigDir          string
	CDIDir             string
	RASDir             string
	HostRoot           string
	Kubeconfig         string

	// WaitForNPUs makes Run idle, where it would give up, until there is a chip.
	WaitForNPUs bool

	// What is served over TCP. An empty address opens no port.
	MetricsAddress    string
	HealthzAddress    string
	CertFile, KeyFile string

	// NodeName is needed to talk to the API server. PodName is the plugin's own.
	NodeName, PodName string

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
