package ascend

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"strconv"
	"strings"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/inject"
	"github.com/berth/berth/vendors/ascend/internal/ledger"
	"github.com/berth/berth/vendors/ascend/internal/node"
	"github.com/berth/berth/vendors/ascend/internal/volcano"
)

// pool is a resource that Volcano books. Its kubelet IDs only count.
type pool interface {
	// offer gives the resource, without devices, and its IDs.
	offer(*node.State) (framework.Resource, []framework.DeviceID)
	// size is the number of IDs that add up to the chip.
	size(node.Chip) int
	// book reads a pod's booking, whose annotation has the given text.
	book(s *node.State, pod cluster.Pod, text string) (volcano.Booking, error)
	// fill prepares the devices of an order, and enters it.
	fill(context.Context, *order) (framework.Allocation, error)
}

// tidier is a pool that leaves things on the host.
type tidier interface {
	// tidy removes what belongs to none of the grants, which are all there are.
	tidy([]ledger.Grant, []cluster.Pod) error
}

// chipPool is whole chips.
type chipPool struct{ names ascend.Names }

func (p chipPool) offer(s *node.State) (framework.Resource, []framework.DeviceID) {
	var ids []framework.DeviceID
	for _, chip := range s.Chips {
		if p.size(chip) > 0 {
			ids = append(ids, framework.DeviceID(p.names.Chip(chip.Physical)))
		}
	}
	return framework.Resource{Name: framework.ResourceName(p.names.Resource), Socket: p.names.Type}, ids
}

func (chipPool) size(chip node.Chip) int {
	if len(chip.VNPUs) > 0 {
		return 0
	}
	return 1
}

func (p chipPool) book(s *node.State, _ cluster.Pod, text string) (volcano.Booking, error) {
	booking, err := volcano.ParseChips(s.Inventory, p.names, text)
	for _, device := range booking.Devices {
		if chip, _ := s.Chip(device.Chip); p.size(chip) == 0 {
			return booking, fmt.Errorf("chip %s is split into vNPUs", p.names.Chip(device.Chip))
		}
	}
	return booking, err
}

func (chipPool) fill(_ context.Context, o *order) (framework.Allocation, error) {
	if err := o.enter(); err != nil {
		return framework.Allocation{}, err
	}
	return o.answer(o.devices)
}

// Volcano looks for these words in a failed pod's status, and then has the pod
// created anew.
const (
	wordNoChip     = "NoNPUResource"
	wordNotCreated = "NPUSegmentFailed"
)

// corePool is AI cores, which are given out as whole chips or as new vNPUs.
type corePool struct{}

func (corePool) offer(s *node.State) (framework.Resource, []framework.DeviceID) {
	var ids []framework.DeviceID
	for _, chip := range s.Chips {
		for range chip.Cores {
			ids = append(ids, framework.DeviceID(ascend.CoreName(len(ids))))
		}
	}
	return framework.Resource{Name: framework.ResourceName(ascend.CoreResource)}, ids
}

func (corePool) size(chip node.Chip) int { return chip.Cores }

func (corePool) book(s *node.State, _ cluster.Pod, text string) (volcano.Booking, error) {
	booking, err := volcano.ParseCores(s.Inventory, text)
	if errors.Is(err, volcano.ErrNoChip) {
		err = fmt.Errorf("%s: %w", wordNoChip, err)
	}
	return booking, err
}

func (p corePool) fill(ctx context.Context, o *order) (framework.Allocation, error) {
	if err := p.provide(ctx, o); err != nil {
		return framework.Allocation{}, err
	}
	allocation, err := o.answer(o.devices)
	if o.injector.Method() != inject.Nodes {
		maps.Copy(allocation.Env, worldEnv(len(o.devices)))
	}
	return allocation, err
}

func (corePool) provide(ctx context.Context, o *order) error {
	if wanted := o.devices[0]; wanted.Virtual() && wanted.VNPU == 0 {
		err := o.node.CreateVNPU(ctx, wanted.Chip, wanted.Template, func(vnpu ascend.Device) error {
			o.devices[0], o.booking.Devices[0] = vnpu, vnpu
			for i := range o.grants {
				o.grants[i].Device = &vnpu
			}
			return o.enter()
		})
		if err != nil {
			return fmt.Errorf("%s: %s on chip %d: %w", wordNotCreated, wanted.Template, wanted.Chip, err)
		}
		// The host's /dev is visible only where it is mounted.
		if err := o.injector.Inherit(o.state.Inventory, o.devices[0]); err != nil && !errors.Is(err, fs.ErrNotExist) {
			o.log.WithError(err).Warn("A new vNPU keeps root as its owner")
		}
		return nil
	}
	for _, device := range o.devices {
		if device.Virtual() {
			continue
		}
		if err := o.node.ClearChip(ctx, device.Chip); err != nil {
			return fmt.Errorf("%s: %w", wordNoChip, err)
		}
	}
	return o.enter()
}

// worldEnv tells the training frameworks how many devices there are, which the
// job's author cannot know when asking for cores.
func worldEnv(devices int) map[string]string {
	ranks := make([]string, devices)
	for i := range ranks {
		ranks[i] = strconv.Itoa(i)
	}
	env := map[string]string{"LOCAL_RANK": strings.Join(ranks, ",")}
	for _, name := range []string{"WORLD_SIZE", "LOCAL_WORLD_SIZE", "MS_WORKER_NUM", "MS_LOCAL_WORKER", "CM_WORKER_SIZE", "CM_LOCAL_WORKER"} {
		env[name] = strconv.Itoa(devices)
	}
	return env
}
