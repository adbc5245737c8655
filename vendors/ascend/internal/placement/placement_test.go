package placement

import (
	"fmt"
	"maps"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/topology"
)

func name(c ascend.Chip) framework.DeviceID {
	return framework.DeviceID(fmt.Sprint("npu-", c.Physical))
}

// set has a bit for each physical ID.
type set uint16

func of(chips ...int) (s set) {
	for _, chip := range chips {
		s |= 1 << chip
	}
	return s
}

func (s set) size() int { return bits.OnesCount16(uint16(s)) }

func (s set) ids() (ids []framework.DeviceID) {
	for i := range ascend.PhysicalID(16) {
		if s&(1<<i) != 0 {
			ids = append(ids, name(ascend.Chip{Physical: i}))
		}
	}
	return ids
}

func request(free, must set, size int) framework.PreferenceRequest {
	return framework.PreferenceRequest{Available: free.ids(), MustInclude: must.ids(), Size: size}
}

// inventory lists the chips highest first, with card and logic IDs that do not
// follow the physical ones.
func inventory(family ascend.Family, chips, perCard int, like ascend.Chip) ascend.Inventory {
	inv := ascend.Inventory{Family: family}
	for i := chips - 1; i >= 0; i-- {
		like.Physical = ascend.PhysicalID(i)
		like.Address = ascend.Address{
			Card: ascend.CardID(100 - 3*(i/perCard)), Slot: ascend.CardSlot(i % perCard), Logic: ascend.LogicID(len(inv.Chips)),
		}
		inv.Chips = append(inv.Chips, like)
	}
	return inv
}

func without(inv ascend.Inventory, lost ascend.PhysicalID) ascend.Inventory {
	inv.Chips = slices.DeleteFunc(inv.Chips, func(c ascend.Chip) bool { return c.Physical == lost })
	return inv
}

func products() map[string]ascend.Inventory {
	shifted := inventory(ascend.Family310P, 6, 2, ascend.Chip{})
	for i := range shifted.Chips {
		shifted.Chips[i].Physical++
	}
	return map[string]ascend.Inventory{
		"910":            inventory(ascend.Family910, 8, 1, ascend.Chip{}),
		"910 half":       inventory(ascend.Family910, 4, 1, ascend.Chip{}),
		"910 less one":   without(inventory(ascend.Family910, 8, 1, ascend.Chip{}), 1),
		"A2 8":           inventory(ascend.Family910B, 8, 1, ascend.Chip{}),
		"A2 16":          inventory(ascend.Family910B, 16, 1, ascend.Chip{}),
		"A2 cards":       inventory(ascend.Family910B, 16, 1, ascend.Chip{Board: 0x28}),
		"A3":             inventory(ascend.FamilyA3, 16, 2, ascend.Chip{Board: 0xb0}),
		"A3 less one":    without(inventory(ascend.FamilyA3, 8, 2, ascend.Chip{Board: 0xb0}), 0),
		"A3 by logic ID": inventory(ascend.FamilyA3, 16, 1, ascend.Chip{Board: 0xb0}),
		"300I":           inventory(ascend.Family310, 16, 4, ascend.Chip{}),
		"310B":           inventory(ascend.Family310B, 1, 1, ascend.Chip{}),
		"Duo":            inventory(ascend.Family310P, 16, 2, ascend.Chip{Product: ascend.Product300IDuo}),
		"Duo from 1":     shifted,
		"300I Pro":       inventory(ascend.Family310P, 8, 1, ascend.Chip{Product: ascend.Product300IPro}),
		"350 mesh":       inventory(ascend.FamilyA5, 16, 1, ascend.Chip{Board: 0x1b, MainBoard: 0x6c}),
		"350":            inventory(ascend.FamilyA5, 16, 1, ascend.Chip{Board: 0x1b, MainBoard: 0x68}),
	}
}

// linked joins chips within blocks of size, in one direction only.
func linked(size ascend.PhysicalID, near, far ascend.LinkType) Links {
	links := Links{}
	for a := range ascend.PhysicalID(16) {
		for b := range a {
			links[[2]ascend.PhysicalID{a, b}] = far
			if a/size == b/size {
				links[[2]ascend.PhysicalID{a, b}] = near
			}
		}
	}
	return links
}

