package health

import (
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/ascend"
)

const maxLabelValue = 63

// Stowing is what -autoStowing=false holds back. The zero value holds nothing.
// Store it as JSON. A copy is not affected by later changes.
type Stowing struct {
	// Chips stay out of the free list, and go with the label <resource>-Recover.
	Chips Hold `json:"chips,omitzero"`
	// Links stay network-unhealthy, and go with <resource>-NetworkRecover.
	Links Hold `json:"links,omitzero"`
	// Node is the UID of the Node object whose labels were last read.
	Node string `json:"node,omitempty"`
}

// ReadNode calls [Hold.ReadLabel] with the values of both labels. A node that has
// another UID, or was rewound to an earlier version, has lost its labels through
// no operator's wish: that releases nothing. It reports whether there is a change
// to save.
func (s *Stowing) ReadNode(uid string, rewound bool, chips, links string) (changed bool) {
	if changed = rewound || uid != s.Node; changed {
		s.Node, s.Chips.Seen, s.Links.Seen = uid, nil, nil
	}
	changed = s.Chips.ReadLabel(chips) || changed
	return s.Links.ReadLabel(links) || changed
}

// Hold keeps back what has recovered until the operator takes it out of a node
// label. Its fields are exported only to be saved.
type Hold struct {
	Faulty []ascend.PhysicalID `json:"faulty,omitempty"`
	Back   []ascend.PhysicalID `json:"back,omitempty"`
	// Seen are those of Back that the label has been seen to name.
	Seen []ascend.PhysicalID `json:"seen,omitempty"`
	// Adopted is set once the label has been read.
	Adopted bool `json:"adopted,omitempty"`
}

// Observe takes a chip's or link's present state, and holds it once it is no
// longer unhealthy. It reports whether there is a change to save.
func (h *Hold) Observe(id ascend.PhysicalID, unhealthy bool) (changed bool) {
	if slices.Contains(h.Faulty, id) == unhealthy {
		return false
	}
	if unhealthy {
		h.Faulty = with(h.Faulty, id)
	} else {
		h.Faulty, h.Back = without(h.Faulty, id), with(h.Back, id)
	}
	return true
}

// Held reports whether id waits for the operator. It goes on waiting if it fails
// again: were we to take it out of the label, that could pass for a release.
func (h Hold) Held(id ascend.PhysicalID) bool { return slices.Contains(h.Back, id) }

// Label is the value that the label should have, such as "1.5" or "". IDs that
// do not fit into a label get their turn when others are released.
func (h Hold) Label() string {
	var ids []ascend.PhysicalID
	for _, id := range slices.Concat(h.Seen, h.Back) {
		if more := with(ids, id); len(joinIDs(more)) <= maxLabelValue {
			ids = more
		}
	}
	return joinIDs(ids)
}

// ReadLabel takes the label's value, "" if it is absent, from a node that was
// read or written successfully and is no older than the one before. It releases
// the IDs that the label once named and no longer does. The first value ever is
// adopted, so read before writing. It reports whether there is a change to save.
func (h *Hold) ReadLabel(value string) (changed bool) {
	var named []ascend.PhysicalID
	for part := range strings.SplitSeq(value, ".") {
		if id, err := strconv.ParseUint(part, 10, 16); err == nil {
			named = with(named, ascend.PhysicalID(id))
		}
	}
	old := *h
	for _, id := range old.Seen {
		if !slices.Contains(named, id) {
			h.Back, h.Seen = without(h.Back, id), without(h.Seen, id)
		}
	}
	for _, id := range named {
		if !old.Adopted || h.Held(id) {
			h.Back, h.Seen = with(h.Back, id), with(h.Seen, id)
		}
	}
	h.Adopted = true
	return !old.Adopted || !slices.Equal(old.Seen, h.Seen)
}

func with(ids []ascend.PhysicalID, id ascend.PhysicalID) []ascend.PhysicalID {
	ids = append(without(ids, id), id)
	slices.Sort(ids)
	return ids
}

func without(ids []ascend.PhysicalID, id ascend.PhysicalID) []ascend.PhysicalID {
	return slices.DeleteFunc(slices.Clone(ids), func(other ascend.PhysicalID) bool { return other == id })
}

func joinIDs(ids []ascend.PhysicalID) string {
	parts := make([]string, len(ids))
	for i, id := range ids {
		parts[i] = strconv.Itoa(int(id))
	}
	return strings.Join(parts, ".")
}
