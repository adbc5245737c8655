// Package statefile keeps one versioned JSON document in a folder, and the lock
// that makes one process its only user.
package statefile

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"
)

// Version is the format that this release writes, and the newest that it reads.
const Version = 1

const (
	stateName = "state.json"
	lockName  = "lock"
	maxMiB    = 64
	lockRetry = 20 * time.Millisecond
)

type envelope[T any] struct {
	Version int `json:"version"`
	State   T   `json:"state"`
}

// File is the saved form of a T. It is not safe for concurrent use.
type File[T any] struct {
	dir  string
	lock *os.File
	// saved is what the file holds.
	saved []byte
	// frozen says why the file must not be replaced.
	frozen error
}

// New returns the file in dir. It touches nothing yet.
func New[T any](dir string) *File[T] { return &File[T]{dir: dir} }

// Path is the file in dir.
func Path(dir string) string { return filepath.Join(dir, stateName) }

func (f *File[T]) path() string { return Path(f.dir) }

// Lock blocks until no other process uses the folder, and calls waiting once if
// that takes time. After an error other than ctx's the caller may go on without
// the lock.
func (f *File[T]) Lock(ctx context.Context, waiting func()) error {
	for first := true; ; first = false {
		err := f.tryLock()
		if !errors.Is(err, syscall.EWOULDBLOCK) {
			return err
		}
		if first {
			waiting()
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(lockRetry):
		}
	}
}

// tryLock takes the lock, unless we hold it on the file that is there now.
func (f *File[T]) tryLock() error {
	path := filepath.Join(f.dir, lockName)
	if f.lock != nil {
		held, _ := f.lock.Stat()
		if present, err := os.Stat(path); err == nil && os.SameFile(held, present) {
			return nil
		}
	}
	if err := os.MkdirAll(f.dir, 0o700); err != nil {
		return err
	}
	// Read-only access is enough for flock, and works on a read-only disk.
	lock, err := os.OpenFile(path, os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		return errors.Join(fmt.Errorf("lock %s: %w", path, err), lock.Close())
	}
	f.Close()
	f.lock, f.saved = lock, nil
	return nil
}

// Close gives up the lock.
func (f *File[T]) Close() {
	if f.lock != nil {
		_ = f.lock.Close() // Nothing was written to it.
		f.lock = nil
	}
}

// Load returns the saved value, or zero if there is none. With an error it
// returns zero too, and nothing is lost: a damaged file has been set aside, and
// one that is unreadable or of a newer version stays and makes every Save fail.
func (f *File[T]) Load() (T, error) {
	value, data, err := read[T](f.path())
	switch damage, damaged := errors.AsType[damageError](err); {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENOTDIR):
		return value, nil
	case damaged:
		return value, f.setAside(damage.error)
	}
	f.saved, f.frozen = data, err
	return value, err
}

// Peek is Load for an onlooker: it changes nothing, and needs no lock. If there
// is no file the error matches [fs.ErrNotExist].
func Peek[T any](dir string) (T, error) {
	value, _, err := read[T](Path(dir))
	return value, err
}

// ErrNewer says that the file's format is of a later release.
var ErrNewer = errors.New("run a newer release, or remove the file and restart")

// damageError says why a file that could be read makes no sense.
type damageError struct{ error }

func read[T any](path string) (none T, _ []byte, _ error) {
	data, err := readBounded(path)
	if err != nil {
		return none, nil, fmt.Errorf("reading %s: %w", path, err)
	}
	var doc envelope[T]
	if err = json.Unmarshal(data, &doc); err != nil {
		// A newer format need not fit T.
		var head envelope[json.RawMessage]
		_ = json.Unmarshal(data, &head)
		doc.Version = head.Version
	}
	switch {
	case doc.Version > Version:
		return none, nil, fmt.Errorf("%s has format version %d, but this release reads up to %d: %w", path, doc.Version, Version, ErrNewer)
	case err != nil:
		return none, nil, damageError{err}
	case doc.Version < 1:
		return none, nil, damageError{errors.New("it has no format version")}
	}
	return doc.State, data, nil
}

func (f *File[T]) setAside(cause error) error {
	aside := f.path() + ".damaged-" + time.Now().UTC().Format("20060102T150405.000")
	if err := os.Rename(f.path(), aside); err != nil {
		f.frozen = fmt.Errorf("%s is damaged (%w) and cannot be set aside: %w", f.path(), cause, err)
		return f.frozen
	}
	return fmt.Errorf("%s is damaged, and is kept as %s: %w", f.path(), filepath.Base(aside), cause)
}

// Save replaces the file atomically and durably, unless it holds value already.
func (f *File[T]) Save(value T) error {
	if f.frozen != nil {
		return f.frozen
	}
	// The folder may have been removed with the kubelet's, and the lock with it.
	if err := f.tryLock(); err != nil {
		return err
	}
	data, err := json.Marshal(envelope[T]{Version, value})
	if err != nil || bytes.Equal(data, f.saved) {
		return err
	}
	if err := replace(f.path(), data); err != nil {
		f.saved = nil
		return err
	}
	f.saved = data
	return nil
}

func replace(path string, data []byte) error {
	temp, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = temp.Write(data)
	if err = errors.Join(err, temp.Sync(), temp.Close()); err != nil {
		return err
	}
	if err := os.Rename(temp.Name(), path); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

func readBounded(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxMiB<<20+1))
	if len(data) > maxMiB<<20 {
		return nil, fmt.Errorf("it is larger than %d MiB", maxMiB)
	}
	return data, err
}
