package chaos

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework/kubelettest"
	"github.com/berth/berth/test/apitest"
)

// order is a pod on its way to the node.
type order struct {
	*pod
	// count is its number of chips. Under Volcano they are booked, and otherwise
	// the kubelet takes any of the candidates.
	count      int
	candidates []*chip
	// excuse is what was wrong when it was placed, if anything.
	excuse string
}

func (c *campaign) startPod() { c.admit(func() {}, "") }

// admit places a pod and has the kubelet admit it while meanwhile runs, which may
// be an excuse for refusing it.
func (c *campaign) admit(meanwhile func(), excuse string) {
	o := c.place()
	if o == nil {
		meanwhile()
		return
	}
	c.bind(o)
	var grants []kubelettest.Grant
	done := make(chan error, 1)
	go func() {
		ctx, cancel := context.WithTimeout(c.t.Context(), bound)
		defer cancel()
		var err error
		grants, err = c.kubelet.Admit(ctx, o.Pod)
		done <- err
	}()
	meanwhile()
	o.excuse = cmp.Or(o.excuse, excuse)
	if err := <-done; err != nil {
		c.refused(o, err)
		return
	}
	c.takeInResets()
	c.accept(o, grants)
	c.setPhase(o.pod, corev1.PodRunning)
}

// place is the scheduler. It returns nil if there is no room. Now and then it
// books chips without looking, which the plugin has to refuse.
func (c *campaign) place() *order {
	if c.volcano && c.troubled(apiLink) {
		return nil
	}
	o := &order{pod: &pod{share: 1}, count: 1}
	switch c.sharing {
	case never:
		o.count = pick(c.random, 1, 1, 2)
	case byVNPU:
		o.share = pick(c.random, 5, 5, 10, 20)
	case byQuota:
		o.share = pick(c.random, 8, 30, 50, 100)
	}
	hasRoom := func(chip *chip) bool { return c.used(chip)+o.share <= c.idsPerChip }
	suits := func(chip *chip) bool { return hasRoom(chip) && !chip.barred() }
	o.candidates = c.where(suits)
	if c.volcano && c.oneIn(8) {
		o.candidates = slices.Clone(c.chips)
	}
	if len(o.candidates) < o.count {
		return nil
	}
	if c.volcano {
		c.random.Shuffle(len(o.candidates), func(i, j int) { o.candidates[i], o.candidates[j] = o.candidates[j], o.candidates[i] })
		o.candidates = o.candidates[:o.count]
	} else {
		o.candidates = c.where(hasRoom)
	}

	some := func(ok func(*chip) bool) bool { return slices.ContainsFunc(o.candidates, ok) }
	switch {
	case c.volcano && some(func(chip *chip) bool { return !suits(chip) }):
		o.excuse = "it was booked on a taken or faulty chip"
	case some(func(chip *chip) bool { return chip.changed || chip.barred() && !chip.vacated.IsZero() }):
		o.excuse = "a fault had just come or gone"
	case some(c.mayBeWithdrawn):
		o.excuse = "a reset was due"
	case c.recently(driver):
		o.excuse = "the driver was in trouble"
	case c.sharing == byVNPU && c.recently(disk):
		o.excuse = "no vNPU is destroyed without a state file"
	}
	return o
}

// bind gives the pod its containers and puts it on the API server.
func (c *campaign) bind(o *order) {
	c.bound++
	o.Namespace, o.Name, o.UID = "default", fmt.Sprint("job-", c.bound), fmt.Sprint("pod-", c.bound)
	if c.oneIn(4) && c.ended != nil {
		o.Name = c.ended.Name
		c.forgetEnded()
	}
	object := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: o.Namespace, Name: o.Name, UID: types.UID(o.UID), Annotations: c.booking(o),
			Labels: map[string]string{"volcano.sh/job-name": fmt.Sprint("job", c.bound%3)},
		},
		Spec:   corev1.PodSpec{NodeName: nodeName},
		Status: corev1.PodStatus{Phase: corev1.PodPending},
	}
	add := func(kind kubelettest.Kind, ids int) {
		container := kubelettest.Container{Name: fmt.Sprint("c", len(o.Containers)), Kind: kind}
		spec := corev1.Container{Name: container.Name}
		if ids > 0 {
			container.Requests = []kubelettest.Request{{Resource: c.resource(), Count: ids}}
			spec.Resources.Limits = corev1.ResourceList{corev1.ResourceName(c.resource()): *resource.NewQuantity(int64(ids), resource.DecimalSI)}
		}
		o.Containers = append(o.Containers, container)
		if kind == kubelettest.Sidecar {
			spec.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
		}
		if kind == kubelettest.App {
			object.Spec.Containers = append(object.Spec.Containers, spec)
		} else {
			object.Spec.InitContainers = append(object.Spec.InitContainers, spec)
		}
	}
	switch all, shape := o.count*o.share, c.random.IntN(8); {
	case shape < 3:
		add(kubelettest.Init, all)
		add(kubelettest.App, []int{all, o.share, 0}[shape])
	case shape < 5 && o.count == 2:
		add(pick(c.random, kubelettest.Sidecar, kubelettest.App), 1)
		add(kubelettest.App, 1)
	default:
		add(kubelettest.App, all)
	}
	c.api.Put(object)
}

