package dcmi

// #include "glue.h"
import "C"

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"syscall"
	"unsafe"

	"github.com/berth/berth/ascend"
)

// Health implements [ascend.Monitor].
func (d *Driver) Health(chip ascend.Address) (ascend.Severity, error) {
	health, err := query[uint32](d, chip, function{"dcmi_get_device_health", "dcmiv2_get_device_health"})
	if health == invalid {
		return 0, fmt.Errorf("the chip is absent: %w", ascend.StatusNotReady)
	}
	if err == nil {
		err = within("the chip's health", health, 0, int(ascend.SeverityCritical))
	}
	if err != nil {
		return 0, err
	}
	return ascend.Severity(health), nil
}

// FaultCodes implements [ascend.Monitor].
func (d *Driver) FaultCodes(chip ascend.Address) ([]ascend.FaultCode, error) {
	const capacity = 128
	var list [capacity]uint32
	var count int32
	err := d.onChip(chip, function{"dcmi_get_device_errorcode_v2", "dcmiv2_get_device_error_code_list"},
		args{first: unsafe.Pointer(&count), second: unsafe.Pointer(&list), after: []int32{capacity}})
	if err == nil {
		err = within("the number of faults", count, 0, capacity)
	}
	if err != nil {
		return nil, err
	}
	var codes []ascend.FaultCode
	for _, code := range list[:count] {
		if code != 0 {
			codes = append(codes, ascend.FaultCode(code))
		}
	}
	return codes, nil
}

// Subscribe implements [ascend.Monitor]. If deliver falls some thousands of
// events behind, later ones are dropped and it gets an overflow event.
func (d *Driver) Subscribe(deliver func(ascend.Event)) error {
	name, err := d.name(function{"dcmi_subscribe_fault_event", "dcmiv2_subscribe_fault_event"})
	if err != nil {
		return err
	}
	function, err := d.lib.symbol(name)
	if err != nil {
		return err
	}
	start := func() error {
		if d.api == v2 {
			return status(name, int32(C.berth_subscribe_v2(function)))
		}
		return status(name, int32(C.berth_subscribe_v1(function)))
	}
	return listen(d, C.CHIP_QUEUE, start, func(fault *C.chip_fault) {
		if fault.code != 0 {
			deliver(ascend.Event{
				Chip: ascend.LogicID(fault.logic), Code: ascend.FaultCode(fault.code),
				Severity: ascend.Severity(fault.severity), Assertion: ascend.Assertion(fault.assertion),
			})
		}
	}, func() {
		if C.berth_overflowed() != 0 {
			deliver(ascend.Event{Overflow: true})
		}
	})
}

// listen starts a subscription and hands each record of its queue to handle
// until Close. It calls idle whenever it has handled all that it has read.
func listen[T any](d *Driver, queue C.int, start func() error, handle func(*T), idle func()) error {
	fd := C.berth_claim(queue)
	if fd == -C.int(syscall.EBUSY) {
		return fmt.Errorf("this process has a subscription: %w", ascend.StatusInUse)
	} else if fd < 0 {
		return fmt.Errorf("open the event queue: %w", syscall.Errno(-fd))
	}
	pipe := os.NewFile(uintptr(fd), "event queue")
	err := start()

	d.mu.Lock()
	defer d.mu.Unlock()
	if err == nil && d.closed {
		err = ascend.ErrClosed
	}
	if err != nil {
		pipe.Close()
		C.berth_release(queue)
		return err
	}
	stop, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		var record T
		raw := unsafe.Slice((*byte)(unsafe.Pointer(&record)), unsafe.Sizeof(record))
		reader := bufio.NewReader(pipe)
		for {
			if _, err := io.ReadFull(reader, raw); err != nil {
				return
			}
			select {
			case <-stop:
				return
			default:
			}
			if handle(&record); reader.Buffered() == 0 {
				idle()
			}
		}
	}()
	d.readers = append(d.readers, func() {
		close(stop)
		pipe.Close()
		<-stopped
		C.berth_release(queue)
	})
	return nil
}

// Close implements [ascend.Driver]. It waits for a delivery in progress. The
// libraries stay loaded, since their threads cannot be stopped.
func (d *Driver) Close() error {
	d.mu.Lock()
	readers := d.readers
	d.readers, d.closed = nil, true
	d.mu.Unlock()
	for _, stop := range readers {
		stop()
	}
	return nil
}
