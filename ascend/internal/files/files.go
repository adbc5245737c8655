// Package files reads files that an operator or the driver may change at any time.
package files

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"
)

// Read returns the content of a regular file of at most limitMiB. It refuses
// anything else at once, with an error that leaves naming the file to the caller.
func Read(name string, limitMiB int64) ([]byte, error) {
	file, err := os.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0) // Opening a pipe would block.
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file")
	}
	var content bytes.Buffer
	size, limit := info.Size(), limitMiB<<20
	if size <= limit {
		content.Grow(int(size) + bytes.MinRead)
		size, err = content.ReadFrom(io.LimitReader(file, limit+1)) // It may be growing.
	}
	if size > limit {
		return nil, fmt.Errorf("it is larger than the limit of %d MiB", limitMiB)
	}
	return content.Bytes(), err
}

// Unchanged reports whether now describes the same version of a file as before,
// which may be nil.
func Unchanged(before, now fs.FileInfo) bool {
	return before != nil && os.SameFile(before, now) && before.Size() == now.Size() && before.ModTime().Equal(now.ModTime())
}
