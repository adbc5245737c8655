package ascend

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
	"github.com/berth/berth/test/apitest"
)

const (
	deviceInfoName = "mindx-dl-deviceinfo-" + nodeName
	keyReal        = "huawei.com/AscendReal"
	keyKubelet     = "huawei.com/kltDev"
	keyConfig      = "ascend.kubectl.kubernetes.io/ascend-910-configuration"
)

type annotations = map[string]string

// withAPI gives the node an API server.
func (r *rig) withAPI() *rig {
	r.api = apitest.Start(r.t)
	r.t.Cleanup(func() { r.stop() }) // Before the server goes.
	r.api.Put(&corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: nodeName},
		Status:     corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: "192.0.2.1"}}},
	})
	r.api.Put(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Name: "plugin"}, Spec: corev1.PodSpec{NodeName: nodeName}})
	r.opts.Kubeconfig, r.opts.NodeName, r.opts.PodName = r.api.Kubeconfig, nodeName, "plugin"
	return r
}

func (r *rig) withVolcano() *rig {
	r.opts.Volcano = true
	return r.withAPI()
}

func app(resource framework.ResourceName, count int) kubelettest.Container {
	if count == 0 {
		return kubelettest.Container{}
	}
	return kubelettest.Container{Requests: []kubelettest.Request{{Resource: resource, Count: count}}}
}

// taking is an app container to which the kubelet gives exactly these IDs.
func taking(resource framework.ResourceName, ids ...framework.DeviceID) kubelettest.Container {
	return kubelettest.Container{Requests: []kubelettest.Request{{Resource: resource, Count: len(ids), IDs: ids}}}
}

func as(kind kubelettest.Kind, c kubelettest.Container) kubelettest.Container {
	c.Kind = kind
	return c
}

// pod is a pod as the kubelet and the API server have it.
type pod struct {
	kubelettest.Pod
	r      *rig
	grants []kubelettest.Grant
}

// bind puts a pod on the node. The kubelet has not seen it yet.
func (r *rig) bind(name string, notes annotations, containers ...kubelettest.Container) *pod {
	r.uids++
	p := &pod{r: r, Pod: kubelettest.Pod{Namespace: "default", Name: name, UID: fmt.Sprint("pod-", r.uids)}}
	object := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: p.Namespace, Name: name, UID: types.UID(p.UID), Annotations: maps.Clone(notes),
			Labels: map[string]string{"volcano.sh/job-name": strings.TrimRight(name, "-0123456789")},
		},
		Spec:   corev1.PodSpec{NodeName: nodeName},
		Status: corev1.PodStatus{Phase: corev1.PodPending},
	}
	for i, c := range containers {
		c.Name = fmt.Sprint("c", i)
		p.Containers = append(p.Containers, c)
		spec := corev1.Container{Name: c.Name, Resources: corev1.ResourceRequirements{Limits: corev1.ResourceList{}}}
		for _, request := range c.Requests {
			spec.Resources.Limits[corev1.ResourceName(request.Resource)] = *resource.NewQuantity(int64(request.Count), resource.DecimalSI)
		}
		if c.Kind == kubelettest.Sidecar {
			spec.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
		}
		if c.Kind == kubelettest.App {
			object.Spec.Containers = append(object.Spec.Containers, spec)
		} else {
			object.Spec.InitContainers = append(object.Spec.InitContainers, spec)
		}
	}
	if r.api != nil {
		r.api.Put(object)
	}
	return p
}

// run binds a pod that must be admitted.
func (r *rig) run(name string, notes annotations, containers ...kubelettest.Container) *pod {
	r.t.Helper()
	p := r.bind(name, notes, containers...)
	must(r.t, p.admit())
	return p
}

func (p *pod) admit() (err error) {
	p.grants, err = p.r.kubelet.Admit(p.r.ctx(), p.Pod)
	p.edit(func(object *corev1.Pod) {
		object.Status = corev1.PodStatus{Phase: corev1.PodRunning, StartTime: &metav1.Time{Time: time.Now()}}
		if err != nil {
			object.Status.Phase, object.Status.Reason = corev1.PodFailed, "UnexpectedAdmissionError"
		}
	})
	return err
}

func (p *pod) edit(change func(*corev1.Pod)) {
	if p.r.api != nil {
		apitest.Edit(p.r.api, p.Namespace, p.Name, change)
	}
}

// end stops the pod and deletes it.
func (p *pod) end() {
	if p.grants != nil {
		must(p.r.t, p.r.kubelet.Remove(p.Pod))
	}
	if p.r.api != nil {
		p.r.api.Delete(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: p.Namespace, Name: p.Name}})
	}
}

// visible is what each container sees, with spaces between.
func (p *pod) visible() string {
	var all []string
	for _, grant := range p.grants {
		all = append(all, visible(grant.Allocation))
	}
	return strings.Join(all, " ")
}

func (p *pod) annotations() annotations { return p.r.api.Pod(p.Namespace, p.Name).Annotations }

func (p *pod) await(key string) string {
	p.r.t.Helper()
	p.r.eventually("the annotation "+key, func() bool { return p.annotations()[key] != "" })
	return p.annotations()[key]
}

// booking is what Volcano writes for whole chips.
func booking(placedAt int, chips ...int) annotations {
	return annotations{string(res910): joined(ids910(chips...)), "predicate-time": fmt.Sprint(placedAt)}
}

func joined(ids []framework.DeviceID) string {
	return strings.Trim(strings.ReplaceAll(fmt.Sprint(ids), " ", ","), "[]")
}

// published is the device-info ConfigMap's data, with its lists under their own keys.
func (r *rig) published() map[string]string {
	object := r.api.ConfigMap("kube-system", deviceInfoName)
	if object == nil {
		return nil
	}
	return flatten(object.Data)
}

func flatten(data map[string]string) map[string]string {
	var info struct {
		DeviceInfo struct{ DeviceList map[string]string }
	}
	_ = json.Unmarshal([]byte(data["DeviceInfoCfg"]), &info)
	flat := maps.Clone(data)
	maps.Copy(flat, info.DeviceInfo.DeviceList)
	return flat
}

func (r *rig) awaitPublished(key framework.ResourceName, want string) map[string]string {
	r.t.Helper()
	var data map[string]string
	defer func() {
		if r.t.Failed() {
			r.t.Logf("the ConfigMap has %s=%q", key, data[string(key)])
		}
	}()
	r.eventually(fmt.Sprintf("the ConfigMap to have %s=%q", key, want), func() bool {
		data = r.published()
		got, ok := data[string(key)]
		return ok && got == want
	})
	return data
}

func (r *rig) awaitEvent(reason string) (event *corev1.Event) {
	r.t.Helper()
	r.eventually("an Event "+reason, func() bool {
		events := r.api.Events()
		i := slices.IndexFunc(events, func(e *corev1.Event) bool { return e.Reason == reason })
		if i >= 0 {
			event = events[i]
		}
		return i >= 0
	})
	return event
}

func (r *rig) putConfigMap(name string, data map[string]string) {
	r.api.Put(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Name: name}, Data: data})
}
