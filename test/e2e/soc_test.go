//go:build e2e

package e2e

import (
	"os"
	"testing"
)

func TestSoCScriptStartsBothDaemonsAndThePlugin(t *testing.T) {
	n := newNode(t, "310P")
	n.writeFile("/var/lib/berth-daemon", "#!/bin/sh\necho \"$0 $* as $(id -un)\"\nexec sleep 3600\n")
	n.must(os.Chmod(n.file("/var/lib/berth-daemon"), 0o755))
	n.deploy(daemonSet{SoC: true})
	n.awaitLog("/var/slogd -d as HwHiAiUser")
	n.awaitLog("/var/dmp_daemon -I -M -U 8087 as HwDmUser")
	n.awaitAllocatable(ascend310P, 4)
}
