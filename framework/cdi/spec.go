// Package cdi writes Container Device Interface specs, from which a container
// runtime gives a container its devices.
//
// A Strategy keeps a [File] up to date and answers Allocate with the [Name] of
// each device. The runtime reads the spec whenever the container starts, also
// weeks later and with the plugin gone, so nothing here removes a device unless
// it is told to.
package cdi

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	specs "tags.cncf.io/container-device-interface/specs-go"

	"github.com/berth/berth/framework"
)

// Kind is a vendor and a class of devices, such as "example.com/accel". Each
// part starts with a letter, ends with a letter or digit, and may also hold
// '_', '-' and '.'.
type Kind string

// DeviceName names a device within its kind. It starts and ends with a letter or
// digit, and may also hold '_', '-', '.' and ':'.
type DeviceName string

var (
	kindPattern   = regexp.MustCompile(`^[a-zA-Z]([\w.-]*[a-zA-Z0-9])?/[a-zA-Z]([\w.-]*[a-zA-Z0-9])?$`)
	devicePattern = regexp.MustCompile(`^[a-zA-Z0-9]([\w.:-]*[a-zA-Z0-9])?$`)
)

// Name is what an Allocation calls the device. It checks nothing: [NewFile] and
// [File.Write] refuse bad names.
func Name(kind Kind, device DeviceName) framework.CDIName {
	return framework.CDIName(string(kind) + "=" + string(device))
}

// Spec describes the devices of one kind.
type Spec struct {
	// Common edits are made once to a container that has any of the devices. A
	// Spec without Devices leaves the earlier common edits as they are, since the
	// devices that are kept depend on them.
	Common Edits

	// Devices are added to the file, or replace those of the same name. Each
	// needs at least one edit.
	Devices map[DeviceName]Edits

	// Drop is asked about each device that is in the file but not in Devices. If
	// it is nil or says false, the device is kept. Drop only what no container
	// holds, for that container could not restart. It must not call Write.
	Drop func(DeviceName) bool
}

// Edits are changes to a container. Paths are absolute.
type Edits struct {
	// Env replaces variables of the same name, whether from the image, the pod or
	// another device.
	Env map[string]string

	// DeviceNodes are looked up on the host each time the container starts.
	// Runtimes make a non-root container's user the owner of its nodes.
	DeviceNodes []framework.DeviceNode

	// Mounts are recursive, private and nosuid binds. Unlike with a mount in an
	// Allocation, a missing HostPath stops the container from starting.
	Mounts []framework.Mount

	// GIDs are added to the groups of the container's process; runtimes ignore 0.
	// They need CDI 0.7.0, and an older runtime rejects the whole file.
	GIDs []uint32
}

func checkDevice(name DeviceName, e Edits) error {
	if !devicePattern.MatchString(string(name)) {
		return errors.New(`the name must be letters and digits, with any of "_-.:" only between them`)
	}
	if len(e.Env)+len(e.DeviceNodes)+len(e.Mounts)+len(e.GIDs) == 0 {
		return errors.New("it has no edits")
	}
	return e.check()
}

func (e Edits) check() error {
	for name, value := range e.Env {
		if name == "" || strings.Contains(name, "=") || !isText(name) || !isText(value) {
			return fmt.Errorf("variable %q needs a name without \"=\", and a name and value of UTF-8 text without NUL", name)
		}
	}
	var paths []string
	for _, node := range e.DeviceNodes {
		if strings.Trim(node.Permissions, "rwm") != "" {
			return fmt.Errorf("permissions %q of %q are not some of \"rwm\"", node.Permissions, node.HostPath)
		}
		paths = append(paths, node.HostPath, cmp.Or(node.ContainerPath, node.HostPath))
	}
	for _, mount := range e.Mounts {
		paths = append(paths, mount.HostPath, cmp.Or(mount.ContainerPath, mount.HostPath))
	}
	for _, p := range paths {
		if !path.IsAbs(p) || !isText(p) {
			return fmt.Errorf("%q is not an absolute path of UTF-8 text without NUL", p)
		}
	}
	return nil
}

// isText reports whether s survives both JSON and a system call.
func isText(s string) bool { return utf8.ValidString(s) && !strings.Contains(s, "\x00") }

// encode shares no memory with e.
func (e Edits) encode() specs.ContainerEdits {
	out := specs.ContainerEdits{AdditionalGIDs: slices.Clone(e.GIDs)}
	for _, name := range slices.Sorted(maps.Keys(e.Env)) {
		out.Env = append(out.Env, name+"="+e.Env[name])
	}
	for _, n := range e.DeviceNodes {
		node := &specs.DeviceNode{Path: cmp.Or(n.ContainerPath, n.HostPath), Permissions: cmp.Or(n.Permissions, "rw")}
		if node.Path != n.HostPath { // The field raises the version.
			node.HostPath = n.HostPath
		}
		out.DeviceNodes = append(out.DeviceNodes, node)
	}
	for _, m := range e.Mounts {
		access := "rw"
		if m.ReadOnly {
			access = "ro"
		}
		out.Mounts = append(out.Mounts, &specs.Mount{
			HostPath:      m.HostPath,
			ContainerPath: cmp.Or(m.ContainerPath, m.HostPath),
			Options:       []string{"rbind", "rprivate", "nosuid", access},
		})
	}
	return out
}

// decode is the inverse of encode. It leaves out what Edits cannot express, and
// turns null entries into ones that fail check.
func decode(in specs.ContainerEdits) Edits {
	e := Edits{Env: map[string]string{}, GIDs: in.AdditionalGIDs}
	for _, variable := range in.Env {
		name, value, _ := strings.Cut(variable, "=")
		e.Env[name] = value
	}
	for _, n := range in.DeviceNodes {
		n = cmp.Or(n, &specs.DeviceNode{})
		e.DeviceNodes = append(e.DeviceNodes, framework.DeviceNode{
			HostPath: cmp.Or(n.HostPath, n.Path), ContainerPath: n.Path, Permissions: n.Permissions,
		})
	}
	for _, m := range in.Mounts {
		m = cmp.Or(m, &specs.Mount{})
		e.Mounts = append(e.Mounts, framework.Mount{
			HostPath: m.HostPath, ContainerPath: m.ContainerPath, ReadOnly: !slices.Contains(m.Options, "rw"),
		})
	}
	return e
}
