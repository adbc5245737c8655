// Package monitoring holds Prometheus alerts and a Grafana dashboard for the
// Ascend plugin. Its only code is their tests.
package monitoring
