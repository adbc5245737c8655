package reset

import (
	"encoding/json"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/ascend"
)

// InfoAnnotation is the node annotation that holds an [Info].
const InfoAnnotation = "ResetInfo"

// A chip gets budget resets in any window. Each one makes the pause before the
// next four times as long.
const (
	budget     = 3
	window     = 6 * time.Hour
	firstPause = 5 * time.Minute
)

// Records are what must outlive the process. Store them as JSON. The methods
// return changed copies, and leave the original as it is.
type Records struct {
	// Tries are the times of each chip's recent resets, whatever came of them.
	Tries map[ascend.PhysicalID][]time.Time `json:"tries,omitempty"`
	// Running is the reset in progress.
	Running *Running `json:"running,omitempty"`
	Info    Info     `json:"info,omitzero"`
	// Rescans are when to look at the chips that were left to a third party.
	Rescans map[ascend.PhysicalID]time.Time `json:"rescans,omitempty"`
}

// Running is a reset that has begun.
type Running struct {
	// Faulty are the members that it is meant to cure.
	Faulty  []ascend.PhysicalID `json:"faulty"`
	Members []ascend.PhysicalID `json:"members"`
}

// Info lists the chips that the plugin could not cure, as MindCluster does.
type Info struct {
	// ThirdPartyResetDevs wait for an outside platform to reset them.
	ThirdPartyResetDevs []Entry
	// ManualResetDevs wait for an operator.
	ManualResetDevs []Entry
}

// Entry is a chip in an [Info].
type Entry struct {
	Card    ascend.CardID     `json:"CardId"`
	Slot    ascend.CardSlot   `json:"DeviceId"`
	Partner ascend.CardID     `json:"AssociatedCardId"`
	Chip    ascend.PhysicalID `json:"PhyID"`
	Logic   ascend.LogicID    `json:"LogicID"`
}

// Empty reports whether no chip is listed.
func (i Info) Empty() bool { return len(i.ThirdPartyResetDevs)+len(i.ManualResetDevs) == 0 }

// String is the value of [InfoAnnotation].
func (i Info) String() string {
	text, _ := json.Marshal(Info{append([]Entry{}, i.ThirdPartyResetDevs...), append([]Entry{}, i.ManualResetDevs...)})
	return string(text)
}

// Allowed is the earliest time at which the chip may be reset again.
func (r Records) Allowed(id ascend.PhysicalID, now time.Time) time.Time {
	tries := recent(r.Tries[id], now)
	switch {
	case !r.Rescans[id].IsZero():
		return r.Rescans[id].Add(firstPause)
	case len(tries) == 0:
		return time.Time{}
	case len(tries) >= budget:
		return tries[len(tries)-budget].Add(window)
	}
	return tries[len(tries)-1].Add(firstPause << (2 * (len(tries) - 1)))
}

func recent(tries []time.Time, now time.Time) []time.Time {
	return slices.DeleteFunc(slices.Clone(tries), func(at time.Time) bool { return now.Sub(at) >= window })
}

// Begin charges a reset to its faulty chips, and notes it as running.
func (r Records) Begin(running Running, now time.Time) Records {
	r.Tries, r.Running = cloned(r.Tries), &running
	for _, id := range running.Faulty {
		r.Tries[id] = append(recent(r.Tries[id], now), now)
	}
	return r
}

// Cured takes the chip off both lists.
func (r Records) Cured(id ascend.PhysicalID) Records {
	without := func(entries []Entry) []Entry {
		return slices.DeleteFunc(slices.Clone(entries), func(e Entry) bool { return e.Chip == id })
	}
	r.Info = Info{without(r.Info.ThirdPartyResetDevs), without(r.Info.ManualResetDevs)}
	r.Rescans = cloned(r.Rescans)
	delete(r.Rescans, id)
	return r
}

// LeaveToOperator lists the chip as needing a manual reset.
func (r Records) LeaveToOperator(chip ascend.Chip, partner ascend.CardID) Records {
	r = r.Cured(chip.Physical)
	r.Info.ManualResetDevs = append(r.Info.ManualResetDevs, Entry{chip.Card, chip.Slot, partner, chip.Physical, chip.Logic})
	return r
}

// LeaveToThirdParty lists the chip for an outside platform, until rescan.
func (r Records) LeaveToThirdParty(chip ascend.Chip, partner ascend.CardID, rescan time.Time) Records {
	r = r.Cured(chip.Physical)
	r.Info.ThirdPartyResetDevs = append(r.Info.ThirdPartyResetDevs, Entry{chip.Card, chip.Slot, partner, chip.Physical, chip.Logic})
	r.Rescans[chip.Physical] = rescan
	return r
}

func cloned[V any](m map[ascend.PhysicalID]V) map[ascend.PhysicalID]V {
	clone := map[ascend.PhysicalID]V{}
	maps.Copy(clone, m)
	return clone
}
