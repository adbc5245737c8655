package apitest

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apimachinery/pkg/watch"
)

// Object is a *corev1.Pod, *corev1.Node, *corev1.ConfigMap or *corev1.Event.
type Object interface {
	metav1.Object
	runtime.Object
}

type key struct{ resource, namespace, name string }

func kindOf(o Object) string { return reflect.TypeOf(o).Elem().Name() }

func keyOf(o Object) key {
	return key{strings.ToLower(kindOf(o)) + "s", o.GetNamespace(), o.GetName()}
}

func newObject(resource string) Object {
	return map[string]Object{"pods": &corev1.Pod{}, "nodes": &corev1.Node{}, "configmaps": &corev1.ConfigMap{}, "events": &corev1.Event{}}[resource]
}

func clone[T Object](o T) T { return o.DeepCopyObject().(T) }

func nodeOf(o Object) string {
	if pod, ok := o.(*corev1.Pod); ok {
		return pod.Spec.NodeName
	}
	return ""
}

// change is a watch event. Its resource version is its place in the history, from 1.
type change struct {
	Type   watch.EventType
	Object Object
}

// Put stores a copy of o, and fills in its resource version and, if it has none,
// its UID. If an object of that name has another UID, that one is deleted first.
func (s *Server) Put(o Object) {
	s.set(func() {
		if old := s.objects[keyOf(o)]; old != nil && o.GetUID() != "" && o.GetUID() != old.GetUID() {
			s.remove(keyOf(o))
		}
		stored := s.store(clone(o))
		o.SetUID(stored.GetUID())
		o.SetResourceVersion(stored.GetResourceVersion())
	})
}

// Delete removes the object of o's kind and name, if there is one.
func (s *Server) Delete(o Object) { s.set(func() { s.remove(keyOf(o)) }) }

// Pod returns a copy, or nil.
func (s *Server) Pod(namespace, name string) *corev1.Pod {
	return get[*corev1.Pod](s, key{"pods", namespace, name})
}

// Node returns a copy, or nil.
func (s *Server) Node(name string) *corev1.Node { return get[*corev1.Node](s, key{"nodes", "", name}) }

// ConfigMap returns a copy, or nil.
func (s *Server) ConfigMap(namespace, name string) *corev1.ConfigMap {
	return get[*corev1.ConfigMap](s, key{"configmaps", namespace, name})
}

// Events returns copies, oldest first.
func (s *Server) Events() []*corev1.Event { return Versions[*corev1.Event](s, "") }

// Versions returns a copy of every version that the objects of a kind and a name
// have had, oldest first. "" matches any name.
func Versions[T Object](s *Server, name string) (versions []T) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.history {
		if o, ok := c.Object.(T); ok && c.Type != watch.Deleted && (name == "" || o.GetName() == name) {
			versions = append(versions, clone(o))
		}
	}
	return versions
}

// Edit changes an object in one step, and reports whether it exists. A node's
// namespace is "". edit must not use the server.
func Edit[T Object](s *Server, namespace, name string, edit func(T)) (found bool) {
	s.set(func() {
		var o T
		if o, found = s.objects[key{strings.ToLower(kindOf(o)) + "s", namespace, name}].(T); found {
			o = clone(o)
			edit(o)
			s.store(o)
		}
	})
	return found
}

func get[T Object](s *Server, k key) (none T) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if o, ok := s.objects[k].(T); ok {
		return clone(o)
	}
	return none
}

// store takes o over. As on a real server, storing no change makes no version.
func (s *Server) store(o Object) Object {
	version, event := strconv.Itoa(len(s.history)+1), watch.Added
	o.GetObjectKind().SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind(kindOf(o)))
	if old := s.objects[keyOf(o)]; old != nil {
		event = watch.Modified
		o.SetUID(old.GetUID())
		o.SetCreationTimestamp(old.GetCreationTimestamp())
		o.SetResourceVersion(old.GetResourceVersion())
		if reflect.DeepEqual(asMap(o), asMap(old)) {
			return old
		}
	}
	o.SetUID(cmp.Or(o.GetUID(), types.UID("uid-"+version)))
	if o.GetCreationTimestamp().Time.IsZero() {
		o.SetCreationTimestamp(metav1.Now().Rfc3339Copy())
	}
	o.SetResourceVersion(version)
	s.objects[keyOf(o)] = o
	s.history = append(s.history, change{event, o})
	return o
}

