package topology_test

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/topology"
)

func ids(list string) (out []framework.DeviceID) {
	for _, id := range strings.Fields(list) {
		out = append(out, framework.DeviceID(id))
	}
	return out
}

func upTo(n int) (out []framework.DeviceID) {
	for i := range n {
		out = append(out, framework.DeviceID(strconv.Itoa(i)))
	}
	return out
}

func blocks(devices, size int) (groups []topology.Group) {
	for group := range slices.Chunk(upTo(devices), size) {
		groups = append(groups, group)
	}
	return groups
}

func TestChoices(t *testing.T) {
	var peers []topology.Group
	for i, all := 0, upTo(16); i < 8; i++ {
		peers = append(peers, topology.Group{all[i], all[i+8]})
	}
	var (
		rings  = topology.OneGroup(blocks(8, 4), topology.Fit{1: {1, 3, 2, 4}, 2: {2, 4, 3}, 4: {4}})
		boards = topology.OneGroup(blocks(16, 8), nil)
		pairs  = topology.WholeGroups(peers)
		twos   = topology.WholeGroups(blocks(16, 2))
		fours  = topology.WholeGroups(blocks(16, 4))
		card   = topology.OneGroup(blocks(12, 4), topology.Fit{1: {1, 3, 2, 4}, 2: {2, 3, 4}, 3: {3, 4}})
		drain  = topology.Drain(blocks(12, 4))
		pack   = topology.Pack(blocks(12, 4))
		spread = topology.Spread(blocks(12, 4))
		lowest = topology.Lowest(upTo(12))

		allBut1 = "0 2 3 4 5 6 7 8 9 10 11 12 13 14 15"
	)
	for _, c := range []struct {
		name       string
		policy     topology.Policy
		free, must string
		size       int
		want       string
	}{
		{"one from a three, not a pair", rings, "0 1 4 5 6", "", 1, "4"},
		{"two use up a pair", rings, "0 1 4 5 6", "", 2, "0 1"},
		{"four fit no ring", rings, "0 1 4 5 6", "", 4, ""},
		{"two from a four, not a three", rings, "0 1 2 4 5 6 7", "", 2, "4 5"},
		{"required device picks the ring", rings, "0 1 4 5 6", "6", 2, "4 6"},
		{"required devices on two rings", rings, "0 1 4 5 6", "0 6", 2, ""},
		{"unlisted counts come last", topology.OneGroup(blocks(8, 4), topology.Fit{1: {4}}), "0 4 5 6 7", "", 1, "4"},
		{"tightest board", boards, "0 1 2 8 9", "", 2, "8 9"},
		{"pairs across boards", pairs, allBut1, "", 10, "0 8 2 10 3 11 4 12 5 13"},
		{"half from each board", topology.Spread(blocks(16, 8)), allBut1, "", 10, "0 2 3 4 5 8 9 10 11 12"},
		{"die whose sibling is taken", twos, "0 1 3 4 5", "", 1, "3"},
		{"one whole card", twos, "0 1 3 4 5", "", 2, "0 1"},
		{"two whole cards", twos, "0 1 3 4 5", "", 4, "0 1 4 5"},
		{"whole card past a half-free one", twos, "0 2 3 4 5", "", 2, "2 3"},
		{"odd size uses a half-free card", twos, "0 1 2 3 5", "", 3, "0 1 5"},
		{"too few whole cards", twos, "0 1 3 4", "", 4, ""},
		{"required die brings its sibling", twos, "0 1 2 3 4 5", "5", 4, "0 1 4 5"},
		{"required dies of two cards", twos, "0 1 2 3 4 5", "2 4 5", 3, "2 4 5"},
		{"required die on a broken card", twos, "0 1 3", "3", 2, ""},
		{"whole mesh", fours, "0 1 2 8 9 10 11", "", 4, "8 9 10 11"},
		{"a short group is never whole", topology.WholeGroups([]topology.Group{ids("0"), ids("2 3")}), "0 2 3", "", 2, "2 3"},
		{"one card", card, "0 1 4 8 9 10", "", 2, "0 1"},
		{"drain the emptiest card", drain, "0 1 4 8 9 10", "", 2, "0 4"},
		{"drain half-free cards", topology.Drain(blocks(6, 2)), "0 2 3 4 5", "", 2, "0 2"},
		{"drain the required card first", drain, "0 1 4 8 9 10", "9", 2, "8 9"},
		{"pack into the tightest chip", pack, "0 4 5 6 8 9", "", 2, "8 9"},
		{"pack into the fewest chips", pack, "0 1 4 5 6 7 8", "", 5, "4 5 6 7 8"},
		{"pack beside a required share", pack, "0 4 5 6 8 9", "6", 2, "4 6"},
		{"spread to the least busy chip", spread, "0 4 5 6 8 9", "", 1, "4"},
		{"spread over distinct chips", spread, "0 4 5 6 7 8", "", 3, "0 4 8"},
		{"spread wraps around", spread, "0 1 2 3 4 5 6 7", "", 3, "0 1 4"},
		{"spread away from a required share", spread, "0 4 5 6", "5", 2, "0 5"},
		{"lowest is not string order", lowest, "10 11 2 9", "", 2, "2 9"},
		{"lowest keeps required devices", lowest, "10 11 2 9", "11", 2, "2 11"},
		{"lowest puts strangers last", lowest, "b a 9", "", 2, "9 a"},
		{"required stranger", drain, "0 1 a", "a", 2, ""},
		{"size too large", lowest, "0 1", "", 3, ""},
		{"size negative", fours, "0 1", "", -1, ""},
		{"more required than size", lowest, "0 1", "0 1", 1, ""},
		{"required but not available", lowest, "0 1", "2", 2, ""},
		{"next policy after no answer", topology.First(rings, lowest), "0 1 4 5 6", "", 4, "0 1 4 5"},
		{"size passes the test", topology.When(func(n int) bool { return n > 1 }, lowest), "0 1", "", 2, "0 1"},
		{"size fails the test", topology.When(func(n int) bool { return n > 1 }, lowest), "0 1", "", 1, ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			got := c.policy(framework.PreferenceRequest{Available: ids(c.free), MustInclude: ids(c.must), Size: c.size})
			if !slices.Equal(got, ids(c.want)) {
				t.Errorf("got %v, want [%s]", got, c.want)
			}
		})
	}
}

