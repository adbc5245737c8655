package inject

import (
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
)

const driverDir = "/usr/local/Ascend/driver"

// host is the folder under which the host's files are visible.
type host string

func (h host) stat(hostPath string) (os.FileInfo, error) {
	return os.Stat(filepath.Join(string(h), hostPath))
}

func (h host) has(hostPath string) bool {
	_, err := h.stat(hostPath)
	return err == nil
}

func deviceNode(hostName, containerName string) framework.DeviceNode {
	return framework.DeviceNode{HostPath: "/dev/" + hostName, ContainerPath: "/dev/" + containerName, Permissions: "rw"}
}

// managementNodes are the device nodes that every workload needs, in
// MindCluster's order.
func (h host) managementNodes(inv ascend.Inventory, fusionDirector bool) ([]framework.DeviceNode, error) {
	is310B, isSoC := inv.Family == ascend.Family310B, inv.Only(ascend.Product200ISoC)
	var nodes []framework.DeviceNode
	if is310B && h.has("/dev/davinci_manager_docker") {
		nodes = append(nodes, deviceNode("davinci_manager_docker", "davinci_manager"))
	}
	for _, row := range []struct {
		applies, required bool
		names             []string
	}{
		{len(nodes) == 0, true, []string{"davinci_manager"}},
		{true, false, []string{"hisi_hdc", "devmm_svm"}},
		{fusionDirector, false, []string{"event_sched", "hi_dvpp", "log_drv", "memory_bandwidth", "svm0", "ts_aisle", "upgrade"}},
		{true, false, []string{"dvpp_cmdlist"}},
		{isSoC, true, []string{"vpc", "vdec", "sys", "spi_smbus", "user_config", "ts_aisle", "svm0", "log_drv", "memory_bandwidth", "upgrade"}},
		{isSoC, false, []string{"event_sched", "xsmem_dev"}},
		{is310B, false, []string{"pngd", "venc", "upgrade", "sys", "svm0", "vdec", "vpc", "ts_aisle", "log_drv", "acodec", "ai", "ao", "vo", "hdmi"}},
	} {
		for _, name := range row.names {
			node := deviceNode(name, name)
			if !row.applies || slices.Contains(nodes, node) {
				continue
			}
			if _, err := h.stat(node.HostPath); err == nil {
				nodes = append(nodes, node)
			} else if row.required {
				return nil, fmt.Errorf("every container needs the device node %s: %w", node.HostPath, err)
			}
		}
	}
	return nodes, nil
}

// busNodes are the device nodes of the Unified Bus.
func (h host) busNodes() []framework.DeviceNode {
	var nodes []framework.DeviceNode
	for _, dir := range []string{"uburma", "ummu"} {
		// Only hosts with that bus have the folders.
		entries, _ := os.ReadDir(filepath.Join(string(h), "dev", dir))
		for _, entry := range entries {
			if name := path.Join(dir, entry.Name()); !entry.IsDir() {
				nodes = append(nodes, deviceNode(name, name))
			}
		}
	}
	return nodes
}

// driverFiles are the libraries, tools and settings that a workload needs where
// no Ascend runtime adds them. Only those that exist are named, because a
// runtime would create the others as empty folders.
func (h host) driverFiles(inv ascend.Inventory) []framework.Mount {
	paths := []string{
		driverDir + "/lib64", driverDir + "/include", driverDir + "/version.info", driverDir + "/topo",
		driverDir + "/tools/hccn_tool", "/usr/local/dcmi", "/usr/local/bin/npu-smi", "/usr/local/sbin/npu-smi",
		"/home/data/miniD/driver/lib64", "/etc/ascend_install.info", "/etc/hccn.conf", "/etc/hccl_rootinfo.json",
		"/etc/hixlep", "/etc/hdcBasic.cfg", "/etc/sys_version.conf", "/var/queue_schedule",
	}
	if inv.Family == ascend.Family310B {
		// There the driver is installed among the system's own libraries.
		paths = append(paths, "/var/slogd", "/var/dmp_daemon", "/etc/ld.so.conf.d/mind_so.conf",
			"/usr/lib/aarch64-linux-gnu/libcrypto.so.1.1", "/usr/lib/aarch64-linux-gnu/libyaml-0.so.2")
		for _, name := range []string{
			"aicpu_kernels", "libaicpu_processer.so", "libaicpu_prof.so", "libaicpu_sharder.so", "libaicpu_scheduler.so",
			"libadump.so", "libtsd_eventclient.so", "libdcmi.so", "libmpi_dvpp_adapter.so", "libstackcore.so",
			"libcrypto.so.1.1", "libyaml-0.so.2", "libsemanage.so.2", "libmmpa.so", "libdrvdsmi.so",
		} {
			paths = append(paths, "/usr/lib64/"+name)
		}
	}
	var mounts []framework.Mount
	for _, hostPath := range paths {
		if h.has(hostPath) {
			mounts = append(mounts, framework.Mount{HostPath: hostPath, ContainerPath: hostPath, ReadOnly: true})
		}
	}
	return mounts
}

// owner gives the user and group of a file of the host.
func (h host) owner(hostPath string) (uid, gid uint32, err error) {
	info, err := h.stat(hostPath)
	if err != nil {
		return 0, 0, err
	}
	stat := info.Sys().(*syscall.Stat_t)
	return stat.Uid, stat.Gid, nil
}
