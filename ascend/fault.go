package ascend

import (
	"fmt"
	"time"
)

// FaultCode identifies a kind of fault. The driver's codes have 32 bits; those
// that MindCluster makes up have up to nine hex digits.
type FaultCode uint64

// Codes with a fixed meaning.
const (
	// CodeLostCard stands for a chip that no longer answers. The driver never
	// reports it; MindCluster's components know it.
	CodeLostCard FaultCode = 0x40F84E00
	// CodeLinkDown is a RoCE link that is down.
	CodeLinkDown FaultCode = 0x81078603
	// CodeResetFinished is a notice, not a fault.
	CodeResetFinished FaultCode = 0x8C2FA009
)

// String gives upper-case hex without a prefix.
func (c FaultCode) String() string { return fmt.Sprintf("%X", uint64(c)) }

// Severity is the driver's own rating of a fault.
type Severity uint8

// The severities, numbered as the driver numbers them.
const (
	SeverityNotice Severity = iota
	SeverityMinor
	SeverityMajor
	SeverityCritical
)

// Assertion is what an event says about its fault.
type Assertion uint8

// The assertions, numbered as the driver numbers them.
const (
	Recovered Assertion = iota
	Raised
	// OneOff is a fault that is over as soon as it is raised.
	OneOff
)

// Event is a change in a chip's faults. It has no time: the driver stamps a
// recovery with the time of the raise, so receivers use their own clock.
type Event struct {
	Chip      LogicID
	Code      FaultCode
	Severity  Severity
	Assertion Assertion

	// Overflow marks an event that says only that others were dropped, so that
	// every chip has to be polled.
	Overflow bool
}

// SwitchEvent is a fault of one of an A3's switch chips, or a change in one.
type SwitchEvent struct {
	Type       uint32
	Subtype    uint32
	PeerDevice uint16
	PeerPort   uint16
	Chip       uint16
	// Port is 0xFFFF for a fault of the whole switch chip.
	Port      uint16
	Severity  Severity
	Assertion Assertion
	// RaisedAt is zero if the driver does not tell.
	RaisedAt time.Time
}

// Level is how MindCluster handles a fault. A greater level is more severe.
type Level uint8

// The levels, under the names that MindCluster gives them.
const (
	NormalNPU Level = iota
	NotHandleFault
	SubHealthFault
	RestartRequest
	RestartBusiness
	FreeRestartNPU
	RestartNPU
	PreSeparateNPU
	SeparateNPU
	ManuallySeparateNPU
)

func (l Level) String() string {
	names := [...]string{
		"NormalNPU", "NotHandleFault", "SubHealthFault", "RestartRequest", "RestartBusiness",
		"FreeRestartNPU", "RestartNPU", "PreSeparateNPU", "SeparateNPU", "ManuallySeparateNPU",
	}
	if int(l) >= len(names) {
		return fmt.Sprintf("Level(%d)", uint8(l))
	}
	return names[l]
}

// MarshalText gives the level's name.
func (l Level) MarshalText() ([]byte, error) { return []byte(l.String()), nil }

// UnmarshalText accepts exactly the names that MarshalText gives.
func (l *Level) UnmarshalText(text []byte) error {
	for level := NormalNPU; level <= ManuallySeparateNPU; level++ {
		if level.String() == string(text) {
			*l = level
			return nil
		}
	}
	return fmt.Errorf("%q is not a fault level", text)
}
