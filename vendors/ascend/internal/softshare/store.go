package softshare

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
)

const (
	limitsDir  = "/etc/enpu"
	limitsName = "npu_info.config"
	// virtualIDs is how many pods the runtime can tell apart on one chip.
	virtualIDs = 100
)

// Store is the host's two folders. It is not safe for concurrent use.
type Store struct {
	hostRoot, sharedDir string
}

// Open checks both folders, which are paths of the host, visible under hostRoot.
func Open(hostRoot, sharedDir string) (*Store, error) {
	s := &Store{hostRoot, path.Clean(sharedDir)}
	return s, errors.Join(s.checkSafe(limitsDir), s.checkSafe(s.sharedDir))
}

// checkSafe makes sure that no other user can redirect what is mounted from dir.
func (s *Store) checkSafe(dir string) error {
	for at := dir; at != "/"; at = path.Dir(at) {
		info, err := os.Lstat(filepath.Join(s.hostRoot, at))
		if err != nil {
			return fmt.Errorf("soft share needs the host's folder %s: %w", dir, err)
		}
		owner := int(info.Sys().(*syscall.Stat_t).Uid)
		if !info.IsDir() || owner != 0 && owner != os.Geteuid() || info.Mode()&(0o022|fs.ModeSetuid|fs.ModeSetgid) != 0 {
			return fmt.Errorf("soft share cannot trust %s: %s (%v, user %d) must be a real folder that only root may write to", dir, at, info.Mode(), owner)
		}
	}
	return nil
}

func (s *Store) root(dir string) (*os.Root, error) {
	return os.OpenRoot(filepath.Join(s.hostRoot, dir))
}

// slot is the folder of one pod's limits.
type slot struct {
	job     string
	chip    ascend.PhysicalID
	virtual int
}

func (s slot) dir() string { return fmt.Sprintf("%s/%d_%d", s.job, s.chip, s.virtual) }

func slots(root *os.Root) ([]slot, error) {
	dirs, err := fs.Glob(root.FS(), "*.*/*_*")
	var found []slot
	for _, dir := range dirs {
		s := slot{job: path.Dir(dir)}
		if _, err := fmt.Sscanf(path.Base(dir), "%d_%d", &s.chip, &s.virtual); err == nil && s.dir() == dir {
			found = append(found, s)
		}
	}
	return found, err
}

// Prepare writes a pod's limits, and returns their folder and the container's
// mounts. before is the folder from an earlier call for the pod, if any.
func (s *Store) Prepare(chip ascend.Chip, limits Limits, before string) (string, []framework.Mount, error) {
	if chip.Die == "" {
		return "", nil, errors.New("the driver has not told the chip's die ID")
	}
	shared, err := s.createShared(chip)
	if err != nil {
		return "", nil, err
	}
	root, err := s.root(limitsDir)
	if err != nil {
		return "", nil, err
	}
	defer root.Close()
	own, err := findSlot(root, slot{job: limits.job, chip: chip.Physical}, before)
	if err != nil {
		return "", nil, err
	}

	text := fmt.Sprintf("physical-npu-id=%d\nvirtual-npu-id=%d\naicore-quota=%d\nmemory-quota=%d\nshm-id=%s",
		chip.Physical, own.virtual, limits.Cores, limits.Memory, chip.Die)
	if limits.policy != 0 {
		text += fmt.Sprintf("\nscheduling-policy=%d", limits.policy)
	}
	file := path.Join(own.dir(), limitsName)
	if err := root.MkdirAll(own.dir(), 0o755); err != nil {
		return "", nil, err
	}
	if err := root.WriteFile(file+".new", []byte(text), 0o644); err != nil {
		return "", nil, err
	}
	if err := root.Rename(file+".new", file); err != nil {
		return "", nil, err
	}
	return own.dir(), []framework.Mount{
		{HostPath: shared, ContainerPath: "/dev/shm/" + string(chip.Die)},
		{HostPath: path.Join(limitsDir, own.dir()), ContainerPath: "/etc/enpu/vcann-rt/", ReadOnly: true},
	}, nil
}

// findSlot gives want the virtual ID that it had before, or the lowest free one.
func findSlot(root *os.Root, want slot, before string) (slot, error) {
	taken, err := slots(root)
	if err != nil {
		return want, err
	}
	if i := slices.IndexFunc(taken, func(s slot) bool { return s.dir() == before }); i >= 0 {
		return taken[i], nil
	}
	for ; want.virtual < virtualIDs; want.virtual++ {
		if !slices.ContainsFunc(taken, func(s slot) bool { return s.chip == want.chip && s.virtual == want.virtual }) {
			return want, nil
		}
	}
	return want, fmt.Errorf("all %d virtual IDs of the chip are in use", virtualIDs)
}

// createShared leaves an existing file as it is: running pods have it mapped.
// Every container user may write to it, and its folder keeps the host's out.
func (s *Store) createShared(chip ascend.Chip) (string, error) {
	root, err := s.root(s.sharedDir)
	if err != nil {
		return "", err
	}
	defer root.Close()
	name := fmt.Sprintf("%d/%s", chip.Physical, chip.Die)
	if err := root.MkdirAll(path.Dir(name), 0o700); err != nil {
		return "", err
	}
	file, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err == nil {
		err = errors.Join(file.Chmod(0o666), file.Close())
	} else if errors.Is(err, fs.ErrExist) {
		err = nil
	}
	return path.Join(s.sharedDir, name), err
}

// User is a pod that has a share of a chip.
type User struct {
	Chip ascend.PhysicalID
	// Dir is empty if the folder was not recorded, as when another plugin made it.
	Dir string
	// Pod is nil if it is not known.
	Pod *cluster.Pod
}

func (u User) mayUse(s slot) bool {
	if u.Dir != "" || u.Chip != s.chip {
		return u.Dir == s.dir()
	}
	if u.Pod == nil {
		return true
	}
	job, err := jobOf(*u.Pod)
	return err != nil || job == s.job
}

// Sweep removes the limits that none of the node's users can have.
func (s *Store) Sweep(users []User) error {
	root, err := s.root(limitsDir)
	if err != nil {
		return err
	}
	defer root.Close()
	all, err := slots(root)
	for _, slot := range all {
		if !slices.ContainsFunc(users, func(u User) bool { return u.mayUse(slot) }) {
			err = errors.Join(err, root.RemoveAll(slot.dir()))
			_ = root.Remove(slot.job) // It stays while other pods of the job are in it.
		}
	}
	return err
}
