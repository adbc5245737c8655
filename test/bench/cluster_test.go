package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/berth/berth/framework/kubelettest"
	"github.com/berth/berth/framework/podresources"
)

const (
	pods = "/api/v1/namespaces/default/pods"
	// quietSecond is long enough for the next write of the ConfigMap not to be held back.
	quietSecond = 1200 * time.Millisecond
)

// bind puts a pod that asks for count devices on the node, as Volcano would.
// The kubelet has not seen it yet.
func (n *node) bind(chip, count int, more map[string]string) kubelettest.Pod {
	name := uniqueName()
	object := corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: "default", Name: name, Labels: map[string]string{"volcano.sh/job-name": name},
			Annotations: map[string]string{string(res910): fmt.Sprint("Ascend910-", chip), "predicate-time": fmt.Sprint(time.Now().UnixNano())},
		},
		Spec: corev1.PodSpec{NodeName: n.name, TerminationGracePeriodSeconds: new(int64(0)), Containers: []corev1.Container{{
			Name: "main", Image: "none",
			Resources: corev1.ResourceRequirements{Limits: corev1.ResourceList{corev1.ResourceName(n.resource): *resource.NewQuantity(int64(count), resource.DecimalSI)}},
		}}},
		Status: corev1.PodStatus{Phase: corev1.PodPending},
	}
	maps.Copy(object.Annotations, more)
	n.must(json.Unmarshal(n.api.create(pods, name, object), &object))
	pod := kubelettest.NewPod(name, n.resource, count)
	pod.UID = string(object.UID)
	return pod
}

func (n *node) admit(pod kubelettest.Pod) {
	_, err := n.kubelet.Admit(n.ctx(), pod)
	n.must(err)
}

func (n *node) end(pod kubelettest.Pod) {
	n.must(n.kubelet.Remove(pod))
	n.api.send(http.MethodDelete, pods+"/"+pod.Name, nil)
}

// fill binds a pod to each of eight chips, times serve on one after the other, and ends them.
func (n *node) fill(gap time.Duration, serve func(kubelettest.Pod)) (times samples) {
	var bound []kubelettest.Pod
	for chip := range 8 {
		bound = append(bound, n.bind(chip, 1, nil))
	}
	for _, pod := range bound {
		time.Sleep(gap)
		times = append(times, timed(func() { serve(pod) }))
	}
	for _, pod := range bound {
		n.end(pod)
	}
	time.Sleep(300 * time.Millisecond) // The kubelet's rate limit recovers.
	return times
}

func (p part) volcano() {
	api := p.labAPI("Volcano Allocate")
	if api == nil {
		return
	}
	berth := p.newBerth(spec{api: api, flags: []string{withVolcano}, untapped: true}).up()
	floor := p.newHost(spec{api: api, untapped: true})
	bare := floor.bareAllocate()
	for _, row := range []struct {
		name   string
		gap    time.Duration
		rounds int
	}{{"paced", 120 * time.Millisecond, 4}, {"pod after pod", 0, 6}} {
		var times pair
		for range row.rounds {
			times.floor = append(times.floor, floor.fill(row.gap, bare)...)
			times.berth = append(times.berth, berth.fill(row.gap, berth.admit)...)
		}
		p.relative("Volcano Allocate, "+row.name, times, 1.5)
	}

	counted := p.newBerth(spec{api: api, flags: []string{withVolcano}}).up()
	began := time.Now()
	counted.fill(0, counted.admit)
	counted.fill(120*time.Millisecond, counted.admit)
	p.count("Pod writes for 16 Volcano Allocates", len(counted.tap.since(began, func(r request) bool { return r.writes("pods") })), 16, 16)
}

