package health

import (
	"bytes"
	"testing"
)

func FuzzLinkOutput(f *testing.F) {
	for _, output := range []string{"link status: UP\n", "warning\r\n link status:\tDOWN\r\n", "link status: UP\nlink status: DOWN", "link status: UPPER"} {
		f.Add([]byte(output))
	}
	f.Fuzz(func(t *testing.T, output []byte) {
		state := parseLink(output)
		if state == LinkUnknown {
			return
		}
		if state != LinkUp && state != LinkDown || !bytes.Contains(output, []byte(state)) {
			t.Errorf("the state %q is not in the output", state)
		}
		if twice := parseLink(append(output, "\nlink status: DOWN\n"...)); twice != LinkUnknown {
			t.Errorf("two answers give %q", twice)
		}
	})
}
