package placement

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
)

func TestNUMANodes(t *testing.T) {
	sysfs := t.TempDir()
	for path, text := range map[string]string{
		"devices/system/node/online":             "0,2-3,10\n",
		"devices/system/node/node0/cpulist":      "0-23,48-71\n",
		"devices/system/node/node2/cpulist":      "24-47\n",
		"devices/system/node/node3/cpulist":      "\n",
		"devices/system/node/node10/cpulist":     "72\n",
		"bus/pci/devices/0000:c1:00.0/numa_node": "3\n",
		"bus/pci/devices/0000:c2:00.0/numa_node": "-1\n",
	} {
		path = filepath.Join(sysfs, path)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	for _, c := range []struct {
		affinity string
		pci      ascend.PCIAddress
		want     []framework.NUMANode
	}{
		{"0-23,48-71", "0000:c1:00.0", []framework.NUMANode{0}},
		{"47, 72\n", "", []framework.NUMANode{2, 10}},
		{"0-2000000000", "", []framework.NUMANode{0, 2, 10}},
		{"", "0000:c1:00.0", []framework.NUMANode{3}},
		{"500", "0000:c1:00.0", []framework.NUMANode{3}},
		{"0-23,48-", "0000:c1:00.0", []framework.NUMANode{3}},
		{"0-23,48-7", "0000:c1:00.0", []framework.NUMANode{3}},
		{"", "0000:c2:00.0", nil},
		{"", "0000:c3:00.0", nil},
		{"", "", nil},
	} {
		if got := NUMANodes(sysfs, c.affinity, c.pci); !slices.Equal(got, c.want) {
			t.Errorf("%q, %q: got %v, want %v", c.affinity, c.pci, got, c.want)
		}
	}
}
