package bench

import (
	"fmt"
	"net/http"
	"time"

	"github.com/berth/berth/framework/kubelettest"
)

// size is a row of the growth table.
type size struct {
	name string
	spec
	// quota says that pods book hundredths of a chip. Each pod holds two IDs.
	quota bool
	pods  int
}

func sizes() []size {
	soft := func(name string, chips, pods int) size {
		flags := []string{withVolcano, "-shareDevCount=100", "-softShareDevConfigDir=/share"}
		return size{"Soft share, " + name, spec{chips: chips, flags: flags}, true, pods}
	}
	replicas := func(name string, chips, pods int) size {
		return size{"Replicas, " + name, spec{profile: "310P", chips: chips, resource: res310P, flags: []string{"-shareDevCount=100"}}, false, pods}
	}
	return []size{
		{name: "8 chips"}, {name: "64 chips", spec: spec{chips: 64}}, {name: "256 chips", spec: spec{chips: 256}},
		soft("800 IDs", 8, 0), soft("8,000 IDs", 80, 0), soft("800 IDs, 25 pods", 8, 25), soft("800 IDs, 250 pods", 8, 250),
		replicas("800 IDs", 8, 0), replicas("8,000 IDs", 80, 0), replicas("800 IDs, 25 pods", 8, 25), replicas("800 IDs, 250 pods", 8, 250),
	}
}

func twoHundredths() map[string]string {
	const prefix = "huawei.com/scheduler.softShareDev."
	return map[string]string{prefix + "aicoreQuota": "2", prefix + "hbmQuota": "512", prefix + "policy": "elastic"}
}

// populate returns a running node of the size. Its pods hold the first IDs, and
// none is on its last chip.
func (p part) populate(s size) *node {
	n := p.newBerth(s.spec).up()
	ids := n.list(nil).Healthy()
	for i := range s.pods {
		pod := n.bind(i%7, 2, twoHundredths())
		pod.Containers[0].Requests[0].IDs = ids[2*i:][:2]
		n.admit(pod)
		n.api.send(http.MethodPatch, pods+"/"+pod.Name, map[string]map[string]string{"status": {"phase": "Running"}})
		if s.quota {
			time.Sleep(breath) // Each admission asks the kubelet, which has a rate limit.
		}
	}
	n.settle()
	return n
}

// grow times each size alone, and returns the nodes with their plugins stopped.
func (p part) grow() (grown []*node) {
	for _, s := range sizes() {
		n := p.populate(s)
		fault := "by polling" // The 310P has no events.
		if n.resource == res910 {
			fault = rounded(repeat(11, func() time.Duration {
				defer n.flip(false)
				return n.flip(true)
			}).median())
		}

		allocate, rounds := n.allocator(n.list(nil).Healthy()[2*s.pods:][:2]...), 201
		if direct := allocate; s.quota {
			// The kubelet stand-in's own choice among thousands of IDs is left out of the time.
			allocate, rounds = func() time.Duration {
				pod := n.bind(int(n.last), 2, twoHundredths())
				defer n.end(pod)
				pod.Containers = []kubelettest.Container{{Name: "main"}}
				n.admit(pod)
				time.Sleep(5 * breath)
				return direct()
			}, 11
		}
		took := repeat(rounds, allocate).median()
		p.growth.set(s.name, repeat(5, n.relaunch).median(), fault, took)
		grown = append(grown, n)
	}
	return grown
}

// idle watches all sizes and roles in one window, since each rate needs minutes.
func (p part) idle() {
	grown := p.grow()
	for _, n := range grown {
		n.up()
	}
	floor := p.newFloor().up()
	api := p.labAPI("Idle API requests, and a deleted ConfigMap")
	quiet := []*node{p.newBerth(spec{api: api}).up()}
	var robbed []*node
	if api != nil {
		quiet = append(quiet, p.newBerth(spec{api: api, role: narrowRole}).up())
		robbed = []*node{p.newBerth(spec{api: api}).up(), p.newBerth(spec{api: api, role: narrowRole}).up()}
	}
	time.Sleep(2 * quietSecond)

	began := time.Now()
	cpu := map[*node]time.Duration{}
	for _, n := range append(grown, floor, quiet[chartRole]) {
		cpu[n] = n.cpu()
	}
	// For the narrow role this is the worst moment, just after a poll.
	for _, n := range robbed {
		api.send(http.MethodDelete, configMaps+"/"+n.deviceInfo(), nil)
	}
	time.Sleep(p.window)
	minutes := time.Since(began).Minutes()
	perMinute := func(n *node) time.Duration { return time.Duration(float64(n.cpu()-cpu[n]) / minutes) }

	least, used := floor.resident(), quiet[chartRole].resident()
	p.targets.set("Idle resident memory, API features on", least, used, ratio(least, used), "2.5 x floor", verdict(2*used <= 5*least))
	p.within("Idle CPU a minute", perMinute(floor), perMinute(quiet[chartRole]), 16*time.Millisecond)
	for i, s := range sizes() {
		p.growth.setFrom(4, s.name, perMinute(grown[i]), grown[i].resident())
	}
	if api == nil {
		return
	}
	for i, n := range quiet {
		p.count(fmt.Sprintf("Idle API requests in %v, %v", p.window, role(i)), len(n.tap.since(began, nil)), 0, role(i).allowance(p.window))
	}
	for i, n := range robbed {
		n.awaitPublished(began)
		p.within(fmt.Sprint("Deleted ConfigMap is back, ", role(i)), "", n.tap.since(began, request.publishes)[0].at.Sub(began), time.Minute)
	}
}

// allowance is how many requests an idle node may make: 0.33 a minute with
// watches, and 3 a minute without. A window under a minute may have all three.
func (r role) allowance(window time.Duration) int {
	if r == chartRole {
		return int(0.33 * window.Minutes())
	}
	return int(3 * max(1, window.Minutes()))
}
