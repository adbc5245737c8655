package ascend

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/ledger"
	"github.com/berth/berth/vendors/ascend/internal/node"
	"github.com/berth/berth/vendors/ascend/internal/softshare"
	"github.com/berth/berth/vendors/ascend/internal/volcano"
)

// quotas is the layout of soft share, in which MindCluster knows plain chips that
// stay free until their quotas are used up.
type quotas struct{ preset }

func (quotas) free(s *node.State, chip node.Chip, u unit) bool {
	cores, memory := used(s.Grants, s.Pods, chip.Physical)
	return !u.virtual && cores < softshare.Whole && (chip.HBM == 0 || memory < chip.HBM)
}

// used sums up the quotas on a chip.
func used(grants []ledger.Grant, pods []cluster.Pod, chip ascend.PhysicalID) (cores int, memory uint64) {
	var counted []ledger.Owner
	for _, grant := range grants {
		if grant.Device == nil || grant.Device.Chip != chip {
			continue
		}
		if cores++; slices.Contains(counted, grant.Owner) {
			continue
		}
		counted = append(counted, grant.Owner)
		if pod, ok := grant.Owner.In(pods); ok {
			limits, _ := softshare.LimitsOf(pod)
			memory += limits.Memory
		}
	}
	return cores, memory
}

// quotaPool is hundredths of chips.
type quotaPool struct {
	names ascend.Names
	store *softshare.Store
	// users are those of the last look, and swept when the folders
	// were last gone through.
	users map[softshare.User]bool
	swept time.Time
}

func (p *quotaPool) offer(s *node.State) (framework.Resource, []framework.DeviceID) {
	var ids []framework.DeviceID
	for _, chip := range s.Chips {
		for i := range p.size(chip) {
			ids = append(ids, framework.DeviceID(p.names.Share(chip.Physical, i)))
		}
	}
	return framework.Resource{Name: framework.ResourceName(p.names.Resource), Socket: p.names.Type}, ids
}

func (p *quotaPool) size(chip node.Chip) int { return softshare.Whole * chipPool{}.size(chip) }

func (p *quotaPool) book(s *node.State, pod cluster.Pod, text string) (volcano.Booking, error) {
	booking, err := chipPool{p.names}.book(s, pod, text)
	if err != nil {
		return booking, err
	}
	if len(booking.Devices) != 1 {
		return booking, fmt.Errorf("it names %d chips, but a pod shares one", len(booking.Devices))
	}
	limits, err := softshare.LimitsOf(pod)
	if err != nil {
		return booking, fmt.Errorf("it names a chip to share, but %w", err)
	}
	booking.Size = limits.Cores
	return booking, nil
}

func (p *quotaPool) fill(_ context.Context, o *order) (framework.Allocation, error) {
	chip, _ := o.state.Chip(o.devices[0].Chip)
	limits, _ := softshare.LimitsOf(o.pod.Pod) // book has read them.
	err := o.node.Check(o.grants, func(others []ledger.Grant) error {
		if _, memory := used(others, o.state.Pods, chip.Physical); chip.HBM > 0 && memory+limits.Memory > chip.HBM {
			return fmt.Errorf("the pod asks for %d MB of chip %s, which has %d MB, with %d MB given to other pods",
				limits.Memory, p.names.Chip(chip.Physical), chip.HBM, memory)
		}
		return nil
	})
	if err != nil {
		return framework.Allocation{}, err
	}
	before := ""
	if len(o.pod.Held) > 0 {
		before = o.pod.Held[0].QuotaDir
	}
	dir, mounts, err := p.store.Prepare(chip.Chip, limits, before)
	if err != nil {
		return framework.Allocation{}, fmt.Errorf("cannot write the pod's limits for chip %s: %w", p.names.Chip(chip.Physical), err)
	}
	p.users[softshare.User{Chip: chip.Physical, Dir: dir}] = true
	for i := range o.grants {
		o.grants[i].QuotaDir = dir
	}
	if err := o.enter(); err != nil {
		return framework.Allocation{}, err
	}
	allocation, err := o.answer(o.devices)
	allocation.Mounts = append(allocation.Mounts, mounts...)
	return allocation, err
}

func (p *quotaPool) tidy(grants []ledger.Grant, pods []cluster.Pod) error {
	var users []softshare.User
	for _, grant := range grants {
		if grant.Device == nil {
			return nil // Its limits could be any.
		}
		user := softshare.User{Chip: grant.Device.Chip, Dir: grant.QuotaDir}
		if user.Dir == "" {
			if pod, ok := grant.Owner.In(pods); ok {
				user.Pod = &pod
			}
		}
		users = append(users, user)
	}
	// Allocate waits for a sweep, so there is one only if a user has gone, or now
	// and then for what an earlier one has failed to remove.
	before := p.users
	p.users = map[softshare.User]bool{}
	for _, user := range users {
		user.Pod = nil
		p.users[user] = true
		delete(before, user)
	}
	adopted := slices.ContainsFunc(users, func(u softshare.User) bool { return u.Dir == "" })
	if len(before) == 0 && !adopted && time.Since(p.swept) < time.Minute {
		return nil
	}
	p.swept = time.Now()
	return p.store.Sweep(slices.Compact(users))
}
