package cluster

import (
	"context"
	"fmt"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/mindcluster"
)

// Snapshot is one reading of what a Link follows.
type Snapshot struct {
	Node     Node
	Capacity map[ascend.Resource]string
	// Runtime is the node's container runtime, as "containerd://1.7.2".
	Runtime string
	Pods    []Pod
	// DeviceInfo and FaultTables are data of ConfigMaps, or nil if there is none.
	DeviceInfo, FaultTables map[string]string
}

// Inspect reads everything once and writes nothing. It is for a Link that is not
// Run, whose [Link.Pods] then gives the same pods.
func (l *Link) Inspect(ctx context.Context) (Snapshot, error) {
	defer l.api.close()
	self, err := call[nodeObject](ctx, l.api.get(l.node.target), nil)
	if err != nil {
		return Snapshot{}, fmt.Errorf("reading node %s: %w", l.node.target.name, err)
	}
	listed, err := call[list[podObject]](ctx, l.pods.follower.request(), nil)
	if err != nil {
		return Snapshot{}, fmt.Errorf("listing the node's pods: %w", err)
	}
	l.pods.replace(listed.Items)
	s := Snapshot{Node: self.trim(), Capacity: self.Status.Capacity, Runtime: self.Status.NodeInfo.ContainerRuntimeVersion}
	s.Pods, _ = l.Pods()
	for name, data := range map[string]*map[string]string{l.deviceInfo.target.name: &s.DeviceInfo, mindcluster.FaultConfigName: &s.FaultTables} {
		o, err := call[configMap](ctx, l.api.get(target{"configmaps", mindcluster.Namespace, name}), nil)
		if err == nil {
			*data = o.Data
		} else if !apierrors.IsNotFound(err) {
			return Snapshot{}, fmt.Errorf("reading ConfigMap %s: %w", name, err)
		}
	}
	return s, nil
}

// Inheritance is what a plugin with no saved state would take over.
func (s Snapshot) Inheritance(family ascend.Family, names ascend.Names) (Edits, error) {
	escalations, err := mindcluster.ParseEscalations(family, names, s.DeviceInfo)
	return Edits{Inherited: mindcluster.Escalations{Separated: escalations.Separated, Reasons: backedReasons(escalations)}}, err
}

// Permission is a verb on a resource such as "nodes/status". Without a namespace
// it is wanted in all.
type Permission struct{ Verb, Resource, Namespace string }

// Needed are the permissions that a Link cannot do without.
func Needed() []Permission {
	const system = mindcluster.Namespace
	return []Permission{
		{"list", "pods", ""}, {"watch", "pods", ""}, {"patch", "pods", ""}, {"get", "nodes", ""}, {"patch", "nodes/status", ""},
		{"get", "configmaps", system}, {"create", "configmaps", system}, {"update", "configmaps", system}, {"create", "events", system},
	}
}

// May asks the server whether the role has a permission. Nothing is stored.
func (l *Link) May(ctx context.Context, p Permission) (bool, error) {
	const version = "authorization.k8s.io/v1"
	defer l.api.close()
	resource, subresource, _ := strings.Cut(p.Resource, "/")
	body := map[string]any{"apiVersion": version, "kind": "SelfSubjectAccessReview", "spec": map[string]any{
		"resourceAttributes": map[string]string{"verb": p.Verb, "resource": resource, "subresource": subresource, "namespace": p.Namespace},
	}}
	request := withJSON(l.api.rest.Post().AbsPath("/apis", version, "selfsubjectaccessreviews"))
	review, err := call[struct{ Status struct{ Allowed bool } }](ctx, request, body)
	if err != nil {
		return false, fmt.Errorf("asking for an access review: %w", err)
	}
	return review.Status.Allowed, nil
}
