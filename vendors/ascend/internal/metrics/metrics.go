// Package metrics shows the Ascend plugin's decisions to Prometheus. Gauges are
// worked out at each scrape from the report that the status command prints, so
// the two cannot disagree.
package metrics

import (
	"cmp"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	general "github.com/berth/berth/framework/metrics"
	"github.com/berth/berth/vendors/ascend/internal/status"
)

const prefix = "berth_ascend_"

// Metrics are all of a plugin's. They are a [framework.Observer].
type Metrics struct {
	*general.Metrics
	registry *prometheus.Registry
	driver   *prometheus.HistogramVec
}

// New returns Metrics that call report at each scrape.
func New(report func() status.Report) *Metrics {
	m := &Metrics{Metrics: general.New(), registry: prometheus.NewRegistry()}
	m.driver = prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name: prefix + "driver_call_duration_seconds", Help: "Time that calls spent in the driver.",
		Buckets: []float64{.001, .01, .1, 1, 10, 60},
	}, []string{"kind"})
	m.registry.MustRegister(m.Metrics, m.driver, collector(report), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return m
}

// Handler serves GET /metrics.
func (m *Metrics) Handler() http.Handler {
	mux := http.NewServeMux()
	// A compressor would take more memory than all the series.
	mux.Handle("GET /metrics", promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4, DisableCompression: true}))
	return mux
}

// DriverCall notes a call that has returned.
func (m *Metrics) DriverCall(what string, took time.Duration) {
	m.driver.WithLabelValues(kindOf(what)).Observe(took.Seconds())
}

// kindOf sorts the descriptions of driver calls, which are free text.
func kindOf(what string) string {
	switch {
	case what == "read health", what == "read fault codes", what == "read switch faults":
		return "poll"
	case strings.HasPrefix(what, "read"), strings.HasPrefix(what, "list"):
		return "query"
	}
	return "other"
}

type collector func() status.Report

// Describe names nothing, since the series come and go.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(to chan<- prometheus.Metric) {
	r, out := c(), output(to)
	out.gauge("phase", "1 for the phase that the plugin is in.", 1, "phase", string(r.Phase))
	out.gauge("live", "Whether the liveness probe passes.", number(r.Live))
	out.gauge("driver_stuck_seconds", "How long an overdue driver call has been running, or 0.", r.At.Sub(cmp.Or(r.Driver.StuckSince, r.At)).Seconds())
	topics := map[string]float64{}
	for _, problem := range r.Problems {
		topics[problem.Topic]++
	}
	for topic, count := range topics {
		out.gauge("problems", "Things other than chips that do not work.", count, "topic", topic)
	}
	if r.Phase != status.Serving {
		return
	}

	out.chips(r)
	out.gauge("state_file_writable", "Whether records outlive a restart.", number(r.StateFile.Writable))
	const resets = "Resets that the plugin has carried out."
	out.counter("resets_total", resets, float64(r.Resets.Cured), "result", "cured")
	out.counter("resets_total", resets, float64(r.Resets.Failed), "result", "failed")
	if r.API.Configured {
		out.gauge("api_away", "Whether the API server is out of reach.", number(r.API.Away))
		out.gauge("outbox_depth", "Objects whose newest state the API server has not accepted.", float64(r.API.PendingWrites))
		out.counter("events_dropped_total", "Kubernetes Events that were given up.", float64(r.API.DroppedEvents))
	}
}

func (out output) chips(r status.Report) {
	for _, chip := range r.Chips {
		device := string(chip.Name)
		out.gauge("device", "1 for each chip, with its state and the reason for it.", 1,
			"device", device, "state", string(chip.State), "reason", string(chip.Reason))
		if !chip.PolledAt.IsZero() {
			out.gauge("poll_age_seconds", "Time since the driver told the chip's health.", r.At.Sub(chip.PolledAt).Seconds(), "device", device)
		}
		holders := chip.Holders
		if len(holders) == 0 {
			holders = []status.Pod{{}}
		}
		for _, fault := range chip.Faults {
			for _, pod := range holders {
				// Scrapers give "namespace" and "pod" to the plugin's own.
				out.gauge("fault_start_time_seconds", "When a standing fault began, for each pod on its chip.", float64(fault.Since.Unix()),
					"device", device, "code", fault.Code, "level", fault.Level.String(), "holder_namespace", pod.Namespace, "holder_pod", pod.Name)
			}
		}
	}
}

// output takes samples, whose labels are given as name, value, name, value.
type output chan<- prometheus.Metric

func (out output) gauge(name, help string, value float64, labels ...string) {
	out.sample(prometheus.GaugeValue, name, help, value, labels)
}

func (out output) counter(name, help string, value float64, labels ...string) {
	out.sample(prometheus.CounterValue, name, help, value, labels)
}

func (out output) sample(kind prometheus.ValueType, name, help string, value float64, labels []string) {
	fixed := prometheus.Labels{}
	for i := 0; i < len(labels); i += 2 {
		fixed[labels[i]] = strings.ToValidUTF8(labels[i+1], "?")
	}
	out <- prometheus.MustNewConstMetric(prometheus.NewDesc(prefix+name, help, nil, fixed), kind, value)
}

func number(b bool) float64 {
	if b {
		return 1
	}
	return 0
}
