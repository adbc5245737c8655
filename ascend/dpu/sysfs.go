package dpu

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/berth/berth/ascend"
)

// nic is a network interface that has hardware behind it.
type nic struct {
	name           string
	vendor, device hardwareID
	// slot is empty unless the interface is on UB.
	slot string
	// place is the device's real folder, relative to sysfs.
	place string
	// state is the operational state; empty if it could not be told.
	state string
}

// sysfs follows symlinks for as long as they stay inside it.
type sysfs struct{ root *os.Root }

func openSysfs(hostRoot string) (sysfs, error) {
	dir, err := filepath.EvalSymlinks(filepath.Join(hostRoot, "sys"))
	if err != nil {
		return sysfs{}, err
	}
	root, err := os.OpenRoot(dir)
	return sysfs{root}, err
}

// value is the content of an attribute, or empty if it cannot be read.
func (s sysfs) value(elements ...string) string {
	data, err := s.root.ReadFile(path.Join(elements...))
	if err != nil {
		return ""
	}
	return strings.TrimSpace(string(data))
}

// resolve is the real place of a folder, or empty if it is not inside sysfs.
func (s sysfs) resolve(elements ...string) string {
	target, err := filepath.EvalSymlinks(filepath.Join(s.root.Name(), path.Join(elements...)))
	place, inside := strings.CutPrefix(target, s.root.Name()+"/")
	if err != nil || !inside {
		return ""
	}
	return place
}

func (s sysfs) chipPlace(address ascend.PCIAddress) string {
	if address == "" {
		return ""
	}
	return s.resolve("bus/pci/devices", strings.ToLower(string(address)))
}

// nics samples the selected interfaces. Paths are built from the names that
// sysfs lists, never from those in a file.
func (s sysfs) nics(selected *selection) ([]nic, error) {
	entries, err := fs.ReadDir(s.root.FS(), "class/net")
	if err != nil {
		return nil, fmt.Errorf("in %s: %w", s.root.Name(), err)
	}
	var nics []nic
	for _, entry := range entries {
		n := nic{name: entry.Name()}
		dir := path.Join("class/net", n.name)
		if n.vendor, err = parseHardwareID(s.value(dir, "device/vendor")); err != nil {
			continue
		}
		if n.device, err = parseHardwareID(s.value(dir, "device/device")); err != nil || !selected.selects(n) {
			continue
		}
		n.slot, n.place, n.state = s.value(dir, "device/slot_id"), s.resolve(dir, "device"), s.state(dir)
		nics = append(nics, n)
	}
	return nics, nil
}

func (s sysfs) state(dir string) string {
	state := s.value(dir, "operstate")
	if state != stateUnknown {
		return state
	}
	// Some drivers never set the state, however well the link works.
	switch s.value(dir, "carrier") {
	case "1":
		return stateUp
	case "0":
		return stateDown
	}
	return ""
}
