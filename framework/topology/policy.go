// Package topology chooses devices that go well together, for a Strategy that
// implements [framework.Preferrer].
//
// A vendor describes its hardware as groups of devices, such as rings, cards or
// the shares of one chip, and chains policies over them with [First]. "Lowest"
// always means first in the vendor's lists, never first as a string.
package topology

import (
	"context"
	"slices"

	"github.com/berth/berth/framework"
)

// Policy picks r.Size of r.Available, including all of r.MustInclude, or returns
// nil for "no answer".
//
// The policies of this package copy the lists that they are made from, leave r
// as it is and are safe for concurrent use. Their answer, its order included,
// does not depend on the order of r's lists. They have none for a request that
// cannot be met.
type Policy func(r framework.PreferenceRequest) []framework.DeviceID

// Prefer makes a Policy a [framework.Preferrer]. It never returns an error.
func (p Policy) Prefer(_ context.Context, r framework.PreferenceRequest) ([]framework.DeviceID, error) {
	return p(r), nil
}

// First tries the policies in turn and gives the first answer that meets the
// request. One that does not, such as a list of the wrong size, is passed over.
func First(policies ...Policy) Policy {
	policies = slices.Clone(policies)
	return func(r framework.PreferenceRequest) []framework.DeviceID {
		for _, policy := range policies {
			if ids := policy(r); meets(ids, r) {
				return ids
			}
		}
		return nil
	}
}

// When applies policy to requests whose size passes the test, and has no answer
// for others.
func When(test func(size int) bool, policy Policy) Policy {
	return func(r framework.PreferenceRequest) []framework.DeviceID {
		if !test(r.Size) {
			return nil
		}
		return policy(r)
	}
}

// Lowest takes the devices that come first in order. Devices that order does not
// name come last, sorted as strings. It answers every request that can be met,
// so it is the natural end of a chain.
func Lowest(order []framework.DeviceID) Policy {
	order = slices.Clone(order)
	return func(r framework.PreferenceRequest) []framework.DeviceID {
		all := slices.Concat(order, slices.Sorted(slices.Values(r.Available)))
		return Drain([]Group{all})(r)
	}
}

func meets(ids []framework.DeviceID, r framework.PreferenceRequest) bool {
	if len(ids) == 0 || len(ids) != r.Size {
		return false
	}
	chosen := make(map[framework.DeviceID]bool, len(ids))
	for _, id := range ids {
		chosen[id] = true
	}
	for _, id := range r.MustInclude {
		if !chosen[id] {
			return false
		}
	}
	if len(chosen) != len(ids) {
		return false
	}
	for _, id := range r.Available {
		delete(chosen, id)
	}
	return len(chosen) == 0
}
