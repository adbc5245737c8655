package cdi

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	specs "tags.cncf.io/container-device-interface/specs-go"
)

// File is the spec file of one kind. It is safe for concurrent use, but there
// must be only one writer of a kind on a host. It holds nothing open and needs
// no closing: the file stays when the process ends.
type File struct {
	kind Kind
	path string

	mu     sync.Mutex
	common specs.ContainerEdits
	// devices is nil until the file of an earlier run has been read.
	devices map[DeviceName]specs.ContainerEdits
}

// NewFile names the spec of kind in dir, a folder that the runtime reads, usually
// /var/run/cdi or /etc/cdi. It fails for a bad kind, and does not touch the disk.
func NewFile(dir string, kind Kind) (*File, error) {
	if !kindPattern.MatchString(string(kind)) {
		return nil, fmt.Errorf("CDI kind %q is not of the form example.com/class", kind)
	}
	return &File{kind: kind, path: filepath.Join(dir, strings.Replace(string(kind), "/", "-", 1)+".json")}, nil
}

// Path is where the spec is written: "example.com-accel.json" in the folder, for
// the kind "example.com/accel".
func (f *File) Path() string { return f.path }

// Write merges spec into the devices written so far, by this process or an
// earlier one, and reports whether it changed the file. It copies what it keeps.
// A spec with a bad name or edit is refused whole, and changes nothing.
//
// The file is replaced atomically and durably, in the lowest CDI version that its
// content allows, and the folder is made if need be. A file that is already right
// is only read. One that was deleted or damaged is restored, kept devices
// included, so call Write regularly and before answering Allocate; an empty Spec
// will do. CDI has no spec without devices, so dropping the last removes the file.
func (f *File) Write(spec Spec) (changed bool, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if changed, err = f.write(spec); err != nil {
		err = fmt.Errorf("write CDI spec %s: %w", f.path, err)
	}
	return changed, err
}

func (f *File) write(spec Spec) (bool, error) {
	if err := spec.Common.check(); err != nil {
		return false, fmt.Errorf("common edits: %w", err)
	}
	for name, edits := range spec.Devices {
		if err := checkDevice(name, edits); err != nil {
			return false, fmt.Errorf("device %q: %w", name, err)
		}
	}
	old, err := os.ReadFile(f.path)
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	} else if err != nil {
		return false, err
	}
	if f.devices == nil {
		f.adopt(old)
	}

	devices := map[DeviceName]specs.ContainerEdits{}
	for name, edits := range f.devices {
		if _, listed := spec.Devices[name]; !listed && (spec.Drop == nil || !spec.Drop(name)) {
			devices[name] = edits
		}
	}
	common := f.common
	for name, edits := range spec.Devices {
		devices[name] = edits.encode()
	}
	if len(spec.Devices) > 0 {
		common = spec.Common.encode()
	}

	var changed bool
	switch {
	case len(devices) > 0:
		var data []byte
		if data, err = marshal(f.kind, common, devices); err == nil && !bytes.Equal(data, old) {
			changed, err = true, replace(f.path, data)
		}
	case len(f.devices) > 0 && old != nil:
		changed, err = true, os.Remove(f.path)
	}
	if err != nil {
		return false, err
	}
	f.common, f.devices = common, devices
	return changed, nil
}

// adopt takes over what is sound in the file of an earlier run. One bad entry
// would have the runtime reject all the others.
func (f *File) adopt(data []byte) {
	f.devices = map[DeviceName]specs.ContainerEdits{}
	var old specs.Spec
	if json.Unmarshal(data, &old) != nil || Kind(old.Kind) != f.kind {
		return
	}
	if common := decode(old.ContainerEdits); common.check() == nil {
		f.common = common.encode()
	}
	for _, device := range old.Devices {
		if name, edits := DeviceName(device.Name), decode(device.ContainerEdits); checkDevice(name, edits) == nil {
			f.devices[name] = edits.encode()
		}
	}
}

func marshal(kind Kind, common specs.ContainerEdits, devices map[DeviceName]specs.ContainerEdits) ([]byte, error) {
	spec := specs.Spec{Kind: string(kind), ContainerEdits: common}
	for _, name := range slices.Sorted(maps.Keys(devices)) {
		spec.Devices = append(spec.Devices, specs.Device{Name: string(name), ContainerEdits: devices[name]})
	}
	var err error
	if spec.Version, err = specs.MinimumRequiredVersion(&spec); err != nil {
		return nil, err
	}
	data, err := json.MarshalIndent(spec, "", "  ")
	return append(data, '\n'), err
}

func replace(path string, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()

	// Runtimes read only *.json and *.yaml. The name is fixed so that crashes
	// leave at most one such file behind.
	name := path + ".tmp"
	_ = os.Remove(name)
	temp, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	_, err = temp.Write(data)
	if err = errors.Join(err, temp.Sync(), temp.Close()); err == nil {
		err = os.Rename(name, path)
	}
	if err != nil {
		_ = os.Remove(name)
		return err
	}
	return dir.Sync()
}
