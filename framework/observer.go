package framework

import "time"

// Observer is told what [Run] does, for probes and metrics. Its methods are
// called from many goroutines, and must return at once.
type Observer interface {
	// Registration reports each change in a resource's standing, in order: first
	// Unregistered, last Withdrawn.
	Registration(name ResourceName, now Standing)

	// Call reports a call that has been answered. err is nil unless it was
	// refused or, for MethodPrefer, the choice fell back to the kubelet.
	Call(name ResourceName, method Method, took time.Duration, err error)
}

// Standing is how a resource stands with the kubelet.
type Standing int

const (
	// Unregistered is a published resource that no kubelet is listening to.
	Unregistered Standing = iota
	// Registered is one whose stream the kubelet has opened.
	Registered
	// Withdrawn is one that is no longer served.
	Withdrawn
)

// Method is a kind of call that the kubelet makes for a container.
type Method string

// The methods, named as in [Strategy], [Preferrer] and [PreStarter].
const (
	MethodAllocate Method = "Allocate"
	MethodPrefer   Method = "Prefer"
	MethodPreStart Method = "PreStart"
)

type unobserved struct{}

func (unobserved) Registration(ResourceName, Standing)             {}
func (unobserved) Call(ResourceName, Method, time.Duration, error) {}
