package linkscore_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/topology"
	"github.com/berth/berth/framework/topology/linkscore"
)

type links func(a, b int) linkscore.Link

func ids(numbers ...int) (out []framework.DeviceID) {
	for _, n := range numbers {
		out = append(out, framework.DeviceID(strconv.Itoa(n)))
	}
	return out
}

func upTo(n int) (out []int) {
	for i := range n {
		out = append(out, i)
	}
	return out
}

func policy(link links) topology.Policy {
	all := ids(upTo(16)...)
	return linkscore.New(all, func(a, b framework.DeviceID) linkscore.Link {
		return link(slices.Index(all, a), slices.Index(all, b))
	})
}

func blocks(size int) links {
	return func(a, b int) linkscore.Link {
		if a/size == b/size {
			return linkscore.Fabric
		}
		return linkscore.AcrossNUMA
	}
}

func table(pairs map[[2]int]linkscore.Link) links {
	return func(a, b int) linkscore.Link { return pairs[[2]int{min(a, b), max(a, b)}] }
}

func TestChoices(t *testing.T) {
	oneWay := func(a, b int) linkscore.Link {
		if a == 0 && b == 1 {
			return linkscore.Fabric
		}
		return table(map[[2]int]linkscore.Link{{2, 3}: linkscore.Switch})(a, b)
	}
	// Taking the best pair, 1 and 2, would strand 0 and 3.
	chain := table(map[[2]int]linkscore.Link{{0, 1}: linkscore.Switch, {1, 2}: linkscore.Board, {2, 3}: linkscore.Switch})
	for _, c := range []struct {
		name       string
		link       links
		free, must []int
		size       int
		want       []int
	}{
		{"whole group", blocks(4), upTo(8)[1:], nil, 4, []int{4, 5, 6, 7}},
		{"required device steers", blocks(2), upTo(8), []int{5}, 2, []int{4, 5}},
		{"leaves a good pair behind", chain, upTo(4), nil, 2, []int{0, 1}},
		{"library answers with a nil device", blocks(2), []int{0, 2, 4, 5, 6}, nil, 3, []int{0, 4, 5}},
		{"one-way link does not count", oneWay, upTo(4), nil, 2, []int{2, 3}},
		{"link above the scale", table(map[[2]int]linkscore.Link{{2, 3}: 1000}), upTo(4), nil, 2, []int{2, 3}},
		{"best group lies past the first ten", blocks(8), upTo(16)[1:], nil, 8, upTo(16)[8:]},
		{"required device lies past the first ten", blocks(4), upTo(16), []int{15}, 4, upTo(16)[12:]},
		{"more than ten", blocks(4), upTo(16)[1:], nil, 12, upTo(16)[4:]},
		{"links all alike", blocks(16), upTo(16), nil, 4, nil},
		{"no links", table(nil), upTo(16), nil, 4, nil},
		{"unknown required device", blocks(2), []int{0, 1, 2, 99}, []int{99}, 2, nil},
		{"size too large", blocks(2), upTo(4), nil, 5, nil},
		{"size zero", blocks(2), upTo(4), nil, 0, nil},
	} {
		t.Run(c.name, func(t *testing.T) {
			got := policy(c.link)(framework.PreferenceRequest{Available: ids(c.free...), MustInclude: ids(c.must...), Size: c.size})
			if !slices.Equal(got, ids(c.want...)) {
				t.Errorf("got %v, want %v", got, c.want)
			}
		})
	}
}

func TestRandomLinksGiveValidAnswersInAnyOrder(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 100 {
		choose := policy(func(int, int) linkscore.Link { return linkscore.Link(random.IntN(30)) })
		free := ids(random.Perm(16)[:4+random.IntN(13)]...)
		size := 1 + random.IntN(len(free))
		must := free[:random.IntN(min(size, 3)+1)]
		got := choose(framework.PreferenceRequest{Available: free, MustInclude: must, Size: size})

		sorted := slices.Sorted(slices.Values(got))
		if len(slices.Compact(sorted)) != size || len(got) != size || !holds(free, got) || !holds(got, must) {
			t.Fatalf("%d of %v with %v: got %v", size, free, must, got)
		}
		again := choose(framework.PreferenceRequest{
			Available: slices.Sorted(slices.Values(free)), MustInclude: slices.Sorted(slices.Values(must)), Size: size,
		})
		if !slices.Equal(got, again) {
			t.Fatalf("%d of %v with %v: got %v, and %v when sorted", size, free, must, got, again)
		}
	}
}

func holds(set, all []framework.DeviceID) bool {
	return !slices.ContainsFunc(all, func(id framework.DeviceID) bool { return !slices.Contains(set, id) })
}

func BenchmarkSixteenDevices(b *testing.B) {
	choose := policy(blocks(4))
	for size := 1; size <= 16; size++ {
		r := framework.PreferenceRequest{Available: ids(upTo(16)...), Size: size}
		b.Run(fmt.Sprint("size=", size), func(b *testing.B) {
			for b.Loop() {
				choose(r)
			}
		})
	}
}
