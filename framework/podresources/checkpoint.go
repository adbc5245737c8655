package podresources

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/internal/checkpoint"
)

const maxCheckpoint = 32 << 20

// CheckpointEntry is what one container was given of one resource.
type CheckpointEntry struct {
	PodUID    string
	Container string
	Resource  framework.ResourceName

	// IDs are distinct and sorted as strings.
	IDs []framework.DeviceID
}

// ReadCheckpoint returns the allocations that the kubelet has stored in
// pluginDir, or in [framework.DefaultPluginDir] if that is "". They include
// init containers, and pods that have ended since the kubelet last cleaned up.
//
// If there is no checkpoint the error matches [io/fs.ErrNotExist]. A file over
// 32 MiB is refused. The checksum, which depends on the kubelet's internal Go
// types, is not verified.
func ReadCheckpoint(pluginDir string) ([]CheckpointEntry, error) {
	path := filepath.Join(cmp.Or(pluginDir, framework.DefaultPluginDir), checkpoint.Name)
	data, err := readCheckpoint(path)
	if err != nil {
		return nil, fmt.Errorf("reading the kubelet's checkpoint %s: %w", path, err)
	}
	var entries []CheckpointEntry
	for _, e := range data.PodDeviceEntries {
		entries = append(entries, CheckpointEntry{
			PodUID:    e.PodUID,
			Container: e.ContainerName,
			Resource:  framework.ResourceName(e.ResourceName),
			IDs:       distinct(slices.Concat(slices.Collect(maps.Values(e.DeviceIDs))...)),
		})
	}
	return entries, nil
}

func readCheckpoint(path string) (*checkpoint.Data, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // A FIFO must not block us.
	if err != nil {
		return nil, err
	}
	defer f.Close()
	raw, err := io.ReadAll(io.LimitReader(f, maxCheckpoint+1))
	if err != nil {
		return nil, err
	}
	if len(raw) > maxCheckpoint {
		return nil, fmt.Errorf("it is larger than %d MiB", maxCheckpoint>>20)
	}
	var file checkpoint.File
	if err := json.Unmarshal(raw, &file); err != nil {
		return nil, err
	}
	if file.Data == nil {
		return nil, errors.New("it has no Data")
	}
	return file.Data, nil
}
