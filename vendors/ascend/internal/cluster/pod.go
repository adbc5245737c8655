package cluster

import (
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/berth/berth/ascend"
)

// PodUID tells a pod from others that have had its name.
type PodUID string

// PodRef identifies a pod.
type PodRef struct {
	UID             PodUID
	Namespace, Name string
}

// Pod is what the plugin needs to know of a pod on this node.
type Pod struct {
	PodRef
	Labels, Annotations map[string]string
	Created             time.Time
	// Deleting is set once deletion has been asked for. It may still be running.
	Deleting bool
	// Phase and Reason are from the status, as "Failed" and "UnexpectedAdmissionError".
	Phase, Reason string
	// Started says that the status has a start time: the kubelet has decided on
	// its admission.
	Started bool
	// Containers are in the order of the spec, init containers and sidecars first.
	Containers []Container
	// VolumeAnnotations are the annotations that downward-API volumes show.
	VolumeAnnotations []string
	// VolumeHasAll says that such a volume shows all annotations, in one file.
	VolumeHasAll bool
}

// Terminal reports whether all containers have ended for good.
func (p Pod) Terminal() bool { return p.Phase == "Succeeded" || p.Phase == "Failed" }

// Reads reports whether the pod can see an annotation, in a variable or a volume.
func (p Pod) Reads(annotation string) bool {
	for _, container := range p.Containers {
		for _, key := range container.AnnotationEnv {
			if key == annotation {
				return true
			}
		}
	}
	return p.VolumeHasAll || slices.Contains(p.VolumeAnnotations, annotation)
}

// ContainerKind tells when a container runs.
type ContainerKind uint8

// The kinds of container.
const (
	AppContainer ContainerKind = iota
	// InitContainer ends before the next container starts.
	InitContainer
	// SidecarContainer is an init container that keeps running.
	SidecarContainer
)

// Container is one container of a [Pod].
type Container struct {
	Name string
	Kind ContainerKind
	// Limits has the extended resources with a limit above zero.
	Limits map[ascend.Resource]int
	// AnnotationEnv maps each variable that is set from an annotation to its key.
	AnnotationEnv map[string]string
}

type podObject struct {
	Metadata meta
	Spec     struct {
		NodeName                   string
		InitContainers, Containers []containerObject
		Volumes                    []struct {
			DownwardAPI downwardAPI
			Projected   struct {
				Sources []struct{ DownwardAPI downwardAPI }
			}
		}
	}
	Status struct{ Phase, Reason, StartTime string }
}

type containerObject struct {
	Name, RestartPolicy string
	Resources           struct{ Limits map[string]resource.Quantity }
	Env                 []struct {
		Name      string
		ValueFrom fieldSource
	}
}

type downwardAPI struct{ Items []fieldSource }

type fieldSource struct{ FieldRef struct{ FieldPath string } }

func (f fieldSource) annotation() (string, bool) {
	rest, ok := strings.CutPrefix(f.FieldRef.FieldPath, "metadata.annotations['")
	return strings.TrimSuffix(rest, "']"), ok
}

func (o podObject) identity() (name, version string) {
	return o.Metadata.Name, o.Metadata.ResourceVersion
}

func (o podObject) trim() Pod {
	m := o.Metadata
	pod := Pod{
		PodRef: PodRef{PodUID(m.UID), m.Namespace, m.Name},
		Labels: m.Labels, Annotations: m.Annotations, Created: m.CreationTimestamp, Deleting: m.DeletionTimestamp != nil,
		Phase: o.Status.Phase, Reason: o.Status.Reason, Started: o.Status.StartTime != "",
	}
	for _, c := range o.Spec.InitContainers {
		kind := InitContainer
		if c.RestartPolicy == "Always" {
			kind = SidecarContainer
		}
		pod.Containers = append(pod.Containers, c.trim(kind))
	}
	for _, c := range o.Spec.Containers {
		pod.Containers = append(pod.Containers, c.trim(AppContainer))
	}
	var files []fieldSource
	for _, volume := range o.Spec.Volumes {
		files = append(files, volume.DownwardAPI.Items...)
		for _, source := range volume.Projected.Sources {
			files = append(files, source.DownwardAPI.Items...)
		}
	}
	for _, file := range files {
		if key, ok := file.annotation(); ok {
			pod.VolumeAnnotations = append(pod.VolumeAnnotations, key)
		}
		pod.VolumeHasAll = pod.VolumeHasAll || file.FieldRef.FieldPath == "metadata.annotations"
	}
	return pod
}

func (o containerObject) trim(kind ContainerKind) Container {
	c := Container{o.Name, kind, map[ascend.Resource]int{}, map[string]string{}}
	for name, limit := range o.Resources.Limits {
		if strings.Contains(name, "/") && limit.Value() > 0 {
			c.Limits[ascend.Resource(name)] = int(limit.Value())
		}
	}
	for _, env := range o.Env {
		// Of two variables with one name, the later wins.
		delete(c.AnnotationEnv, env.Name)
		if key, ok := env.ValueFrom.annotation(); ok {
			c.AnnotationEnv[env.Name] = key
		}
	}
	return c
}
