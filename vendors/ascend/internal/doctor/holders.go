package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/mindcluster"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/podresources"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/ledger"
	"github.com/berth/berth/vendors/ascend/internal/volcano"
)

// claim is one source's word that a pod has a device.
type claim struct {
	ascend.Device
	owner  ledger.Owner
	source string
	// doubtful says that the pod may have ended.
	doubtful bool
}

// claims are those of all sources. The ledger would merge them, and so hide a clash.
type claims struct {
	all []claim
	// incomplete says that some pod's chips may be missing from all.
	incomplete bool
	// placed says that Volcano has placed a pod, although the flags leave Volcano off.
	placed bool
}

func (e *exam) holders(ctx context.Context) {
	if e.ModeErr != nil {
		e.skip("the flags do not fit the chips")
		return
	}
	found, before := e.claims(), e.failures
	var unverified []string
	var unread error
	for _, chip := range e.Inventory.Chips {
		own := slices.DeleteFunc(slices.Clone(found.all), func(c claim) bool { return c.Chip != chip.Physical })
		if clashing := e.clashes(own); len(clashing) > 0 {
			e.fail(e.chipName(chip)+" is held twice: "+strings.Join(clashing, "; "),
				"If these are the plugin's flags, delete the pod that should not have it. Then look for a second plugin or scheduler, or an edited annotation.")
		}
		processes, err := ask(ctx, e, chip, "the processes", ascend.Driver.Processes)
		unread = cmp.Or(unread, err)
		for _, process := range processes {
			if who, known := e.stranger(process.PID, own, found.incomplete); !known {
				unverified = append(unverified, fmt.Sprintf("%d on %s", process.PID, e.chipName(chip)))
			} else if who != "" {
				e.fail(e.chipName(chip)+" is open in "+who,
					fmt.Sprintf(`See what it is with "ps -fp %d" on the host, and end it or cordon the chip. The plugin kills nothing.`, process.PID))
			}
		}
	}
	switch {
	case found.placed:
		e.warn("Volcano has placed pods here, but -volcanoType is off, so the kubelet's IDs for them were not taken for chips",
			"If the plugin runs with -volcanoType=true, give this command that flag too.")
	case found.incomplete:
		e.warn("the chips of some pods are not known, so a clash could be missed", "That needs pod-resources and, under Volcano, the API server and the pods' annotations.")
	case e.failures == before:
		e.pass("no chip is given to two pods against the settings")
	}
	if unread != nil {
		e.skip("processes were not all checked: " + unread.Error())
	}
	if len(unverified) > 0 {
		e.skip("cannot tell whose these processes are, without the host's /proc under --host-root and the pods' UIDs: " + strings.Join(unverified, ", "))
	}
}

func (e *exam) claims() claims {
	var pods []cluster.Pod
	if e.api != nil {
		pods = e.api.Pods
	}
	c := claims{incomplete: e.listing == nil}
	resolve := func(source string, owner ledger.Owner, resource framework.ResourceName, ids []framework.DeviceID, doubtful bool) (all bool) {
		if !e.Mode.Serves(resource) || len(ids) == 0 {
			return true
		}
		var known *cluster.Pod
		if pod, ok := owner.In(pods); ok {
			known, owner = &pod, ledger.OwnerOf(pod)
			if _, placed := pod.Annotations[mindcluster.PredicateTimeAnnotation]; placed && !e.Volcano {
				c.placed, c.incomplete = true, true
				return false // Its IDs may be placeholders.
			}
		}
		devices := e.Mode.Resolve(e.Inventory, resource, ids, known)
		for _, device := range devices {
			c.all = append(c.all, claim{device, owner, source, doubtful})
		}
		return len(devices) == len(ids)
	}

	// The ledger is as old as the plugin's last run, so the kubelet must bear it out.
	recorded := map[ledger.Key]ledger.Grant{}
	for _, grant := range e.saved.Grants {
		recorded[grant.Key] = grant
	}
	for owner, resources := range e.shown() {
		if pod, ok := owner.In(pods); ok {
			if pod.Terminal() {
				continue
			}
			owner = ledger.OwnerOf(pod)
		}
		for resource, ids := range resources {
			remembered := 0
			for _, id := range ids {
				if grant := recorded[ledger.Key{Resource: resource, ID: id}]; grant.Device != nil && grant.Owner.Is(owner) {
					owner.UID = cmp.Or(owner.UID, grant.Owner.UID)
					c.all = append(c.all, claim{Device: *grant.Device, owner: owner, source: "the plugin's state"})
					remembered++
				}
			}
			if e.api == nil && remembered == len(ids) {
				continue // Without the pod, nothing tells whether its IDs are placeholders.
			}
			if !resolve("pod-resources", owner, resource, ids, false) && remembered < len(ids) {
				c.incomplete = true
			}
		}
	}

	// The checkpoint has init containers too, but also pods that have ended.
	entries, err := podresources.ReadCheckpoint(e.PluginDir)
	c.incomplete = c.incomplete || err != nil && !errors.Is(err, fs.ErrNotExist)
	stored := map[ledger.Owner]holdings{}
	for _, entry := range entries {
		owner := ledger.Owner{UID: cluster.PodUID(entry.PodUID)}
		stored[owner] = stored[owner].with(entry.Resource, entry.IDs)
	}
	for owner, resources := range stored {
		if pod, ok := owner.In(pods); e.api == nil || ok && !pod.Terminal() {
			for resource, ids := range resources {
				resolve("the kubelet's checkpoint", owner, resource, ids, !ok || pod.Deleting)
			}
		}
	}

	for _, pod := range pods {
		if pod.Started && !pod.Terminal() && e.asks(pod) {
			for _, device := range volcano.Given(e.Inventory, e.Names, pod) {
				c.all = append(c.all, claim{device, ledger.OwnerOf(pod), "its annotation", pod.Deleting})
			}
		}
	}
	return c
}

