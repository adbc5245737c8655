package ascend

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
)

func TestReplicasShareTheirChipsFate(t *testing.T) {
	t.Parallel()
	r := newRig(t, "310P").withAPI()
	r.opts.Shares = 4
	equal(t, "IDs", len(r.start(res310P).Healthy()), 16)
	ofChip1 := named("Ascend310P-1-", 0, 1, 2, 3)
	p := r.run("job", nil, taking(res310P, ofChip1[0], ofChip1[2]))
	equal(t, "two shares of one chip", p.visible(), "1")
	equal(t, "real devices", p.await(keyReal), "Ascend310P-1-0,Ascend310P-1-2")
	r.raise(1, codeSeparate)
	r.awaitUnhealthy(res310P, ofChip1...)
	r.awaitPublished(res310P+"-Unhealthy", joined(ofChip1))

	equal(t, "spread", r.run("spread", nil, app(res310P, 3)).visible(), "0,2,3")
	r.opts.PackShares = true
	r.restart(res310P)
	equal(t, "packed", r.run("packed", nil, app(res310P, 3)).visible(), "0")
}

func softShareRig(t *testing.T, profile string) *rig {
	t.Helper()
	r := newRig(t, profile).withVolcano()
	r.opts.Shares, r.opts.SoftShareDir = 100, "/share"
	must(t, os.MkdirAll(r.path("host/etc/enpu"), 0o755))
	must(t, os.MkdirAll(r.path("host/share"), 0o755))
	return r
}

func quota(chip, percent, memory int) annotations {
	const prefix = "huawei.com/scheduler.softShareDev."
	notes := booking(1, chip)
	notes[prefix+"aicoreQuota"], notes[prefix+"hbmQuota"], notes[prefix+"policy"] = fmt.Sprint(percent), fmt.Sprint(memory), "elastic"
	return notes
}

// limitDirs lists the folders of limits, and those of jobs that have none.
func (r *rig) limitDirs() string {
	var dirs []string
	jobs, _ := os.ReadDir(r.path("host/etc/enpu"))
	for _, job := range jobs {
		slots, _ := os.ReadDir(r.path("host/etc/enpu/" + job.Name()))
		if len(slots) == 0 {
			dirs = append(dirs, job.Name())
		}
		for _, slot := range slots {
			dirs = append(dirs, job.Name()+"/"+slot.Name())
		}
	}
	return strings.Join(dirs, " ")
}

func (r *rig) awaitLimitDirs(want string) {
	r.t.Helper()
	r.eventually("the folders "+want, func() bool { return r.limitDirs() == want })
}

func TestSoftShareThroughAPodsLife(t *testing.T) {
	t.Parallel()
	r := softShareRig(t, "910B")
	ids := idsOf(r.start(res910))
	equal(t, "IDs", len(ids), 800)
	die := string(r.chips.Profile().Chips[3].Die)

	// A quota that equals the number of chips is no request for all of them.
	first := r.run("j-1", quota(3, 8, 2048), as(kubelettest.Init, app(res910, 8)), app(res910, 8))
	equal(t, "variables", first.visible(), "3 3")
	equal(t, "mounts", first.grants[1].Allocation.Mounts, []framework.Mount{
		{HostPath: "/share/3/" + die, ContainerPath: "/dev/shm/" + die},
		{HostPath: "/etc/enpu/default.j/3_0", ContainerPath: "/etc/enpu/vcann-rt/", ReadOnly: true},
	})
	text, err := os.ReadFile(r.path("host/etc/enpu/default.j/3_0/npu_info.config"))
	must(t, err)
	equal(t, "limits", string(text), "physical-npu-id=3\nvirtual-npu-id=0\naicore-quota=8\nmemory-quota=2048\nshm-id="+die+"\nscheduling-policy=2")
	equal(t, "real devices", first.annotations()[keyReal], "Ascend910-3")

	r.write("host/share/3/"+die, "in use")
	second := r.run("j-2", quota(3, 92, 2048), app(res910, 92))
	text, _ = os.ReadFile(r.path("host/share/3/" + die))
	equal(t, "the shared file", string(text), "in use")
	r.awaitPublished(res910, joined(ids910(0, 1, 2, 4, 5, 6, 7)))
	wantError(t, r.bind("over", quota(3, 1, 1), app(res910, 1)).admit(), "in use by")
	equal(t, "IDs after allocations", idsOf(r.kubelet.Lists()[res910]), ids)

	first.end()
	r.awaitLimitDirs("default.j/3_1")
	r.awaitPublished(res910, joined(ids910(0, 1, 2, 3, 4, 5, 6, 7)))
	wantError(t, r.bind("greedy", quota(3, 1, 64000), app(res910, 1)).admit(), "2048 MB given to other pods")
	third := r.run("k-1", quota(3, 5, 1024), app(res910, 5))
	r.awaitLimitDirs("default.j/3_1 default.k/3_0")

	r.raise(3, codeSeparate)
	r.list(res910, func(l kubelettest.List) bool { return len(unhealthy(l)) == 100 })

	// One pod ends while no plugin runs, and the next knows nothing.
	r.takeOver(third.end)
	r.awaitLimitDirs("default.j/3_1")
	second.end()
	r.awaitLimitDirs("")
}