func TestFirstPassesOverBadAnswers(t *testing.T) {
	r := framework.PreferenceRequest{Available: ids("0 1 2"), MustInclude: ids("2"), Size: 2}
	for _, bad := range []string{"2", "0 1 2", "2 2", "2 7", "0 1"} {
		wrong := func(framework.PreferenceRequest) []framework.DeviceID { return ids(bad) }
		if got := topology.First(wrong, topology.Lowest(upTo(3)))(r); !slices.Equal(got, ids("0 2")) {
			t.Errorf("after [%s]: got %v", bad, got)
		}
	}
}

func TestSharePoliciesAlwaysAnswerAndUseTheRightNumberOfChips(t *testing.T) {
	const shares = 10
	groups := blocks(4*shares, shares)
	perChip := func(list []framework.DeviceID) (counts []int) {
		for _, group := range groups {
			others := func(id framework.DeviceID) bool { return !slices.Contains(group, id) }
			if n := len(slices.DeleteFunc(slices.Clone(list), others)); n > 0 {
				counts = append(counts, n)
			}
		}
		return counts
	}
	pack, spread := topology.Pack(groups), topology.Spread(groups)
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		free := upTo(4 * shares)
		random.Shuffle(len(free), func(i, j int) { free[i], free[j] = free[j], free[i] })
		free = free[:1+random.IntN(len(free))]
		r := framework.PreferenceRequest{Available: free, Size: 1 + random.IntN(len(free))}
		before := slices.Clone(free)

		counts, fewest := slices.Sorted(slices.Values(perChip(free))), 0
		for need := r.Size; need > 0; need -= counts[len(counts)-fewest] {
			fewest++
		}
		if got := pack(r); len(got) != r.Size || len(perChip(got)) != fewest {
			t.Fatalf("pack %+v: got %v, want %d chips", r, got, fewest)
		}
		if got, most := spread(r), min(r.Size, len(counts)); len(got) != r.Size || len(perChip(got)) != most {
			t.Fatalf("spread %+v: got %v, want %d chips", r, got, most)
		}
		if !slices.Equal(free, before) {
			t.Fatal("the request was modified")
		}
	}
}

func BenchmarkPolicies(b *testing.B) {
	for _, c := range []struct {
		name    string
		policy  topology.Policy
		devices int
	}{
		{"OneGroup/16", topology.OneGroup(blocks(16, 8), nil), 16},
		{"WholeGroups/16", topology.WholeGroups(blocks(16, 2)), 16},
		{"Lowest/16", topology.Lowest(upTo(16)), 16},
		{"Spread/1600", topology.Spread(blocks(1600, 100)), 1600},
	} {
		r := framework.PreferenceRequest{Available: upTo(c.devices), Size: 8}
		b.Run(c.name, func(b *testing.B) {
			for b.Loop() {
				c.policy(r)
			}
		})
	}
}
