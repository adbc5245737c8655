package cluster

import (
	"maps"
	"slices"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/ascend/mindcluster"
)

// Memo is what is known to be in the device-info ConfigMap. With it, an edit that
// is made while the plugin is down can be told from a write that never arrived.
// Its zero value knows nothing. Keep it as JSON, and do not interpret it.
type Memo struct {
	UID             string `json:"uid,omitempty"`
	ResourceVersion string `json:"resourceVersion,omitempty"`
	// UpdateTime is the greatest that the object has had.
	UpdateTime int64 `json:"updateTime,omitempty"`
	// Separated are the chips that the object has listed and that no write of
	// ours can have taken out since. If one is missing, an operator removed it.
	Separated []ascend.PhysicalID `json:"separated,omitempty"`
}

// Edits are what others have put into the ConfigMap. Apply Released first.
type Edits struct {
	// Released are the chips that an operator has taken off the list of separated
	// ones. Each removal is reported once.
	Released []ascend.PhysicalID
	// Inherited is what an earlier plugin, or an operator while none ran, left
	// there. It adds to the state, and may repeat what that has already. It is
	// empty from this process's first write on. A chip may be listed without a
	// reason, but has a reason at ManuallySeparateNPU only if it is listed.
	Inherited mindcluster.Escalations
}

func (e Edits) empty() bool {
	return len(e.Released)+len(e.Inherited.Separated)+len(e.Inherited.Reasons) == 0
}

// then returns the effect of e followed by next.
func (e Edits) then(next Edits) Edits {
	e.Inherited.Separated = without(e.Inherited.Separated, next.Released)
	reasons := backedReasons(e.Inherited)
	maps.Copy(reasons, next.Inherited.Reasons)
	return Edits{
		Released:  union(e.Released, next.Released),
		Inherited: mindcluster.Escalations{Separated: union(e.Inherited.Separated, next.Inherited.Separated), Reasons: reasons},
	}
}

// reading is one version of the ConfigMap.
type reading struct {
	uid, version string
	updateTime   int64
	mindcluster.Escalations
	// garbled is set if Separated may lack names that the operator meant to keep.
	garbled bool
}

// knows reports whether r is the version that m describes, or a stale copy.
func (m Memo) knows(r reading) bool {
	if r.uid == m.UID {
		return r.version == m.ResourceVersion || older(r.version, m.ResourceVersion)
	}
	// A rebuilt cluster starts its versions again, but not the clock.
	return older(r.version, m.ResourceVersion) && r.updateTime <= m.UpdateTime
}

// advance compares a new version with the memo. Nothing is inherited unless
// inherit is set.
func (m Memo) advance(r reading, inherit bool) (Memo, Edits) {
	var published, withReason []ascend.PhysicalID
	for id, reasons := range r.Reasons {
		if slices.ContainsFunc(reasons, isManual) {
			withReason = union(withReason, []ascend.PhysicalID{id})
		}
	}
	sameObject := r.uid == m.UID
	unknownWrite := !sameObject || r.updateTime > m.UpdateTime
	if sameObject {
		published = m.Separated
		if unknownWrite {
			// Its acknowledgement was lost, or came just before a crash. The reasons
			// that went with it show which names it had.
			published = union(published, withReason)
		}
	}
	if r.garbled {
		r.Separated = union(r.Separated, published)
		if unknownWrite {
			r.Separated = union(r.Separated, withReason)
		}
	}

	edits := Edits{Released: without(published, r.Separated)}
	switch {
	case inherit && unknownWrite:
		edits.Inherited = mindcluster.Escalations{Separated: r.Separated, Reasons: backedReasons(r.Escalations)}
	case inherit:
		// The saved state is newer than our own last write. Only names that were
		// added by hand are news.
		edits.Inherited.Separated = without(r.Separated, union(withReason, published))
	}
	listed := union(common(published, r.Separated), edits.Inherited.Separated)
	return Memo{r.uid, r.version, max(m.UpdateTime, r.updateTime), listed}, edits
}

func isManual(r health.Escalation) bool { return r.Level == ascend.ManuallySeparateNPU }

// backedReasons leaves out the reasons for a separation that is not listed.
func backedReasons(e mindcluster.Escalations) map[ascend.PhysicalID][]health.Escalation {
	backed := map[ascend.PhysicalID][]health.Escalation{}
	for id, reasons := range e.Reasons {
		if !slices.Contains(e.Separated, id) {
			reasons = slices.DeleteFunc(slices.Clone(reasons), isManual)
		}
		if len(reasons) > 0 {
			backed[id] = reasons
		}
	}
	return backed
}

// The set operations leave their arguments alone, and return nil for an empty set.

func union(a, b []ascend.PhysicalID) []ascend.PhysicalID {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

func without(a, b []ascend.PhysicalID) (rest []ascend.PhysicalID) {
	for _, id := range a {
		if !slices.Contains(b, id) {
			rest = append(rest, id)
		}
	}
	return rest
}

func common(a, b []ascend.PhysicalID) []ascend.PhysicalID { return without(a, without(a, b)) }