// holdings are the IDs of all of a pod's containers.
type holdings map[framework.ResourceName][]framework.DeviceID

func (h holdings) with(resource framework.ResourceName, ids []framework.DeviceID) holdings {
	if h == nil {
		h = holdings{}
	}
	h[resource] = slices.Compact(slices.Sorted(slices.Values(slices.Concat(h[resource], ids))))
	return h
}

func (e *exam) shown() map[ledger.Owner]holdings {
	if e.listing == nil {
		return nil
	}
	shown := map[ledger.Owner]holdings{}
	for _, pod := range e.listing.Pods {
		owner := ledger.Owner{Namespace: pod.Namespace, Name: pod.Name}
		for _, container := range pod.Containers {
			for resource, ids := range container.Devices {
				shown[owner] = shown[owner].with(resource, ids)
			}
		}
	}
	return shown
}

func (e *exam) asks(pod cluster.Pod) bool {
	for _, container := range pod.Containers {
		for resource := range container.Limits {
			if e.Mode.Serves(framework.ResourceName(resource)) {
				return true
			}
		}
	}
	return false
}

// clashes describes the pods whose claims to one chip exclude each other.
func (e *exam) clashes(own []claim) []string {
	sources := map[string][]string{}
	for _, a := range own {
		if slices.ContainsFunc(own, func(b claim) bool {
			if a.doubtful || b.doubtful || a.owner.Is(b.owner) {
				return false
			}
			if a.Virtual() && b.Virtual() {
				return a.VNPU == b.VNPU && a.VNPU != 0 // A booking names no vNPU yet.
			}
			return !e.Sharing || a.Virtual() || b.Virtual()
		}) {
			sources[a.owner.String()] = append(sources[a.owner.String()], a.source)
		}
	}
	var texts []string
	for _, pod := range slices.Sorted(maps.Keys(sources)) {
		texts = append(texts, pod+", by "+strings.Join(slices.Compact(sources[pod]), " and "))
	}
	return texts
}

// stranger describes a process that belongs to none of the chip's holders, or
// returns "". known is false if that cannot be told.
func (e *exam) stranger(pid int32, own []claim, incomplete bool) (who string, known bool) {
	dir := e.onHost("/proc/" + strconv.Itoa(int(pid)))
	cgroups, err := os.ReadFile(dir + "/cgroup")
	if err != nil || !e.seesHostProcesses() {
		if incomplete || len(own) > 0 {
			return "", false
		}
		return fmt.Sprintf("host process %d, though no pod holds the chip", pid), true
	}
	name, _ := os.ReadFile(dir + "/comm") // The number is enough.
	who = fmt.Sprintf("host process %d (%q)", pid, strings.TrimSpace(string(name)))
	match := regexp.MustCompile(`pod([0-9a-f_-]{32,36})`).FindSubmatch(cgroups)
	if match == nil {
		return who + ", which is in no pod", true
	}
	pod := ledger.Owner{UID: cluster.PodUID(strings.ReplaceAll(string(match[1]), "_", "-"))}
	if slices.ContainsFunc(own, func(c claim) bool { return c.owner.Is(pod) }) {
		return "", true
	}
	if incomplete || slices.ContainsFunc(own, func(c claim) bool { return c.owner.UID == "" }) {
		return "", false
	}
	if e.api != nil {
		if named, ok := pod.In(e.api.Pods); ok {
			pod = ledger.OwnerOf(named)
		}
	}
	return fmt.Sprintf("%s of %s, which was not given the chip", who, pod), true
}

// seesHostProcesses reports whether the driver's process IDs mean the same under
// the host root. In a container's own /proc they would name other processes.
func (e *exam) seesHostProcesses() bool {
	const initialNamespace = "pid:[4026531836]"
	namespace, _ := os.Readlink("/proc/self/ns/pid")
	return filepath.Clean(e.Inject.HostRoot) != "/" || namespace == initialNamespace
}
