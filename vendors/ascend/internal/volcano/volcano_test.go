package volcano_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/mindcluster"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/podresources"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/volcano"
)

const resource = "huawei.com/Ascend310P"

func FuzzAnnotations(f *testing.F) {
	for _, seed := range []string{"Ascend310P-1,Ascend310P-0", "0-vir04_3c", "1,0", "0-vir02,1", "Ascend310P-2c-100-0_1", "0", ",,", "0-"} {
		f.Add(seed)
	}
	inv := ascend.Inventory{Family: ascend.Family310P, Chips: []ascend.Chip{{Physical: 0, Cores: 8}, {Physical: 1, Cores: 8}}}
	names := ascend.NamesOf(inv.Family)
	f.Fuzz(func(t *testing.T, text string) {
		chips, chipsErr := volcano.ParseChips(inv, names, text)
		cores, coresErr := volcano.ParseCores(inv, text)
		for booking, err := range map[*volcano.Booking]error{&chips: chipsErr, &cores: coresErr} {
			if err != nil {
				continue
			}
			var ids []framework.DeviceID
			for i := range len(booking.Devices) * booking.Size {
				ids = append(ids, framework.DeviceID(fmt.Sprint(i)))
			}
			devices, pairs, err := booking.Assign(ids, nil, nil)
			if err != nil || len(ids) == 0 || len(pairs) != len(ids) || !slices.Equal(devices, booking.Devices) ||
				slices.ContainsFunc(devices, func(d ascend.Device) bool { return d.Chip > 1 }) {
				t.Errorf("%q is the booking %v, which gives %v, %v, %v", text, booking, devices, pairs, err)
			}
		}
		pod := cluster.Pod{Annotations: map[string]string{mindcluster.RealDevicesAnnotation: text}}
		if pairs, annotated := volcano.Rebuild(inv, names, resource, []framework.DeviceID{"a", "b"}, pod); !annotated || len(pairs) == 1 {
			t.Errorf("%q is rebuilt as %v, %v", text, pairs, annotated)
		}
	})
}

// Before Kubernetes 1.34 pod-resources also lists pods that have ended or were rejected.
func TestEndedPodsThatAreStillListedAreNoCandidates(t *testing.T) {
	pod := func(name, phase string, started bool) cluster.Pod {
		return cluster.Pod{
			PodRef: cluster.PodRef{UID: cluster.PodUID(name), Name: name}, Phase: phase, Started: started,
			Containers: []cluster.Container{{Name: "main", Limits: map[ascend.Resource]int{resource: 1}}},
		}
	}
	listing := &podresources.Snapshot{Pods: []podresources.Pod{{Name: "old"}, {Name: "new"}}}
	for name, tc := range map[string]struct {
		pods  []cluster.Pod
		fresh bool
		want  []string
	}{
		"ended":                    {[]cluster.Pod{pod("old", "Succeeded", true), pod("new", "Pending", false)}, false, []string{"new"}},
		"its end is not known yet": {[]cluster.Pod{pod("old", "Running", true), pod("new", "Pending", false)}, false, []string{"new"}},
		"the new one is not known": {[]cluster.Pod{pod("old", "Pending", false)}, false, nil},
		"rejected a moment ago":    {[]cluster.Pod{pod("old", "Pending", false), pod("new", "Pending", false)}, true, []string{"old", "new"}},
		"checkpoint lost, cached":  {[]cluster.Pod{pod("old", "Failed", true), pod("new", "Running", true)}, false, nil},
		"checkpoint lost, fresh":   {[]cluster.Pod{pod("old", "Failed", true), pod("new", "Running", true)}, true, []string{"new"}},
	} {
		var got []string
		request := framework.Request{Resource: resource, IDs: []framework.DeviceID{"x"}}
		for _, c := range (volcano.Admission{Request: request, Listing: listing, Pods: tc.pods, Fresh: tc.fresh, Final: tc.fresh}).Candidates() {
			got = append(got, c.Name)
		}
		if !slices.Equal(got, tc.want) {
			t.Errorf("%s: the candidates are %v, want %v", name, got, tc.want)
		}
	}
}
