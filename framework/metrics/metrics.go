// Package metrics counts, for Prometheus, what any device plugin does. A plugin
// that does not import it does not link Prometheus.
package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/berth/berth/framework"
)

// Metrics is a [framework.Observer] and a [prometheus.Collector]. Its series are
// labelled by resource, and those of calls by method too:
//
//	berth_registered             1 while the kubelet listens, else 0
//	berth_registrations_total
//	berth_call_duration_seconds  a histogram
//	berth_call_errors_total
type Metrics struct {
	registered    *prometheus.GaugeVec
	registrations *prometheus.CounterVec
	durations     *prometheus.HistogramVec
	errors        *prometheus.CounterVec
}

// New returns Metrics that no registry knows yet.
func New() *Metrics {
	resource, call := []string{"resource"}, []string{"resource", "method"}
	return &Metrics{
		registered: prometheus.NewGaugeVec(prometheus.GaugeOpts{
			Name: "berth_registered", Help: "Whether the kubelet is listening to the resource.",
		}, resource),
		registrations: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "berth_registrations_total", Help: "Registrations that the kubelet has accepted.",
		}, resource),
		durations: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "berth_call_duration_seconds", Help: "Time taken to answer the kubelet.",
			Buckets: []float64{.0001, .001, .005, .025, .1, .5, 2, 10},
		}, call),
		errors: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "berth_call_errors_total", Help: "Calls of the kubelet that failed.",
		}, call),
	}
}

// Registration implements [framework.Observer].
func (m *Metrics) Registration(name framework.ResourceName, now framework.Standing) {
	resource := string(name)
	switch now {
	case framework.Unregistered:
		m.registered.WithLabelValues(resource).Set(0)
		// A counter that first appears at 1 shows no increase.
		m.registrations.WithLabelValues(resource)
		m.errors.WithLabelValues(resource, string(framework.MethodAllocate))
		m.durations.WithLabelValues(resource, string(framework.MethodAllocate))
	case framework.Registered:
		m.registrations.WithLabelValues(resource).Inc()
		m.registered.WithLabelValues(resource).Set(1)
	case framework.Withdrawn:
		m.registered.DeleteLabelValues(resource)
	}
}

// Call implements [framework.Observer].
func (m *Metrics) Call(name framework.ResourceName, method framework.Method, took time.Duration, err error) {
	m.durations.WithLabelValues(string(name), string(method)).Observe(took.Seconds())
	if failures := m.errors.WithLabelValues(string(name), string(method)); err != nil {
		failures.Inc()
	}
}

// Describe implements [prometheus.Collector].
func (m *Metrics) Describe(to chan<- *prometheus.Desc) {
	for _, c := range m.collectors() {
		c.Describe(to)
	}
}

// Collect implements [prometheus.Collector].
func (m *Metrics) Collect(to chan<- prometheus.Metric) {
	for _, c := range m.collectors() {
		c.Collect(to)
	}
}

func (m *Metrics) collectors() []prometheus.Collector {
	return []prometheus.Collector{m.registered, m.registrations, m.durations, m.errors}
}
