package ascend

import (
	"errors"
	"fmt"
)

// Status is a failure code of the driver. Test for one with [errors.Is].
type Status int32

// The codes that callers act on.
const (
	StatusBadParameter           Status = -8001
	StatusNotPermitted           Status = -8002
	StatusInternal               Status = -8005
	StatusTimeout                Status = -8006
	StatusInvalidDevice          Status = -8007
	StatusNoDevice               Status = -8008
	StatusNotReady               Status = -8012
	StatusUnsupportedInContainer Status = -8013
	StatusResetFailed            Status = -8015
	StatusInUse                  Status = -8020
	StatusNotConfigured          Status = -8023
	StatusUnsupported            Status = -8255
)

func (s Status) Error() string {
	meaning, ok := map[Status]string{
		StatusBadParameter:           "bad parameter",
		StatusNotPermitted:           "not permitted",
		StatusInternal:               "internal error",
		StatusTimeout:                "timed out",
		StatusInvalidDevice:          "invalid device",
		StatusNoDevice:               "no such device",
		StatusNotReady:               "not ready",
		StatusUnsupportedInContainer: "not supported in a container",
		StatusResetFailed:            "reset failed",
		StatusInUse:                  "in use",
		StatusNotConfigured:          "not configured",
		StatusUnsupported:            "not supported",
	}[s]
	if !ok {
		meaning = "failed"
	}
	return fmt.Sprintf("%s (driver code %d)", meaning, int32(s))
}

// IsUnsupported reports whether err says that this driver or chip does not
// offer a call. That is never a fault of the chip.
func IsUnsupported(err error) bool {
	return errors.Is(err, StatusUnsupported) || errors.Is(err, StatusUnsupportedInContainer)
}