func TestChoices(t *testing.T) {
	const all = set(0xffff)
	pcie := linked(2, ascend.LinkPCIeSwitch, ascend.LinkAcrossNUMA)
	for _, c := range []struct {
		product    string
		links      Links
		free, must set
		size       int
		want       set
	}{
		{"910", nil, of(0, 1, 4, 5, 6), 0, 1, of(4)},
		{"910", nil, of(0, 1, 4, 5, 6), 0, 2, of(0, 1)},
		{"910", nil, of(0, 1, 2, 4, 5, 6, 7), 0, 2, of(4, 5)},
		{"910", nil, of(0, 1, 2, 4, 5, 6, 7), 0, 4, of(4, 5, 6, 7)},
		{"910", nil, of(0, 1, 2, 4, 5, 6, 7), 0, 5, of(0, 4, 5, 6, 7)},
		{"910", nil, 0xff, of(6), 4, of(4, 5, 6, 7)},
		{"910 less one", nil, of(0, 2, 3, 4, 5, 6, 7), 0, 4, of(4, 5, 6, 7)},
		{"910 half", nil, of(0, 2, 3), 0, 2, of(0, 2)},
		{"A2 8", linked(8, ascend.LinkHCCS, 0), of(1, 4, 5, 7), 0, 2, of(1, 4)},
		{"A2 16", nil, of(0, 1, 2, 8, 9), 0, 2, of(8, 9)},
		{"A2 16", nil, all &^ of(1), 0, 10, of(0, 8, 2, 10, 3, 11, 4, 12, 5, 13)},
		{"A2 16", nil, all &^ of(0, 1, 10, 11), 0, 10, of(2, 3, 4, 5, 6, 8, 9, 12, 13, 14)},
		{"A2 cards", nil, of(0, 1, 2, 8, 9), 0, 2, of(0, 1)},
		{"A3", nil, of(0, 1, 3, 4, 5), 0, 1, of(3)},
		{"A3", nil, of(0, 1, 3, 4, 5), 0, 2, of(0, 1)},
		{"A3", nil, of(0, 1, 3, 4, 5), 0, 4, of(0, 1, 4, 5)},
		{"A3", nil, all, of(11), 2, of(10, 11)},
		{"A3 less one", nil, of(1, 2, 3), 0, 2, of(2, 3)},
		{"A3 by logic ID", nil, of(1, 2, 3), 0, 2, of(2, 3)},
		{"300I", nil, of(0, 1, 4, 8, 9, 10), 0, 2, of(0, 1)},
		{"300I", nil, of(0, 1, 8, 9, 10), 0, 1, of(8)},
		{"300I", nil, of(0, 1, 2, 4, 8, 9, 12), 0, 4, of(4, 8, 9, 12)},
		{"Duo", nil, of(0, 2, 3, 4, 5), 0, 2, of(2, 3)},
		{"Duo", nil, of(0, 1, 4), 0, 1, of(4)},
		{"Duo", nil, of(0, 1, 2, 4, 6), 0, 4, of(0, 2, 4, 6)},
		{"Duo from 1", nil, of(2, 3, 4), 0, 2, of(3, 4)},
		{"300I Pro", nil, of(0, 2, 3), 0, 2, of(0, 2)},
		{"350 mesh", nil, of(0, 1, 2, 4, 5), 0, 2, of(4, 5)},
		{"350 mesh", nil, all &^ of(5), 0, 8, of(0, 1, 2, 3, 8, 9, 10, 11)},
		{"350 mesh", nil, all &^ of(0), 0, 5, of(1, 2, 3, 4, 5)},
		{"350", nil, of(2, 9, 10, 11), 0, 2, of(2, 9)},

		// Links decide only where the rules do not.
		{"910", pcie, of(0, 2, 4, 5, 6), 0, 2, of(0, 2)},
		{"A2 cards", pcie, of(0, 2, 4, 5), 0, 2, of(4, 5)},
		{"A3", linked(2, ascend.LinkSIO, ascend.LinkSwitchedHCCS), of(0, 2, 4, 6, 7), 0, 4, of(0, 2, 6, 7)},
		{"350", linked(2, ascend.LinkUnknown, ascend.LinkUnknown), of(0, 2, 4, 5), 0, 2, of(0, 2)},
	} {
		r := request(c.free, c.must, c.size)
		if got := New(products()[c.product], name, c.links)(r); !slices.Equal(sorted(got), sorted(c.want.ids())) {
			t.Errorf("%s, %+v: got %v, want %v", c.product, r, got, c.want.ids())
		}
	}
}

