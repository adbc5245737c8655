package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/vendors/ascend/internal/inject"
)

const (
	simulated    = "the chips are simulated"
	driverRemedy = `Run "npu-smi info" on the host. If that works, make the container privileged; if not, see dmesg, and repair the driver or reboot.`
)

func (e *exam) onHost(path string) string { return filepath.Join(e.Inject.HostRoot, path) }

func (e *exam) library(context.Context) {
	switch {
	case e.LibraryErr != nil:
		e.fail(strings.ReplaceAll(e.LibraryErr.Error(), "), ", "),\n"),
			"Install the Ascend driver and mount /usr/local/Ascend/driver, or add the library's folder to LD_LIBRARY_PATH. Only root may be able to write to it.")
	case e.Simulated:
		e.skip(simulated)
	default:
		e.pass("%s", e.Library)
	}
}

func (e *exam) image(context.Context) {
	if e.Simulated {
		e.skip(simulated)
		return
	}
	tools := []string{"sh", "/usr/bin/find", "grep", "awk", "cut", "mount"}
	missing := slices.DeleteFunc(slices.Clone(tools), func(tool string) bool { _, err := exec.LookPath(tool); return err == nil })
	if len(missing) > 0 {
		e.fail("the driver's library runs programs that are missing: "+strings.Join(missing, ", "),
			"Add them to the image, or use Berth's. Without them the library may find no chips and report no error.")
		return
	}
	e.pass("has %s", strings.Join(tools, ", "))
}

func (e *exam) driver(ctx context.Context) {
	if e.LibraryErr != nil {
		e.skip("there is no library")
		return
	}
	if e.DriverErr != nil {
		e.fail(e.DriverErr.Error(), driverRemedy)
		return
	}
	inv := e.Inventory
	e.pass("%s, chips: %d, version %q", inv.Family, len(inv.Chips), inv.DriverVersion)
	if len(inv.Problems) > 0 {
		e.fail(strings.Join(inv.Problems, "\n"), driverRemedy)
	}
	for _, chip := range inv.Chips {
		switch severity, err := ask(ctx, e, chip, "the health", ascend.Driver.Health); {
		case errors.Is(err, ascend.StatusNotReady):
			e.fail(e.chipName(chip)+" does not answer", "Unless it is being reset, its card has dropped off the bus: reset the card or reboot the node.")
		case err != nil:
			e.fail(err.Error(), driverRemedy)
			if errors.Is(err, ascend.ErrStuck) {
				return
			}
		case severity >= ascend.SeverityMajor:
			codes, _ := ask(ctx, e, chip, "the fault codes", ascend.Driver.FaultCodes) // The warning stands without them.
			e.warn(fmt.Sprintf("%s has a major or critical fault, with the codes %v", e.chipName(chip), codes), `"status" tells what the plugin makes of it.`)
		}
	}
	if _, err := exec.LookPath(e.onHost(health.HCCNToolPath)); err != nil && inv.Family.Traits().RoCE && !e.Simulated {
		e.warn("a RoCE link that is down may go unnoticed: "+err.Error(), "Mount the host's /usr/local/Ascend/driver, tools included.")
	}
}

func (e *exam) flags(context.Context) {
	for _, complaint := range e.Complaints {
		e.warn(complaint, "Correct the plugin's flags or files.")
	}
	if e.ModeErr != nil {
		e.fail(e.ModeErr.Error(), "The plugin does not start like this. Change its flags or mounts for this node.")
	} else if len(e.Complaints) == 0 {
		e.pass("they fit the chips")
	}
}

