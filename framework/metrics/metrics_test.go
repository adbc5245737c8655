package metrics_test

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/metrics"
)

func TestSeriesFollowAResource(t *testing.T) {
	m, registry := metrics.New(), prometheus.NewPedanticRegistry()
	registry.MustRegister(m)
	expect := func(lines ...string) string {
		t.Helper()
		page := httptest.NewRecorder()
		promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/", nil))
		for _, line := range lines {
			if !strings.Contains(page.Body.String(), line+"\n") {
				t.Errorf("%s is missing from:\n%s", line, page.Body)
			}
		}
		return page.Body.String()
	}

	m.Registration("a/b", framework.Unregistered)
	expect(`berth_registered{resource="a/b"} 0`, `berth_call_errors_total{method="Allocate",resource="a/b"} 0`)
	m.Registration("a/b", framework.Registered)
	m.Call("a/b", framework.MethodAllocate, time.Second, nil)
	m.Call("a/b", framework.MethodAllocate, 2*time.Second, errors.New("refused"))
	expect(`berth_registered{resource="a/b"} 1`, `berth_call_errors_total{method="Allocate",resource="a/b"} 1`,
		`berth_call_duration_seconds_sum{method="Allocate",resource="a/b"} 3`)
	m.Registration("a/b", framework.Withdrawn)
	if page := expect(`berth_registrations_total{resource="a/b"} 1`); strings.Contains(page, "berth_registered{") {
		t.Errorf("a withdrawn resource would raise an alert:\n%s", page)
	}
}

func BenchmarkCall(b *testing.B) {
	m := metrics.New()
	for b.Loop() {
		m.Call("example.com/accel", framework.MethodAllocate, time.Millisecond, nil)
	}
}
