package metrics_test

import (
	"fmt"
	"log"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/metrics"
)

func Example() {
	m, registry := metrics.New(), prometheus.NewRegistry()
	registry.MustRegister(m)
	config := framework.Config{Observer: m}

	// framework.Run, given that Config, makes calls like this one.
	config.Observer.Registration("example.com/accel", framework.Registered)

	// A plugin serves the registry with promhttp.HandlerFor.
	families, err := registry.Gather()
	if err != nil {
		log.Panic(err)
	}
	for _, family := range families {
		fmt.Println(family.GetName(), family.GetMetric()[0].GetLabel()[0].GetValue())
	}
	// Output:
	// berth_registered example.com/accel
	// berth_registrations_total example.com/accel
}
