package bench

import (
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	plugin "github.com/berth/berth/vendors/ascend"
)

const (
	// fleetSize is split evenly between the two roles.
	fleetSize = 200
	// projected is the cluster for which the load is worked out.
	projected = 5000
	outage    = 15 * time.Second
	// aftermath is longer than the longest pause between retries.
	aftermath = 8 * time.Second
)

type fleet []*node

func (f fleet) since(from time.Time, match func(request) bool) (all []request) {
	for _, n := range f {
		all = append(all, n.tap.since(from, match)...)
	}
	return all
}

func (f fleet) awaitPublished(since time.Time) {
	for _, n := range f {
		n.awaitPublished(since)
	}
}

// runInProcess runs the plugin on the node's simulator, without the C libraries.
func (n *node) runInProcess() {
	log := logrus.New()
	log.SetOutput(io.Discard)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		err := plugin.Run(ctx, n.chips, plugin.Options{
			PluginDir: n.path("plugins"), PodResourcesSocket: n.path("pods/kubelet.sock"), StateDir: n.path("state"), ConfigDir: n.path("config"),
			CDIDir: n.path("cdi"), HostRoot: n.path("host"), Kubeconfig: n.kubeconfig, NodeName: n.name, AscendRuntime: true, Log: log,
		})
		if err != nil {
			n.Error(err)
		}
	})
	n.Cleanup(func() {
		cancel()
		running.Wait()
		n.must(n.chips.Close())
	})
}

func (p part) runFleet() {
	api := p.labAPI("Fleet")
	if api == nil {
		return
	}
	var halves [2]fleet
	for i := range fleetSize {
		halves[i%2] = append(halves[i%2], p.newHost(spec{api: api, role: role(i % 2)}))
	}
	all, began := slices.Concat(halves[:]...), time.Now()
	for _, n := range all {
		n.runInProcess()
		n.awaitPublished(began) // One at a time, so that a small server keeps up.
	}
	p.fleet.head = []string{"Requests", "A node, chart's role", "A node, narrow role", "5,000 nodes, chart's role", "5,000 nodes, narrow role"}
	// report adds a row of the requests between two times, divided by per.
	report := func(name string, from, to time.Time, per float64) {
		var each [2]float64
		for i, half := range halves {
			each[i] = float64(len(half.since(from, func(r request) bool { return r.at.Before(to) }))) / float64(len(half)) / per
		}
		p.fleet.set(name, fmt.Sprintf("%.2f", each[0]), fmt.Sprintf("%.2f", each[1]), int(each[0]*projected), int(each[1]*projected))
	}
	time.Sleep(2 * quietSecond)
	report("At start", began, time.Now(), 1)

	window := p.window
	began = time.Now()
	time.Sleep(window)
	report(fmt.Sprintf("Idle, a minute (over %v)", window), began, time.Now(), window.Minutes())
	for i, half := range halves {
		p.count(fmt.Sprintf("Idle API requests of %d nodes in %v, %v", len(half), window, role(i)),
			len(half.since(began, nil)), 0, len(half)*role(i).allowance(window))
	}

	began = time.Now()
	for _, n := range all {
		n.setFault(true)
	}
	all.awaitPublished(began)
	time.Sleep(quietSecond)
	report("A fault on every node", began, time.Now(), 1)
	p.count(fmt.Sprintf("ConfigMap writes for a fault on each of %d nodes", fleetSize), len(all.since(began, request.publishes)), fleetSize, fleetSize)

	// The faults end during the outage, so every node has a write to catch up on.
	p.lab("kill-apiserver")
	p.Cleanup(func() { p.lab("start-apiserver") })
	killed := time.Now()
	for _, n := range all {
		n.setFault(false)
	}
	time.Sleep(outage)
	const lastPart = 5 * time.Second
	report("Tries in an outage, a second", time.Now().Add(-lastPart), time.Now(), lastPart.Seconds())
	restarted := time.Now()
	p.lab("start-apiserver")
	all.awaitPublished(killed)
	time.Sleep(aftermath)

	byTime := func(a, b request) int { return a.at.Compare(b.at) }
	back := slices.MinFunc(all.since(restarted, func(r request) bool { return r.status != 0 }), byTime).at
	report("After the outage, in all", back, time.Now(), 1)
	busiest := p.spread(all, back)
	report("After the outage, the busiest second", busiest, busiest.Add(time.Second), 1)
}

// spread fills the table of the server's return, and returns its busiest second.
func (p part) spread(all fleet, back time.Time) (busiest time.Time) {
	p.comeback = table{head: []string{"Second after the server's return", "Requests", "Accepted", "Nodes that have published"}}
	most := 0
	for from := back; len(all.since(from, nil)) > 0; from = from.Add(time.Second) {
		to := from.Add(time.Second)
		made := all.since(from, func(r request) bool { return r.at.Before(to) })
		if len(made) > most {
			most, busiest = len(made), from
		}
		accepted := all.since(from, func(r request) bool { return r.at.Before(to) && r.accepted() })
		published := 0
		for _, n := range all {
			published += min(1, len(n.tap.since(back, func(r request) bool { return r.at.Before(to) && r.publishes() })))
		}
		p.comeback.set(fmt.Sprint(len(p.comeback.rows)+1), len(made), len(accepted), published)
	}
	return busiest
}