func (e *exam) deviceNodes(context.Context) {
	if e.Simulated && e.Inject.Method == inject.Env {
		e.skip(simulated)
		return
	}
	const remedy = "The driver makes these when it loads. If the host has them, mount its /dev or set --host-root."
	var devices []ascend.Device
	for _, chip := range e.Inventory.Chips {
		devices = append(devices, ascend.Device{Chip: chip.Physical})
		for _, vnpu := range chip.VNPUs {
			devices = append(devices, vnpu.On(chip.Physical))
		}
	}
	// All methods come down to the same nodes, and this one writes nothing.
	config := e.Inject
	config.Method = inject.Nodes
	injector, err := inject.New(config, e.Inventory)
	if err != nil {
		e.fail(err.Error(), remedy)
		return
	}
	allocation, err := injector.Allocation(e.Inventory, devices)
	if err != nil {
		e.fail(err.Error(), remedy)
		return
	}
	var missing, private []string
	groups := map[uint32]bool{}
	for _, node := range allocation.DeviceNodes {
		switch info, err := os.Stat(e.onHost(node.HostPath)); {
		case err != nil:
			missing = append(missing, err.Error())
		case info.Mode()&0o006 == 0o006:
		case info.Mode()&0o060 == 0o060:
			groups[info.Sys().(*syscall.Stat_t).Gid] = true
		default:
			private = append(private, fmt.Sprintf("%s (user %d)", node.HostPath, info.Sys().(*syscall.Stat_t).Uid))
		}
	}
	switch {
	case len(missing) > 0:
		e.fail(strings.Join(missing, "\n"), remedy)
	case len(groups) > 0:
		e.pass("all %d exist; a workload that is not root needs supplementalGroups: %s",
			len(allocation.DeviceNodes), strings.ReplaceAll(fmt.Sprint(slices.Sorted(maps.Keys(groups))), " ", ", "))
	default:
		e.pass("all %d exist", len(allocation.DeviceNodes))
	}
	if len(private) > 0 {
		e.warn("only their owner can open "+strings.Join(private, ", "), "Run workloads as that user, or on the host give the nodes the chips' group and mode 0660.")
	}
}

func (e *exam) shareMode(ctx context.Context) {
	if !e.Sharing {
		e.skip("chips are not shared")
		return
	}
	var off []string
	var unknown error
	for _, chip := range e.Inventory.Chips {
		on, err := ask(ctx, e, chip, "the share mode", ascend.Driver.ShareMode)
		if unknown = cmp.Or(unknown, err); err == nil && !on {
			off = append(off, fmt.Sprintf("%s (card %d, chip %d)", e.chipName(chip), chip.Card, chip.Slot))
		}
	}
	switch {
	case len(off) > 0:
		e.fail("it is off, so a second container cannot open "+strings.Join(off, ", "),
			"Turn it on as root on the host, as the manual of your driver describes. The plugin never sets it.")
	case unknown != nil:
		e.warn(unknown.Error(), "Make sure on the host that the driver lets several containers open a chip.")
	default:
		e.pass("it is on for every chip")
	}
}

func (e *exam) runtime(context.Context) {
	switch {
	case e.Inject.Method == inject.CDI:
		e.cdi()
	case e.Inject.Method == inject.Nodes && e.Inject.MountDriver:
		e.pass("containers get device nodes and the driver's files, under any runtime")
	case e.Inject.Method == inject.Nodes:
		e.pass("containers get device nodes under any runtime; they mount the driver themselves, unless you set --mount-driver")
	case e.AscendRuntime:
		e.pass("the Ascend Docker Runtime started this container")
	case e.Simulated:
		e.skip(simulated)
	default:
		e.fail("--inject=env needs the Ascend Docker Runtime, which did not start this process (ASCEND_DOCKER_RUNTIME is not True); pods would run without /dev/davinci*",
			"Make it the node's default runtime and restart this pod, or use --inject=nodes or cdi. Ignore this if workloads choose it by a RuntimeClass.")
	}
}

func (e *exam) cdi() {
	if err := writable(e.Inject.CDIDir); err != nil {
		e.fail("no CDI spec can be written: "+err.Error(), "Mount the runtime's CDI folder writable, and name it with --cdi-dir.")
		return
	}
	runtime := ""
	if e.api != nil {
		runtime = e.api.Runtime
	}
	const path = "/etc/containerd/config.toml"
	config, err := os.ReadFile(e.onHost(path))
	set := func(value string) bool { return regexp.MustCompile(`(?m)^\s*enable_cdi\s*=\s*` + value).Match(config) }
	containerd, first := strings.HasPrefix(runtime, "containerd://"), strings.HasPrefix(runtime, "containerd://1.")
	const remedy = "CDI needs CRI-O, containerd 2, or containerd 1.7 with enable_cdi = true. Otherwise use --inject=nodes."
	switch {
	case regexp.MustCompile(`^containerd://1\.[0-6]\.`).MatchString(runtime):
		e.fail(runtime+" has no CDI", remedy)
	case containerd && set("false"), first && err == nil && !set("true"):
		e.fail(path+" leaves CDI off in "+runtime, remedy)
	case first && set("true"), containerd && !first, strings.HasPrefix(runtime, "cri-o://"):
		e.pass("%s has CDI, and %s is writable", runtime, e.Inject.CDIDir)
	default:
		e.warn(fmt.Sprintf("cannot tell whether the runtime %q has CDI on", runtime), remedy)
	}
}
