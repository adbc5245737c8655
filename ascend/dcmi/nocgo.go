//go:build !cgo

package dcmi

import (
	"errors"

	"github.com/berth/berth/ascend"
)

// Driver cannot be had without cgo.
type Driver struct{ ascend.Driver }

// Open always fails without cgo.
func Open(string, ...string) (*Driver, error) {
	return nil, errors.New("this program cannot load libdcmi.so because it was built without cgo; build it with CGO_ENABLED=1 and a C compiler")
}