func TestNoRingFitsButThePodStillGetsChips(t *testing.T) {
	inv, r := products()["910"], request(of(0, 1, 4, 5, 6), 0, 4)
	if got := newNode(inv, name).rules()(r); got != nil {
		t.Errorf("the rules gave %v", got)
	}
	if got := New(inv, name, nil)(r); !slices.Equal(got, of(0, 1, 4, 5).ids()) {
		t.Errorf("got %v", got)
	}
}

func sorted(ids []framework.DeviceID) []framework.DeviceID { return slices.Sorted(slices.Values(ids)) }

// checker returns a function that fails the test unless policy gives a valid
// answer, and the same one for a shuffled request.
func checker(t *testing.T, policy topology.Policy, random *rand.Rand) func(free, must set, size int) {
	all := set(0xffff).ids()
	pick := func(s set) (ids []framework.DeviceID) {
		for _, i := range random.Perm(16) {
			if s&(1<<i) != 0 {
				ids = append(ids, all[i])
			}
		}
		return ids
	}
	return func(free, must set, size int) {
		r := framework.PreferenceRequest{Available: pick(free), MustInclude: pick(must), Size: size}
		got := policy(r)
		var chosen set
		for _, id := range got {
			chosen |= of(slices.Index(all, id))
		}
		if len(got) != size || chosen.size() != size || chosen&^free != 0 || must&^chosen != 0 {
			t.Fatalf("%+v: got %v", r, got)
		}
		r.Available, r.MustInclude = pick(free), pick(must)
		if again := policy(r); !slices.Equal(got, again) {
			t.Fatalf("%+v: got %v, and %v in another order", r, again, got)
		}
	}
}

func TestEveryRequestOnEightChipsGetsAValidAnswer(t *testing.T) {
	// On a 16-chip product these straddle the two boards.
	for product, shift := range map[string]int{"910": 0, "A2 8": 0, "A2 16": 4, "A3": 0, "300I": 0, "Duo": 0, "350 mesh": 0} {
		t.Run(product, func(t *testing.T) {
			t.Parallel()
			check := checker(t, New(products()[product], name, nil), rand.New(rand.NewPCG(1, 2)))
			for free := set(1); free < 256; free++ {
				for must := range free + 1 {
					for size := max(1, must.size()); must&^free == 0 && size <= free.size(); size++ {
						check(free<<shift, must<<shift, size)
					}
				}
			}
		})
	}
}

func TestEveryFreeSetOfEightLinkedChipsGetsAValidAnswer(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	check := checker(t, New(products()["A2 8"], name, linked(2, ascend.LinkHCCS, ascend.LinkHostBridge)), random)
	for free := set(1); free < 256; free++ {
		for size := 1; size <= free.size(); size++ {
			check(free, 0, size)
			if must := free & set(random.Uint32()); must.size() <= size {
				check(free, must, size)
			}
		}
	}
}

func TestSampledRequestsGetAValidAnswerOnEveryProduct(t *testing.T) {
	for _, product := range slices.Sorted(maps.Keys(products())) {
		t.Run(product, func(t *testing.T) {
			t.Parallel()
			inv, random := products()[product], rand.New(rand.NewPCG(5, 6))
			var present set
			for _, chip := range inv.Chips {
				present |= of(int(chip.Physical))
			}
			sample := func(links Links, times int) {
				check := checker(t, New(inv, name, links), random)
				for range times {
					if free := present & set(random.Uint32()|random.Uint32()); free != 0 {
						must := free & set(random.Uint32()&random.Uint32()&random.Uint32())
						check(free, must, max(must.size(), 1+random.IntN(free.size())))
					}
				}
			}
			sample(nil, 300)
			sample(linked(4, ascend.LinkHCCS, ascend.LinkAcrossNUMA), 15)
		})
	}
}

func BenchmarkSixteenChips(b *testing.B) {
	links := linked(4, ascend.LinkPCIeSwitch, ascend.LinkAcrossNUMA)
	for _, c := range []struct{ path, product string }{{"rules", "A3"}, {"rules", "A2 16"}, {"links", "A2 cards"}} {
		policy := New(products()[c.product], name, links)
		for _, size := range []int{2, 3, 4, 8, 12} {
			r := request(0xffff, 0, size)
			b.Run(fmt.Sprintf("%s/%s/size=%d", c.path, c.product, size), func(b *testing.B) {
				for b.Loop() {
					policy(r)
				}
			})
		}
	}
}