// bareAllocate returns the least that a Volcano Allocate must do: a pod-resources
// List, an fsync and a pod patch, in turn and with the plugin's credentials.
func (n *node) bareAllocate() func(kubelettest.Pod) {
	config, err := clientcmd.BuildConfigFromFlags("", n.kubeconfig)
	n.must(err)
	client, err := rest.HTTPClientFor(config)
	n.must(err)
	kubelet := podresources.New(n.path("pods/kubelet.sock"))
	n.Cleanup(func() { kubelet.Close() })
	patch := map[string]metav1.ObjectMeta{"metadata": {Annotations: map[string]string{"huawei.com/AscendReal": "Ascend910-0"}}}
	ctx := n.ctx()
	return func(pod kubelettest.Pod) {
		_, err := kubelet.List(ctx)
		n.must(err)
		file, err := os.Create(n.path("record"))
		n.must(err)
		_, err = file.WriteString(pod.UID)
		n.must(errors.Join(err, file.Sync(), file.Close()))
		_, err = n.api.try(client, http.MethodPatch, pods+"/"+pod.Name, patch)
		n.must(err)
		_, err = n.kubelet.Admit(ctx, kubelettest.Pod{Name: pod.Name, UID: pod.UID})
		n.must(err)
	}
}

// change is what a watcher of the device-info ConfigMap has last seen.
type change struct {
	at        time.Time
	unhealthy string
}

// watchDeviceInfo returns a function that waits for the newest version to suit ok.
func (n *node) watchDeviceInfo() func(ok func(change) bool) change {
	ctx, cancel := context.WithCancel(context.Background())
	var reading sync.WaitGroup
	n.Cleanup(func() {
		cancel()
		reading.Wait()
	})
	stream, err := n.api.open(ctx, n.api.admin, http.MethodGet, configMaps+"?watch=true&fieldSelector=metadata.name="+n.deviceInfo(), nil)
	n.must(err)
	var mu sync.Mutex
	var last change
	reading.Go(func() {
		defer stream.Close()
		for events := json.NewDecoder(stream); ; {
			var event struct {
				Type   string
				Object corev1.ConfigMap
			}
			if events.Decode(&event) != nil {
				return
			}
			var info struct {
				DeviceInfo struct{ DeviceList map[string]string }
			}
			if event.Type != "DELETED" && json.Unmarshal([]byte(event.Object.Data["DeviceInfoCfg"]), &info) == nil {
				mu.Lock()
				last = change{time.Now(), info.DeviceInfo.DeviceList[string(res910)+"-Unhealthy"]}
				mu.Unlock()
			}
		}
	})
	return func(ok func(change) bool) (seen change) {
		n.await("a version of "+n.deviceInfo(), func() bool {
			mu.Lock()
			defer mu.Unlock()
			seen = last
			return ok(seen)
		})
		return seen
	}
}

func (p part) publish() {
	api := p.labAPI("Fault to ConfigMap, and a storm")
	if api == nil {
		return
	}
	n := p.newBerth(spec{api: api}).up()
	n.awaitPublished(time.Time{})
	await := n.watchDeviceInfo()
	raised := false
	flip := func() time.Duration {
		raised = !raised
		began := time.Now()
		n.setFault(raised)
		return await(func(c change) bool { return c.at.After(began) && (c.unhealthy != "") == raised }).at.Sub(began)
	}
	var times samples
	for range 10 {
		time.Sleep(quietSecond)
		if took := flip(); raised {
			times = append(times, took)
		}
	}
	p.within("Fault to ConfigMap, after a quiet second", "", times.median(), 100*time.Millisecond)

	const storm = 5 * time.Second
	time.Sleep(quietSecond)
	began := time.Now()
	for ; time.Since(began) < storm; time.Sleep(2 * time.Millisecond) {
		raised = !raised
		n.setFault(raised)
	}
	during := func(r request) bool { return r.writes("configmaps") && r.at.Sub(began) < storm }
	p.count("ConfigMap writes in a fault storm of 5 s", len(n.tap.since(began, during)), 1, 6)
	n.setFault(true)
	await(func(c change) bool { return c.unhealthy != "" })
}
