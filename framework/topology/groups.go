package topology

import (
	"cmp"
	"slices"

	"github.com/berth/berth/framework"
)

// Group lists devices that belong together, lowest first, whether free or not.
// Groups are listed lowest first too, and ties go to the lowest. A device that
// is listed twice counts where it comes first. One that is in no group is never
// chosen, and a request that must include it gets no answer.
type Group []framework.DeviceID

// Fit ranks groups for [OneGroup]. For a request's size it lists how many free
// devices a group should have, best first. Counts that are not listed come after
// those that are, smallest first, so a nil Fit means the tightest fit.
type Fit map[int][]int

// OneGroup takes all devices from one group: that of the must-include devices,
// or else the best by fit. It has no answer if no single group will do.
func OneGroup(groups []Group, fit Fit) Policy {
	orders := make(Fit, len(fit))
	for size, order := range fit {
		orders[size] = slices.Clone(order)
	}
	return over(groups, func(pools []*pool, size int) bool {
		return takeFromOne(pools, size, orders[size])
	})
}

// WholeGroups takes as many whole groups as the size holds, and what is left
// over from the one group that fits it most tightly. A group is whole if it has
// as many free devices as the largest group has members. It has no answer if too
// few are whole, or the must-include devices are spread over too many.
//
// Groups may cut across the hardware: to pair each device with its peer on
// another board, make each pair a group.
func WholeGroups(groups []Group) Policy {
	whole := 1
	for _, group := range groups {
		whole = max(whole, len(group))
	}
	return over(groups, func(pools []*pool, size int) bool {
		slices.SortStableFunc(pools, mostTaken)
		var rest []*pool
		for _, p := range pools {
			if size >= whole && len(p.free) == whole {
				p.taken = whole
				size -= whole
			} else {
				rest = append(rest, p)
			}
		}
		return size < whole && takeFromOne(rest, size, nil)
	})
}

// Drain uses up the groups with the fewest free devices first, which keeps the
// others whole. Groups with must-include devices go before all others.
func Drain(groups []Group) Policy {
	return oneByOne(groups, func(a, b *pool, _ int) int {
		return cmp.Or(mostTaken(a, b), cmp.Compare(len(a.free), len(b.free)))
	})
}

// Pack takes devices from as few groups as it can, and from the tightest fit
// where one group will do. With a group for the shares of each chip, it fills
// one chip before it starts on the next.
func Pack(groups []Group) Policy {
	return oneByOne(groups, func(a, b *pool, need int) int {
		return cmp.Or(
			mostTaken(a, b),
			cmp.Compare(min(b.left(), need), min(a.left(), need)),
			cmp.Compare(a.left(), b.left()),
		)
	})
}

// Spread takes devices from as many groups as it can, evenly, starting with
// those that have the most free. With a group for the shares of each chip, it
// gives distinct chips, the least busy first.
func Spread(groups []Group) Policy {
	return oneByOne(groups, func(a, b *pool, _ int) int {
		return cmp.Or(cmp.Compare(a.taken, b.taken), cmp.Compare(b.left(), a.left()))
	})
}

// pool is what a group offers to one request.
type pool struct {
	// free has the must-include devices first, then the others, lowest first.
	free []int
	// taken is how many of free, from its start, are in the answer so far.
	taken int
}

func (p *pool) left() int { return len(p.free) - p.taken }

func mostTaken(a, b *pool) int { return cmp.Compare(b.taken, a.taken) }

// over makes a Policy of choose, which gets a pool for each group with the
// must-include devices taken, and reports whether it could raise the total to
// size.
func over(groups []Group, choose func(pools []*pool, size int) bool) Policy {
	type place struct{ group, rank int }
	var ids []framework.DeviceID
	places := map[framework.DeviceID]place{}
	for g, group := range groups {
		for _, id := range group {
			if _, seen := places[id]; !seen {
				places[id] = place{g, len(ids)}
				ids = append(ids, id)
			}
		}
	}
	count := len(groups)

	return func(r framework.PreferenceRequest) []framework.DeviceID {
		pools := make([]*pool, count)
		for g := range pools {
			pools[g] = &pool{}
		}
		seen := make([]bool, len(ids))
		add := func(list []framework.DeviceID) {
			for _, id := range list {
				if at, ok := places[id]; ok && !seen[at.rank] {
					seen[at.rank] = true
					pools[at.group].free = append(pools[at.group].free, at.rank)
				}
			}
		}
		add(r.MustInclude)
		for _, p := range pools {
			p.taken = len(p.free)
		}
		add(r.Available)
		for _, p := range pools {
			slices.Sort(p.free[p.taken:])
		}
		if r.Size < 1 || !choose(pools, r.Size) {
			return nil
		}

		var ranks []int
		for _, p := range pools {
			ranks = append(ranks, p.free[:p.taken]...)
		}
		slices.Sort(ranks)
		answer := make([]framework.DeviceID, len(ranks))
		for i, rank := range ranks {
			answer[i] = ids[rank]
		}
		if !meets(answer, r) {
			return nil
		}
		return answer
	}
}

// oneByOne takes each further device from the pool that compares lowest, given
// how many devices are still needed.
func oneByOne(groups []Group, compare func(a, b *pool, need int) int) Policy {
	return over(groups, func(pools []*pool, size int) bool {
		for need := size - taken(pools); need > 0; need-- {
			var best *pool
			for _, p := range pools {
				if p.left() > 0 && (best == nil || compare(p, best, need) < 0) {
					best = p
				}
			}
			if best == nil {
				return false
			}
			best.taken++
		}
		return true
	})
}

// takeFromOne takes size devices from the best pool that has all those taken so
// far. order lists the best counts of free devices.
func takeFromOne(pools []*pool, size int, order []int) bool {
	must := taken(pools)
	if must > size || size == 0 {
		return must == size
	}
	rank := func(p *pool) int {
		if i := slices.Index(order, len(p.free)); i >= 0 {
			return i
		}
		return len(order) + len(p.free)
	}
	var best *pool
	for _, p := range pools {
		if p.taken == must && len(p.free) >= size && (best == nil || rank(p) < rank(best)) {
			best = p
		}
	}
	if best == nil {
		return false
	}
	best.taken = size
	return true
}

func taken(pools []*pool) (n int) {
	for _, p := range pools {
		n += p.taken
	}
	return n
}