func TestSoftShareRefusesWhatItCannotLimit(t *testing.T) {
	t.Parallel()
	r := softShareRig(t, "910B")
	r.start(res910)
	const prefix = "huawei.com/scheduler.softShareDev."
	for want, spoil := range map[string]func(*corev1.Pod){
		"hbmQuota":                func(p *corev1.Pod) { delete(p.Annotations, prefix+"hbmQuota") },
		"must be a whole number":  func(p *corev1.Pod) { p.Annotations[prefix+"hbmQuota"] = "1\nphysical-npu-id=0" },
		"from 1 to 100":           func(p *corev1.Pod) { p.Annotations[prefix+"aicoreQuota"] = "101" },
		"but the pod asks for 10": func(p *corev1.Pod) { p.Annotations[prefix+"aicoreQuota"] = "90" },
		"needs one of the labels": func(p *corev1.Pod) { p.Labels = nil },
		"cannot name a folder":    func(p *corev1.Pod) { p.Labels["volcano.sh/job-name"] = "x/../../.." },
		"a pod shares one":        func(p *corev1.Pod) { p.Annotations[string(res910)] = "Ascend910-0,Ascend910-1" },
	} {
		// The plugin must never see this pod unspoilt.
		p := r.bind(fmt.Sprint("bad-", r.uids), nil, app(res910, 10))
		object := r.api.Pod(p.Namespace, p.Name)
		r.api.Delete(object)
		p.Name, p.UID = p.Name+"0", p.UID+"b"
		object.Name, object.UID, object.Annotations = p.Name, object.UID+"b", quota(0, 10, 1024)
		spoil(object)
		r.api.Put(object)
		wantError(t, p.admit(), want)
	}
	equal(t, "folders", r.limitDirs(), "")

	outside := t.TempDir()
	must(t, os.Symlink(outside, r.path("host/etc/enpu/default.link")))
	wantError(t, r.bind("link", quota(0, 10, 1024), app(res910, 10)).admit(), "cannot write the pod's limits")
	escaped, _ := filepath.Glob(outside + "/*")
	equal(t, "files outside", escaped, nil)
}

func TestSoftShareChecksItsFolder(t *testing.T) {
	t.Parallel()
	r := softShareRig(t, "910B")
	must(t, os.Chmod(r.path("host/share"), 0o777))
	for _, r.opts.SoftShareDir = range []string{"/share", "/share/"} {
		r.refused("cannot trust /share")
	}
	r.opts.SoftShareDir = "/absent"
	r.refused("needs the host's folder /absent")
}

func TestSoftShareOnAnA5UsesPhysicalIDsOnTheHost(t *testing.T) {
	t.Parallel()
	r := softShareRig(t, "A5-shuffled")
	r.start(resA5)
	notes := quota(0, 10, 1024)
	notes[string(resA5)] = "npu-1"
	equal(t, "variable", r.run("job", notes, app(resA5, 10)).visible(), "1")
	equal(t, "folders", r.limitDirs(), "default.job/3_0")
}
