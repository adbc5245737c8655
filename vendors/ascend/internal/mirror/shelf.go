package mirror

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/validation"
)

// kind is a kind of ConfigMap that is mirrored.
type kind struct {
	// dir is on the host, and has a folder for each job.
	dir string
	// prefix and a job's name make the name of its ConfigMap.
	prefix string
	// keys become files, in this order: the one that readers wait for is last.
	keys []string
}

func kinds() []kind {
	return []kind{
		{"/user/restore/reset", "reset-config-", []string{"restartType", "reset.json"}},
		{"/user/cluster-info/datatrace-config", "data-trace-", []string{"profilingSwitch"}},
	}
}

// job is a job's namespace and name.
type job struct{ namespace, name string }

// valid reports whether the job can have ConfigMaps. That also makes its names
// safe in a path.
func (j job) valid() bool {
	return j.name != "" && len(validation.IsDNS1123Label(j.namespace))+len(validation.IsDNS1123Subdomain(j.name)) == 0
}

// shelf is the open folder of a kind. Jobs can write to their own folders in it,
// so nothing in those is trusted.
type shelf struct {
	kind
	root *os.Root
}

func openShelf(hostRoot string, k kind) (*shelf, error) {
	dir := filepath.Join(hostRoot, k.dir)
	if err := unix.Access(dir, unix.W_OK); err != nil {
		return nil, fmt.Errorf("%s: %w", dir, err)
	}
	root, err := os.OpenRoot(dir)
	return &shelf{k, root}, err
}

func (s *shelf) folder(j job) string { return j.namespace + "." + s.prefix + j.name }

// jobs are those that have a folder.
func (s *shelf) jobs() ([]job, error) {
	entries, err := fs.ReadDir(s.root.FS(), ".")
	var jobs []job
	for _, entry := range entries {
		namespace, name, _ := strings.Cut(entry.Name(), "."+s.prefix)
		if j := (job{namespace, name}); entry.IsDir() && j.valid() {
			jobs = append(jobs, j)
		}
	}
	return jobs, err
}

// open makes the job's folder unless it exists: a new one would not be the one
// that its pods have mounted.
func (s *shelf) open(j job) (*os.Root, error) {
	name := s.folder(j)
	if err := s.root.Mkdir(name, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	info, err := s.root.Lstat(name)
	switch {
	case err != nil:
		return nil, err
	case !info.IsDir():
		return nil, fmt.Errorf("%s is not a folder", name)
	case info.Mode()&0o755 != 0o755:
		if err := s.root.Chmod(name, info.Mode()|0o755); err != nil {
			return nil, err
		}
	}
	return s.root.OpenRoot(name)
}

// fill writes the keys that data has, and leaves other files alone.
func (s *shelf) fill(j job, data map[string]string) error {
	folder, err := s.open(j)
	if err != nil {
		return err
	}
	defer folder.Close()
	for _, key := range s.keys {
		if text, ok := data[key]; ok && !holds(folder, key, text) {
			err = errors.Join(err, replace(folder, key, text))
		}
	}
	return err
}

// empty removes the files of all keys.
func (s *shelf) empty(j job) error {
	folder, err := s.open(j)
	if err != nil {
		return err
	}
	defer folder.Close()
	for _, key := range s.keys {
		err = errors.Join(err, folder.RemoveAll(key))
	}
	return err
}

func holds(folder *os.Root, name, text string) bool {
	if info, err := folder.Lstat(name); err != nil || !info.Mode().IsRegular() || info.Size() != int64(len(text)) {
		return false
	}
	file, err := folder.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	content := make([]byte, len(text))
	_, err = io.ReadFull(file, content)
	return err == nil && string(content) == text
}

// replace shows a reader the old text or the new, never a part.
func replace(folder *os.Root, name, text string) error {
	staged := "." + name + ".new"
	if err := folder.RemoveAll(staged); err != nil {
		return err
	}
	file, err := folder.OpenFile(staged, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	_, err = file.WriteString(text)
	if err = errors.Join(err, file.Chmod(0o644), file.Sync(), file.Close()); err == nil {
		err = folder.Rename(staged, name)
	}
	if err != nil {
		_ = folder.Remove(staged) // The next try removes it otherwise.
	}
	return err
}

// HasFolder reports whether the host has a writable folder for any kind.
func HasFolder(hostRoot string) bool {
	return slices.ContainsFunc(kinds(), func(k kind) bool { return unix.Access(filepath.Join(hostRoot, k.dir), unix.W_OK) == nil })
}
