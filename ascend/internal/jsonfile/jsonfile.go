// Package jsonfile follows a JSON file that may appear, change or break while
// the plugin runs.
package jsonfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"reflect"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/berth/berth/ascend/internal/files"
)

// File is a file and the last good value parsed from it.
type File[T any] struct {
	Path string
	// Limit is the largest size accepted, in MiB.
	Limit int64
	// Parse is given UTF-8 without a byte order mark.
	Parse func(text []byte) (*T, error)

	value   *T
	version fs.FileInfo // what was last parsed
	invalid error       // why that version was refused
}

// Load returns the last good value, or nil if there is none, and the reason why
// the file as it stands is unusable. An unchanged file costs one stat.
func (f *File[T]) Load() (*T, error) {
	info, err := os.Stat(f.Path)
	if err == nil && files.Unchanged(f.version, info) {
		return f.value, f.invalid
	}
	var text []byte
	if err == nil {
		text, err = f.read()
	}
	if err != nil {
		f.version = nil
		return f.value, err
	}
	f.version, f.invalid = info, nil
	if value, err := f.Parse(text); err != nil {
		f.invalid = fmt.Errorf("%s: %w", f.Path, err)
	} else {
		f.value = value
	}
	return f.value, f.invalid
}

// LoadOptional is Load for a file whose absence is no error and drops the value.
func (f *File[T]) LoadOptional() (*T, error) {
	value, err := f.Load()
	if errors.Is(err, fs.ErrNotExist) {
		f.value = nil
		return nil, nil
	}
	return value, err
}

func (f *File[T]) read() ([]byte, error) {
	data, err := files.Read(f.Path, f.Limit)
	if err == nil {
		data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", f.Path, err)
	}
	return data, nil
}

// Unmarshal is [json.Unmarshal] with errors for the person who edits the file:
// they name the line, and no Go type.
func Unmarshal[T any](text []byte, into *T) error {
	err := json.Unmarshal(text, into)
	line := func(offset int64) int { return 1 + bytes.Count(text[:max(offset-1, 0)], []byte("\n")) }
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Errorf("line %d: not valid JSON: %w", line(syntax.Offset), err)
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("line %d: %w", line(mismatch.Offset), Explain(err))
	}
	return err
}

// Explain rewords a type mismatch in JSON's terms. Other errors pass through.
func Explain(err error) error {
	mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err)
	if !ok {
		return err
	}
	want := "a whole number"
	switch mismatch.Type.Kind() {
	case reflect.Struct:
		want = "an object in { }"
	case reflect.Slice:
		want = "a list in [ ]"
	case reflect.String:
		want = "a string in quotes"
	}
	if mismatch.Field != "" {
		want += " for " + mismatch.Field
	}
	return fmt.Errorf("expected %s, found %.40s", want, mismatch.Value)
}