// booking is what Volcano writes on the pod.
func (c *campaign) booking(o *order) map[string]string {
	if !c.volcano {
		return nil
	}
	var names []string
	for _, chip := range o.candidates {
		names = append(names, chip.String())
	}
	notes := map[string]string{string(c.resource()): strings.Join(names, ","), "predicate-time": fmt.Sprint(c.bound)}
	if c.sharing == byVNPU {
		notes[string(c.resource())] = fmt.Sprint(int(o.candidates[0].Physical), map[int]string{5: "-vir05_1c_8g", 10: "-vir10_3c_16g"}[o.share])
	}
	if c.sharing == byQuota {
		const prefix = "huawei.com/scheduler.softShareDev."
		notes[prefix+"aicoreQuota"], notes[prefix+"hbmQuota"], notes[prefix+"policy"] = fmt.Sprint(o.share), "1024", "elastic"
	}
	return notes
}

func (c *campaign) refused(o *order, err error) {
	if o.excuse == "" {
		c.note("pods refused although nothing was wrong", o.Name, o.Containers, err)
		c.t.Errorf("step %d lost a pod for nothing: %v\n%s%s", c.step, err, tail(c.history, 6), c.log.tail(6))
	} else {
		c.note("pods refused as "+o.excuse, o.Name, err)
	}
	o.chips = o.candidates // An earlier container may have been given any.
	c.retire(o.pod, corev1.PodFailed)
}

// accept reads what the containers were given, and checks it against all other pods.
func (c *campaign) accept(o *order, grants []kubelettest.Grant) {
	p := o.pod
	var running []string
	for i, grant := range grants {
		p.ids = append(p.ids, grant.IDs...)
		numbers := strings.Split(grant.Allocation.Env["ASCEND_VISIBLE_DEVICES"], ",")
		if len(numbers)*p.share != len(grant.IDs) || slices.ContainsFunc(numbers, func(n string) bool { return slices.Contains(running, n) }) {
			c.t.Fatalf("a container of %s asked for %d and got the devices %v, beside its pod's %v", p.Name, len(grant.IDs), numbers, running)
		}
		if p.Containers[i].Kind != kubelettest.Init {
			running = append(running, numbers...)
		}
		for _, text := range numbers {
			number, err := strconv.Atoi(text)
			must(c.t, err)
			chip := o.candidates[0]
			if number < len(c.chips) {
				chip = c.chips[number]
			} else {
				p.vnpu = ascend.VNPUID(number)
			}
			if !slices.Contains(p.chips, chip) {
				p.chips = append(p.chips, chip)
			}
		}
		for _, mount := range grant.Allocation.Mounts {
			if strings.HasPrefix(mount.HostPath, "/etc/enpu/") {
				p.limitsFile = c.path("host" + mount.HostPath + "/npu_info.config")
			}
		}
	}
	c.note("pods admitted", p.Name, p.UID, p.chips, "vNPU", p.vnpu, p.Containers, p.ids[:min(4, len(p.ids))])
	if c.sharing == byQuota {
		text, err := os.ReadFile(p.limitsFile)
		if p.limits = string(text); !strings.Contains(p.limits, fmt.Sprintf("aicore-quota=%d\n", p.share)) {
			c.t.Fatalf("%s asked for a quota of %d, and its limits are %q (%v)", p.Name, p.share, text, err)
		}
	}
	if len(p.chips) != o.count || (p.vnpu != 0) != (c.sharing == byVNPU && p.share < c.idsPerChip) {
		c.t.Fatalf("%s asked for %d of %d chips, and got %v with vNPU %d", p.Name, p.share, o.count, p.chips, p.vnpu)
	}
	for _, chip := range p.chips {
		c.checkGift(o, chip)
		p.exposed = p.exposed || chip.changed
	}
	c.pods = append(c.pods, p)
}

func (c *campaign) endPod() {
	// The fuller the node, the likelier, so that idle and busy groups both occur.
	if i := c.random.IntN(max(3, len(c.pods))); i < len(c.pods) {
		c.end(c.pods[i])
	}
	if len(c.pods) > len(c.chips)/2 {
		c.end(pick(c.random, c.pods...))
	}
}

func (c *campaign) end(p *pod) {
	c.checkSafety()
	c.note("pods ended", p.Name)
	must(c.t, c.kubelet.Remove(p.Pod))
	c.retire(p, corev1.PodSucceeded)
}

// retire deletes the pod, or leaves it on the API server until the next one ends.
func (c *campaign) retire(p *pod, phase corev1.PodPhase) {
	c.pods = slices.DeleteFunc(c.pods, func(other *pod) bool { return other == p })
	for _, chip := range p.chips {
		chip.vacated = time.Now()
	}
	c.forgetEnded()
	if c.ended = p; c.oneIn(2) {
		c.setPhase(p, phase)
	} else {
		c.deletePod(p)
	}
}

func (c *campaign) forgetEnded() {
	if c.ended != nil {
		c.deletePod(c.ended)
	}
	c.ended = nil
}

func (c *campaign) deletePod(p *pod) {
	c.api.Delete(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: p.Namespace, Name: p.Name}})
}

func (c *campaign) setPhase(p *pod, phase corev1.PodPhase) {
	apitest.Edit(c.api, p.Namespace, p.Name, func(object *corev1.Pod) {
		object.Status = corev1.PodStatus{Phase: phase, StartTime: new(metav1.Now())}
	})
}
