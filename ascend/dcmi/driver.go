//go:build cgo

package dcmi

import (
	"fmt"
	"sync"

	"github.com/berth/berth/ascend"
)

// Driver is the loaded library. Like any [ascend.Driver] it must be used
// through an [ascend.Owner].
type Driver struct {
	search    searchPath
	lib       *library
	switchLib *library // nil until it is loaded and initialised
	api       api

	mu      sync.Mutex
	closed  bool
	readers []func() // each stops one
}

var _ ascend.Driver = (*Driver)(nil)

// api is the generation of the interface that Init found to work.
type api int

const (
	uninitialised api = iota
	v1                // dcmi_*, by card and slot
	v2                // dcmiv2_*, by logic ID
)

// Open loads libdcmi.so and calls nothing in it. It looks in dirs, then in the
// driver's install folders under hostRoot, then wherever the loader does. It
// refuses a file that anyone but root or this user could have changed. The error
// says what was wrong with each path.
func Open(hostRoot string, dirs ...string) (*Driver, error) {
	search := newSearchPath(hostRoot, dirs)
	lib, err := search.load("libdcmi.so")
	if err != nil {
		return nil, err
	}
	return &Driver{search: search, lib: lib}, nil
}

// Path is the file that was loaded.
func (d *Driver) Path() string { return d.lib.path }

// Init implements [ascend.Enumerator]. The first interface that starts is kept.
func (d *Driver) Init() error {
	if d.api != uninitialised {
		return d.call(function{"dcmi_init", "dcmiv2_init"}, args{})
	}
	// One library exports both, so only trying tells which fits the hardware.
	first := d.callSymbol("dcmi_init", args{})
	if first == nil {
		d.api = v1
		return nil
	}
	second := d.callSymbol("dcmiv2_init", args{})
	if second == nil {
		d.api = v2
		return nil
	}
	if ascend.IsUnsupported(first) {
		first, second = second, first
	}
	return fmt.Errorf("%w; %s", first, second.Error()) // the status is that of the likelier interface
}

// function is a function's symbol in each interface, or "" where there is none.
type function struct{ v1, v2 string }

func (d *Driver) name(f function) (string, error) {
	name := f.v1
	switch d.api {
	case uninitialised:
		return "", fmt.Errorf("the driver is not initialised: %w", ascend.StatusNotReady)
	case v2:
		name = f.v2
	}
	if name == "" {
		return "", fmt.Errorf("this interface has no counterpart of %s: %w", f.v1+f.v2, ascend.StatusUnsupported)
	}
	return name, nil
}

func (d *Driver) call(f function, a args) error {
	name, err := d.name(f)
	if err != nil {
		return err
	}
	return d.callSymbol(name, a)
}

func (d *Driver) callSymbol(name string, a args) error {
	code, err := d.lib.call(name, a)
	if err != nil {
		return err
	}
	return status(name, code)
}

// onChip calls a function whose first parameters name a chip.
func (d *Driver) onChip(chip ascend.Address, f function, a args) error {
	a.before = append(d.target(chip), a.before...)
	return d.call(f, a)
}

func (d *Driver) target(chip ascend.Address) []int32 {
	if d.api == v2 {
		return []int32{int32(chip.Logic)}
	}
	return []int32{int32(chip.Card), int32(chip.Slot)}
}

// query calls a function that takes a chip and fills in one value.
func query[T any](d *Driver, chip ascend.Address, f function) (value T, err error) {
	if err = d.onChip(chip, f, into(&value)); err != nil {
		var zero T
		return zero, err
	}
	return value, nil
}

func status(name string, code int32) error {
	if code == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w", name, ascend.Status(code))
}

// within checks a count or ID that the driver returned.
func within[T ~int32 | ~uint32](what string, value T, low, high int) error {
	if int64(value) < int64(low) || int64(value) > int64(high) {
		return fmt.Errorf("the driver gave %d as %s, outside %d to %d: %w", value, what, low, high, ascend.StatusInternal)
	}
	return nil
}
