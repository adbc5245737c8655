package a5_test

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/ascend/a5"
)

// newRAS returns a server whose super pod has a folder, and the copy's path.
func newRAS(t *testing.T) (*rig, *a5.RAS, string) {
	r, _ := newServer(t)
	dir := t.TempDir()
	must(t, os.MkdirAll(dir+"/cluster/super-pod-7", 0o755))
	return r, a5.NewRAS(r.root, dir), dir + "/cluster/super-pod-7/rack-3/topo_2.json"
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return data
}

func stat(t *testing.T, path string) os.FileInfo {
	t.Helper()
	info, err := os.Stat(path)
	must(t, err)
	return info
}

func TestRASWaitsForItsFolderAndAnIdentity(t *testing.T) {
	r, _ := newServer(t)
	dir := t.TempDir()
	ras := a5.NewRAS(r.root, dir)
	must(t, ras.Sync(r.Inventory))
	must(t, os.Mkdir(dir+"/cluster", 0o755))
	must(t, os.Mkdir(dir+"/cluster/super-pod-7", 0o755))
	r.chip.SuperPod.Type = 5
	must(t, ras.Sync(r.Inventory))
	r.chip.SuperPod = nil
	must(t, ras.Sync(r.Inventory))
	if made, _ := filepath.Glob(dir + "/*/*/*"); made != nil {
		t.Errorf("made %q", made)
	}
}

func TestRASCopiesOnlyWhatDiffers(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o077))
	r, ras, target := newRAS(t)
	source := read(t, r.topologyPath())
	must(t, ras.Sync(r.Inventory))
	first := stat(t, target)
	if !bytes.Equal(read(t, target), source) || first.Mode().Perm() != 0o644 || stat(t, filepath.Dir(target)).Mode().Perm() != 0o755 {
		t.Fatal("wrong content or modes")
	}
	restarted := a5.NewRAS(r.root, filepath.Join(target, "../../../.."))
	for _, ras := range []*a5.RAS{ras, ras, restarted} {
		must(t, ras.Sync(r.Inventory))
		if !os.SameFile(first, stat(t, target)) {
			t.Fatal("replaced an equal copy")
		}
	}
	must(t, os.WriteFile(target+".new", bytes.ToLower(source), 0o644))
	must(t, os.Rename(target+".new", target))
	must(t, ras.Sync(r.Inventory))
	if !bytes.Equal(read(t, target), source) {
		t.Error("left a damaged copy")
	}
}

func TestRASReaderNeverSeesAPartialFile(t *testing.T) {
	r, ras, target := newRAS(t)
	old := read(t, r.topologyPath())
	must(t, ras.Sync(r.Inventory))
	reader, err := os.Open(target)
	must(t, err)
	defer reader.Close()

	const changed = `{"edge_list":[{}]}`
	r.setTopology(changed)
	must(t, os.WriteFile(filepath.Dir(target)+"/.topo_2.json.tmp", []byte("left by a crash"), 0o600))
	must(t, ras.Sync(r.Inventory))
	if seen, _ := io.ReadAll(reader); !bytes.Equal(seen, old) {
		t.Error("the file changed under its reader")
	}
	if entries, _ := os.ReadDir(filepath.Dir(target)); len(entries) != 1 || string(read(t, target)) != changed {
		t.Errorf("the folder holds %v, and the copy %.40q", entries, read(t, target))
	}

	r.setTopology("{")
	if err := ras.Sync(r.Inventory); err == nil || string(read(t, target)) != changed {
		t.Errorf("a broken source gave %v, and the copy %.40q", err, read(t, target))
	}
}

func TestRASReportsAFailedWrite(t *testing.T) {
	r, ras, target := newRAS(t)
	must(t, os.MkdirAll(target+"/in-the-way", 0o755))
	if err := ras.Sync(r.Inventory); err == nil || !strings.Contains(err.Error(), "topo_2.json") {
		t.Errorf("got %v", err)
	}
	if entries, _ := os.ReadDir(filepath.Dir(target)); len(entries) != 1 {
		t.Errorf("left %v", entries)
	}
}

func TestRASStaysInItsFolder(t *testing.T) {
	r, ras, target := newRAS(t)
	outside := t.TempDir()
	must(t, os.Symlink(outside, filepath.Dir(target)))
	err := ras.Sync(r.Inventory)
	if entries, _ := os.ReadDir(outside); err == nil || len(entries) != 0 {
		t.Errorf("got %v, and %v outside", err, entries)
	}
}
