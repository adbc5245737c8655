package cluster

import (
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/fields"
)

// JobConfig is news of a ConfigMap that belongs to a job.
type JobConfig struct {
	Labels, Data map[string]string
	// Deleted says that the server has announced its deletion.
	Deleted bool
	// Unlisted says that a list did not have it. An offline edge proxy leaves out
	// objects that exist.
	Unlisted bool
}

// FollowJobConfig calls see with each version of a ConfigMap, until ctx ends. It
// watches that one object, so its cost does not depend on the cluster's size. If
// the role refuses, it tells forbidden and asks again about once an hour.
func (l *Link) FollowJobConfig(ctx context.Context, namespace, name string, see func(JobConfig), forbidden func(error)) {
	apply := func(o configMap, deleted bool) {
		if o.Metadata.Name == name {
			see(JobConfig{Labels: o.Metadata.Labels, Data: o.Data, Deleted: deleted})
		}
	}
	f := &follower[configMap]{
		api: l.api, task: "reading configmaps/" + name + " in " + namespace,
		from: target{"configmaps", namespace, ""}, selector: fields.OneTermEqualSelector("metadata.name", name),
		replace: func(objects []configMap) {
			if i := slices.IndexFunc(objects, func(o configMap) bool { return o.Metadata.Name == name }); i >= 0 {
				apply(objects[i], false)
			} else {
				see(JobConfig{Unlisted: true})
			}
		},
		apply: apply, live: func(live bool) { l.watchedJobs.CompareAndSwap(false, live) },
		interval: every(watchLife), forbidden: forbidden, hasWatched: l.watchedJobs.Load(),
	}
	f.run(ctx)
	l.api.trouble.forget(f.task)
}