func (s *Server) remove(k key) {
	if o := s.objects[k]; o != nil {
		delete(s.objects, k)
		o = clone(o)
		o.SetResourceVersion(strconv.Itoa(len(s.history) + 1))
		s.history = append(s.history, change{watch.Deleted, o})
	}
}

func (s *Server) selected(r Request) []Object {
	items := []Object{}
	for k, o := range s.objects {
		if r.selects(k, nodeOf(o)) {
			items = append(items, o)
		}
	}
	slices.SortFunc(items, func(a, b Object) int {
		return cmp.Or(cmp.Compare(a.GetNamespace(), b.GetNamespace()), cmp.Compare(a.GetName(), b.GetName()))
	})
	return items
}

type list[T any] struct {
	metav1.TypeMeta
	Metadata metav1.ListMeta `json:"metadata"`
	Items    []T             `json:"items"`
}

func listOf[T any](resource, version string, items []T) list[T] {
	kind := "List"
	if o := newObject(resource); o != nil {
		kind = kindOf(o) + kind
	}
	return list[T]{metav1.TypeMeta{APIVersion: "v1", Kind: kind}, metav1.ListMeta{ResourceVersion: version}, items}
}

func (s *Server) carryOut(r Request) (any, error) {
	old, body := s.objects[r.key()], []byte(r.Body)
	switch {
	case r.Verb == "list":
		return listOf(r.Resource, strconv.Itoa(len(s.history)), s.selected(r)), nil
	case old == nil && r.Verb != "create":
		return nil, apierrors.NewNotFound(r.groupResource(), r.Name)
	case r.Verb == "get":
		return old, nil
	case r.Verb == "delete":
		s.remove(r.key())
		return old, nil
	case r.Verb == "patch":
		var patch any
		if err := json.Unmarshal(body, &patch); err != nil {
			return nil, apierrors.NewBadRequest(err.Error())
		}
		body, _ = json.Marshal(merge(asMap(old), patch))
	}
	o := newObject(r.key().resource)
	if err := json.Unmarshal(body, o); err != nil {
		return nil, apierrors.NewBadRequest(err.Error())
	}
	o.SetNamespace(r.Namespace)
	if err := s.admit(r, o, old); err != nil {
		return nil, err
	}
	return s.store(o), nil
}

func (s *Server) admit(r Request, o, old Object) error {
	metadata := field.NewPath("metadata")
	invalid := metavalidation.ValidateLabels(o.GetLabels(), metadata.Child("labels"))
	invalid = append(invalid, validation.ValidateAnnotations(o.GetAnnotations(), metadata.Child("annotations"))...)
	if event, ok := o.(*corev1.Event); ok && len(event.Message) > 1024 {
		invalid = append(invalid, field.TooLong(field.NewPath("message"), "", 1024))
	}
	switch {
	case old == nil && s.objects[keyOf(o)] != nil:
		return apierrors.NewAlreadyExists(r.groupResource(), o.GetName())
	case old == nil:
		o.SetUID("")
	case o.GetName() != r.Name:
		return apierrors.NewBadRequest("the object's name is not the one in the path")
	case o.GetUID() != "" && o.GetUID() != old.GetUID() && r.Verb == "update":
		return apierrors.NewConflict(r.groupResource(), r.Name, fmt.Errorf("UID in precondition: %s", o.GetUID()))
	case o.GetResourceVersion() != "" && o.GetResourceVersion() != old.GetResourceVersion():
		return apierrors.NewConflict(r.groupResource(), r.Name, errors.New("the object has been modified"))
	case o.GetUID() != "" && o.GetUID() != old.GetUID():
		invalid = append(invalid, field.Invalid(metadata.Child("uid"), o.GetUID(), "field is immutable"))
	}
	if len(invalid) > 0 {
		return apierrors.NewInvalid(schema.GroupKind{Kind: kindOf(o)}, o.GetName(), invalid)
	}
	return nil
}

func asMap(o Object) any {
	var tree any
	text, _ := json.Marshal(o) // These types always marshal.
	_ = json.Unmarshal(text, &tree)
	return tree
}

// merge applies a JSON merge patch. A strategic one is the same if it has no lists.
func merge(into, patch any) any {
	changes, ok := patch.(map[string]any)
	if !ok {
		return patch
	}
	merged, ok := into.(map[string]any)
	if !ok {
		merged = map[string]any{}
	}
	for name, value := range changes {
		if value == nil {
			delete(merged, name)
		} else {
			merged[name] = merge(merged[name], value)
		}
	}
	return merged
}
