package health

import (
	"testing"

	"github.com/berth/berth/ascend"
)

func heal(h *Hold, ids ...ascend.PhysicalID) {
	for _, id := range ids {
		h.Observe(id, true)
		h.Observe(id, false)
	}
}

func TestHeldUntilTheOperatorRemovesIt(t *testing.T) {
	var s Stowing
	h := &s.Chips
	h.ReadLabel("")
	equal(t, "changed by a well chip", h.Observe(0, false), false)
	heal(h, 5)
	equal(t, "changed by a fault", h.Observe(1, true), true)
	equal(t, "label", h.Label(), "5")

	s = throughJSON(t, s)
	h.Observe(1, false)
	equal(t, "changed before our write arrived", h.ReadLabel(""), false)
	equal(t, "label", h.Label(), "1.5")
	equal(t, "changed by seeing it", h.ReadLabel("5.1"), true)

	s = throughJSON(t, s)
	earlier := s
	equal(t, "changed by a release", h.ReadLabel("5.7"), true)
	equal(t, "held", []bool{h.Held(1), h.Held(5), h.Held(7), s.Links.Held(5)}, []bool{false, true, false, false})
	h.ReadLabel("")
	equal(t, "label", h.Label(), "")
	equal(t, "label of an earlier copy", earlier.Chips.Label(), "1.5")
}

func TestExistingLabelIsAdopted(t *testing.T) {
	var h Hold
	h.ReadLabel("3.x.0")
	equal(t, "label", h.Label(), "0.3")
	h.ReadLabel("")
	equal(t, "held", h.Held(3), false)
}

func TestReleaseDuringAnotherFaultDoesNotCoverIt(t *testing.T) {
	var h Hold
	h.ReadLabel("3")
	h.Observe(3, true)
	equal(t, "label", h.Label(), "3")
	h.ReadLabel("")
	h.Observe(3, false)
	equal(t, "held", h.Held(3), true)
}

func TestLabelStaysValidWithManyChips(t *testing.T) {
	var h Hold
	for id := ascend.PhysicalID(63); id >= 0; id-- {
		heal(&h, id)
		h.ReadLabel(h.Label())
		if len(h.Label()) > maxLabelValue {
			t.Fatalf("label %q is too long", h.Label())
		}
	}
	equal(t, "chips held", len(h.Back), 64)
	for range 3 {
		h.ReadLabel("")
		h.ReadLabel(h.Label())
	}
	equal(t, "chips held", len(h.Back), 0)
}

func TestLabelsThatWereLostWithTheNodeReleaseNothing(t *testing.T) {
	for name, node := range map[string]struct {
		uid     string
		rewound bool
	}{"recreated": {"second", false}, "restored": {"first", true}} {
		t.Run(name, func(t *testing.T) {
			var s Stowing
			s.ReadNode("first", false, "1", "2")
			s = throughJSON(t, s)
			equal(t, "changed by the same node", s.ReadNode("first", false, "1", "2"), false)
			equal(t, "changed", s.ReadNode(node.uid, node.rewound, "", ""), true)
			s.ReadNode(node.uid, false, "", "")
			equal(t, "labels", []string{s.Chips.Label(), s.Links.Label()}, []string{"1", "2"})
			s.ReadNode(node.uid, false, "1", "2")
			s.ReadNode(node.uid, false, "", "2")
			equal(t, "held after a removal", []bool{s.Chips.Held(1), s.Links.Held(2)}, []bool{false, true})
		})
	}
}
