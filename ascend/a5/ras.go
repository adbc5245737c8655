package a5

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/internal/files"
)

// RASEnv is the plugin's variable that names the folder for [NewRAS].
const RASEnv = "RAS_NET_ROOT_PATH"

// RAS keeps a copy of the topology file where MindCluster's online fault
// diagnosis looks for it. It is not safe for concurrent use, and shares nothing
// with a [Node].
type RAS struct {
	dir      string
	topology topologyFile
	// copied is what the target held when it last looked like version.
	copied  *topology
	version fs.FileInfo
}

// NewRAS returns a RAS that reads below root, as [Config.Root], and writes below
// dir. With an empty dir it does nothing.
func NewRAS(root, dir string) *RAS {
	return &RAS{dir: dir, topology: topologyFile{root: root}}
}

// Sync replaces the copy, atomically, if it differs. It does nothing until the
// node's super pod is known and the diagnosis has made a folder for it. The
// folder is often on a network file system, on which Sync may block.
func (r *RAS) Sync(inv ascend.Inventory) error {
	pod := inv.SuperPod()
	if r.dir == "" || inv.Family != ascend.FamilyA5 || pod == nil || pod.Type > type32P {
		return nil
	}
	if err := r.sync(pod); err != nil {
		return fmt.Errorf("copy the topology into %s: %w", r.dir, err)
	}
	return nil
}

func (r *RAS) sync(pod *ascend.SuperPod) error {
	root, err := os.OpenRoot(r.dir)
	if err != nil {
		return err
	}
	defer root.Close()
	gate := fmt.Sprintf("cluster/super-pod-%d", int32(pod.ID))
	if _, err := root.Stat(gate); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	t, stale := r.topology.load(topologyPath(pod.Type))
	if t == nil {
		return stale
	}
	target := fmt.Sprintf("%s/rack-%d/topo_%d.json", gate, int32(pod.RackID), int32(pod.ServerIndex))
	if r.holds(root, target, t) {
		return stale
	}
	return errors.Join(stale, replace(root, target, t.text))
}

// holds reports whether target is a copy of t. It reads each version once.
func (r *RAS) holds(root *os.Root, target string, t *topology) bool {
	info, err := root.Lstat(target)
	if err != nil || !info.Mode().IsRegular() || info.Size() != int64(len(t.text)) {
		return false
	}
	if r.copied == t && files.Unchanged(r.version, info) {
		return true
	}
	if text, err := root.ReadFile(target); err != nil || !bytes.Equal(text, t.text) {
		return false
	}
	r.copied, r.version = t, info
	return true
}

// replace writes target and its folder, readable by all whatever the umask.
func replace(root *os.Root, target string, text []byte) error {
	dir, name := path.Split(target)
	switch err := root.Mkdir(dir, 0o755); {
	case err == nil:
		if err := root.Chmod(dir, 0o755); err != nil {
			return err
		}
	case !errors.Is(err, fs.ErrExist):
		return err
	}
	// The name is fixed, so that crashes cannot pile up files.
	temporary := dir + "." + name + ".tmp"
	_ = root.Remove(temporary) // if it stays, OpenFile fails
	file, err := root.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	_, err = file.Write(text)
	if err = errors.Join(err, file.Chmod(0o644), file.Sync(), file.Close()); err == nil {
		err = root.Rename(temporary, target)
	}
	if err != nil {
		_ = root.Remove(temporary) // the next attempt tries again
	}
	return err
}
