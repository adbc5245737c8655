package kubelettest

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"

	"google.golang.org/protobuf/proto"

	"github.com/berth/berth/framework/internal/checkpoint"
)

// writeCheckpoint replaces the checkpoint by a rename. It has the real format
// but a checksum of our own. The caller holds k.mu.
func (k *Kubelet) writeCheckpoint() error {
	if k.life == nil {
		return errors.New("the kubelet is stopped")
	}
	data := checkpoint.Data{RegisteredDevices: map[string][]string{}}
	for name, r := range k.life.resources {
		if r.list != nil {
			data.RegisteredDevices[string(name)] = convert[string](r.list.Healthy())
		}
	}
	for _, p := range k.pods {
		for _, g := range p.grants {
			response, err := proto.Marshal(g.response)
			if err != nil {
				return err
			}
			byNode := map[int64][]string{}
			for _, id := range g.IDs {
				for _, n := range g.numa[id] {
					byNode[int64(n)] = append(byNode[int64(n)], string(id))
				}
				if len(g.numa[id]) == 0 {
					byNode[-1] = append(byNode[-1], string(id))
				}
			}
			data.PodDeviceEntries = append(data.PodDeviceEntries, checkpoint.Entry{
				PodUID: p.UID, ContainerName: g.Container, ResourceName: string(g.Resource), DeviceIDs: byNode, AllocResp: response,
			})
		}
	}
	raw, err := json.Marshal(data)
	if err != nil {
		return err
	}

	tmp, err := os.CreateTemp(k.cfg.PluginDir, ".")
	if err != nil {
		return fmt.Errorf("writing the checkpoint: %w", err)
	}
	_, err = fmt.Fprintf(tmp, `{"Data":%s,"Checksum":%d}`, raw, crc32.ChecksumIEEE(raw))
	if err = errors.Join(err, tmp.Close()); err == nil {
		err = os.Rename(tmp.Name(), filepath.Join(k.cfg.PluginDir, checkpoint.Name))
	}
	if err != nil {
		_ = os.Remove(tmp.Name())
		return fmt.Errorf("writing the checkpoint: %w", err)
	}
	return nil
}

// checkOurs fails if dir has a checkpoint that no stand-in wrote. Overwriting
// that of a stopped kubelet would cost the node its allocations.
func checkOurs(dir string) error {
	path := filepath.Join(dir, checkpoint.Name)
	raw, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("starting the kubelet stand-in: %w", err)
	}
	var file struct {
		Data     json.RawMessage
		Checksum uint32
	}
	if json.Unmarshal(raw, &file) != nil || file.Data == nil || file.Checksum != crc32.ChecksumIEEE(file.Data) {
		return fmt.Errorf("%s may be a real kubelet's, and the stand-in would overwrite it", path)
	}
	return nil
}
