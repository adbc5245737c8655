package dcmi

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdlib.h>
#include "glue.h"
*/
import "C"

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"unsafe"

	"github.com/berth/berth/ascend"
)

type library struct {
	handle unsafe.Pointer
	path   string
}

// searchPath is the folders that may hold the libraries, in order.
type searchPath []string

func newSearchPath(hostRoot string, dirs []string) (s searchPath) {
	dirs = slices.Clone(dirs)
	for _, dir := range []string{"Ascend/driver/lib64/driver", "Ascend/driver/lib64/common", "Ascend/driver/lib64", "dcmi"} {
		dirs = append(dirs, filepath.Join(hostRoot, "/usr/local", dir))
	}
	for _, dir := range dirs {
		if dir != "" && !slices.Contains(s, filepath.Clean(dir)) {
			s = append(s, filepath.Clean(dir))
		}
	}
	return s
}

// load loads the first usable library of that name. needers are the libraries
// that are waiting for it.
func (s searchPath) load(name string, needers ...string) (*library, error) {
	var tried []string
	refused := false
	for _, dir := range s {
		path := filepath.Join(dir, name)
		resolved, err := trusted(path)
		switch {
		case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENOTDIR):
			err = errors.New("not found")
		case err != nil:
			refused = true
		default:
			var lib *library
			if lib, err = s.loadFile(resolved, append(needers, name)); err == nil {
				return lib, nil
			}
		}
		tried = append(tried, fmt.Sprintf("%s (%v)", path, err))
	}
	// The loader would take the very file that was refused, and run its constructors.
	if !refused {
		lib, err := dlopen(name)
		if err == nil {
			if _, err = trusted(lib.path); err == nil {
				return lib, nil
			}
		}
		tried = append(tried, fmt.Sprintf("the loader's own search (%v)", err))
	}
	return nil, fmt.Errorf("cannot load %s; tried %s", name, strings.Join(tried, ", "))
}

// loadFile first loads those of a library's dependencies that are on the search
// path but not on the loader's, which is fixed when the process starts.
func (s searchPath) loadFile(path string, loading []string) (*library, error) {
	for {
		lib, err := dlopen(path)
		if err == nil {
			return lib, nil
		}
		needed, _, lacking := strings.Cut(err.Error(), ": cannot open shared object file")
		if !lacking || strings.Contains(needed, "/") || slices.Contains(loading, needed) {
			return nil, err
		}
		if _, err := s.load(needed, loading...); err != nil {
			return nil, fmt.Errorf("it needs another library: %w", err)
		}
		loading = append(loading, needed)
	}
}

func dlopen(name string) (*library, error) {
	cName := C.CString(name)
	defer C.free(unsafe.Pointer(cName))
	var message [1024]C.char
	handle := C.berth_dlopen(cName, &message[0], C.size_t(len(message)))
	if handle == nil {
		return nil, errors.New(text(message[:]))
	}
	return &library{handle: handle, path: C.GoString(C.berth_path(handle))}, nil
}

// trusted resolves path, and checks that nobody but root or we can change the
// file, the folder that path names, or any folder above either.
func trusted(path string) (string, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	file, err := filepath.EvalSymlinks(path)
	if err != nil {
		return "", err
	}
	dir, err := filepath.EvalSymlinks(filepath.Dir(path))
	if err != nil {
		return "", err
	}
	for _, at := range []string{file, dir} {
		for below := ""; at != below; at, below = filepath.Dir(at), at {
			info, err := os.Lstat(at)
			if err != nil {
				return "", err
			}
			switch owner := int(info.Sys().(*syscall.Stat_t).Uid); {
			case owner != 0 && owner != os.Geteuid():
				return "", fmt.Errorf("not trusted: %s belongs to user %d", at, owner)
			case info.Mode()&0o022 != 0 && (!info.IsDir() || info.Mode()&fs.ModeSticky == 0):
				return "", fmt.Errorf("not trusted: %s is writable by its group or by others", at)
			case at == file && !info.Mode().IsRegular():
				return "", fmt.Errorf("%s is not a regular file", at)
			}
		}
	}
	return file, nil
}

// symbol finds a function. Any may be missing from a given driver.
func (l *library) symbol(name string) (unsafe.Pointer, error) {
	cName := C.CString(name)
	defer C.free(unsafe.Pointer(cName))
	if function := C.dlsym(l.handle, cName); function != nil {
		return function, nil
	}
	return nil, fmt.Errorf("%s has no %s: %w", filepath.Base(l.path), name, ascend.StatusUnsupported)
}

// args is the shape of every function but the subscriptions: integers, up to
// two pointers, and more integers.
type args struct {
	before        []int32
	first, second unsafe.Pointer
	after         []int32
}

// into is the args of a function with one output.
func into[T any](out *T) args { return args{first: unsafe.Pointer(out)} }

// call returns a function's code, or an error if there is no such function.
func (l *library) call(name string, a args) (int32, error) {
	function, err := l.symbol(name)
	if err != nil {
		return 0, err
	}
	return int32(C.berth_call(function, ints(a.before), a.first, a.second, ints(a.after))), nil
}

func ints(values []int32) (list C.ints) {
	list.count = C.int(len(values))
	for i, value := range values {
		list.at[i] = C.int32_t(value)
	}
	return list
}

// text reads a field that may lack its final NUL.
func text(field []C.char) string {
	content, _, _ := bytes.Cut(unsafe.Slice((*byte)(unsafe.Pointer(&field[0])), len(field)), []byte{0})
	return strings.ToValidUTF8(string(content), "?")
}
