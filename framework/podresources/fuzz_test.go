package podresources_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/berth/berth/framework/internal/checkpoint"
	"github.com/berth/berth/framework/podresources"
)

func FuzzCheckpoint(f *testing.F) {
	f.Add([]byte(`{"Data":{"PodDeviceEntries":[{"PodUID":"u","ContainerName":"c","ResourceName":"a.io/b","DeviceIDs":{"-1":["y","x"],"0":["x"]},"AllocResp":"CgA="}]},"Checksum":1}`))
	f.Add([]byte(`{"Data":{"PodDeviceEntries":[{"DeviceIDs":["x"]}]}}`))
	f.Add([]byte(`{"Data":null}`))
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, text []byte) {
		if err := os.WriteFile(filepath.Join(dir, checkpoint.Name), text, 0o600); err != nil {
			t.Fatal(err)
		}
		entries, err := podresources.ReadCheckpoint(dir)
		if err != nil && entries != nil {
			t.Errorf("got %v along with the error %v", entries, err)
		}
		for _, entry := range entries {
			for i := 1; i < len(entry.IDs); i++ {
				if entry.IDs[i-1] >= entry.IDs[i] {
					t.Fatalf("the IDs %q are not distinct and sorted", entry.IDs)
				}
			}
		}
	})
}
