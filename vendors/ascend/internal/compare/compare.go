// Package compare tells how what this plugin would publish differs from what
// another has published. It learns of that from the kubelet and the API server:
// MindCluster's plugin would give a second client the kubelet's updates, and
// restart its server when that client left.
package compare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	podapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/vendors/ascend/internal/node"
)

const absent = "(absent)"

// Section is one thing that is published.
type Section struct {
	Name        string
	Differences []Difference
	// Err says why it could not be compared.
	Err error
}

// Difference is one value. Of two lists, it has only what the other lacks.
type Difference struct {
	Key, Now, Ours string
	// Intended says why it is deliberate, if it is.
	Intended string
}

// Devices compares the resources with those that the kubelet has.
func Devices(ctx context.Context, podResourcesSocket string, ours []framework.Resource, mode node.Mode, capacity map[ascend.Resource]string) Section {
	s := Section{Name: "Devices"}
	theirs, err := allocatable(ctx, podResourcesSocket)
	if err != nil {
		s.Err = fmt.Errorf("asking the kubelet for its devices: %w", err)
		return s
	}
	healthy, total := map[framework.ResourceName][]string{}, map[framework.ResourceName]int{}
	for name := range theirs {
		if mode.Serves(name) {
			total[name] = 0
		}
	}
	for _, resource := range ours {
		total[resource.Name] = len(resource.Devices)
		for _, device := range resource.Devices {
			if device.Healthy {
				healthy[resource.Name] = append(healthy[resource.Name], string(device.ID))
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(total)) {
		if d, differs := differ(string(name)+": healthy IDs", strings.Join(theirs[name], ","), strings.Join(healthy[name], ",")); differs {
			if mode.Placeholders(name) && len(theirs[name]) == len(healthy[name]) {
				d.Intended = "under Volcano only their number counts"
			}
			s.Differences = append(s.Differences, d)
		}
		// The kubelet names only healthy devices, but counts all.
		if count, known := capacity[ascend.Resource(name)]; known {
			s.add(string(name)+": capacity", plainNumber(count), strconv.Itoa(total[name]))
		}
	}
	return s
}

func (s *Section) add(key, now, ours string) {
	if d, differs := differ(key, now, ours); differs {
		s.Differences = append(s.Differences, d)
	}
}

func allocatable(ctx context.Context, socket string) (map[framework.ResourceName][]string, error) {
	conn, err := grpc.NewClient("unix:"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	answer, err := podapi.NewPodResourcesListerClient(conn).GetAllocatableResources(ctx, &podapi.AllocatableResourcesRequest{})
	ids := map[framework.ResourceName][]string{}
	for _, devices := range answer.GetDevices() {
		name := framework.ResourceName(devices.ResourceName)
		ids[name] = append(ids[name], devices.DeviceIds...)
	}
	for name := range ids {
		ids[name] = slices.Compact(slices.Sorted(slices.Values(ids[name]))) // An ID comes once for each NUMA node.
	}
	return ids, err
}

// ConfigMap compares the device-info ConfigMap.
func ConfigMap(p node.Preview) Section {
	s := Section{Name: "ConfigMap"}
	if p.Found.DeviceInfo == nil {
		s.Err = errors.New("no plugin has published a device-info ConfigMap for this node")
		return s
	}
	theirs, ours := maps.Clone(p.Found.DeviceInfo), p.DeviceInfo.Data(0, p.Found.DeviceInfo)
	for _, key := range []string{"Description", "SwitchInfoCfg"} {
		delete(theirs, key)
		delete(ours, key)
	}
	s.addAll(flatten(theirs), flatten(ours))
	return s
}

// Node compares the node's labels and annotations.
func Node(p node.Preview) Section {
	s := Section{Name: "Node"}
	labels, annotations := p.Metadata.Patch(p.Found.Node.Labels, p.Found.Node.Annotations)
	theirs, ours := map[string]string{}, map[string]string{}
	add := func(kind string, have map[string]string, patch map[string]*string) {
		for key, value := range patch {
			if old, ok := have[key]; ok {
				theirs[kind+key] = old
			}
			if value != nil {
				ours[kind+key] = *value
			}
		}
	}
	add("label ", p.Found.Node.Labels, labels)
	add("annotation ", p.Found.Node.Annotations, annotations)
	s.addAll(flatten(theirs), flatten(ours))
	for i, d := range s.Differences {
		later := d.Key == "label accelerator" || d.Key == "label huawei.com/driver.version" || strings.HasPrefix(d.Key, "label huawei.com/topotree.")
		if later && d.Now == absent {
			s.Differences[i].Intended = "MindCluster sets it from v26.1"
		}
	}
	return s
}

func (s *Section) addAll(theirs, ours map[string]string) {
	keys := slices.AppendSeq(slices.Collect(maps.Keys(theirs)), maps.Keys(ours))
	slices.Sort(keys)
	value := func(in map[string]string, key string) string {
		if text, ok := in[key]; ok {
			return text
		}
		return absent
	}
	for _, key := range slices.Compact(keys) {
		s.add(key, value(theirs, key), value(ours, key))
	}
}

// differ takes text with commas for a list in any order.
func differ(key, now, ours string) (Difference, bool) {
	only := func(in, other string) string {
		others := strings.Split(other, ",")
		return strings.Join(slices.DeleteFunc(strings.Split(in, ","), func(item string) bool { return slices.Contains(others, item) }), ",")
	}
	d := Difference{Key: key, Now: only(now, ours), Ours: only(ours, now)}
	return d, d.Now != "" || d.Ours != ""
}

// Print writes the sections. Its error counts what needs a look.
func Print(w io.Writer, sections ...Section) error {
	unexpected, skipped := 0, 0
	for _, s := range sections {
		switch {
		case s.Err != nil:
			skipped++
			fmt.Fprintf(w, "%s: not compared: %v\n", s.Name, s.Err)
		case len(s.Differences) == 0:
			fmt.Fprintf(w, "%s: the same\n", s.Name)
		default:
			fmt.Fprintf(w, "%s:\n", s.Name)
		}
		for _, d := range s.Differences {
			verdict := "intended: " + d.Intended
			if d.Intended == "" {
				verdict = "DIFFERS"
				unexpected++
			}
			fmt.Fprintf(w, "  %s (%s)\n    now:   %s\n    Berth: %s\n", printable(d.Key), verdict, printable(cmp.Or(d.Now, "-")), printable(cmp.Or(d.Ours, "-")))
		}
	}
	if unexpected+skipped > 0 {
		return fmt.Errorf("unexpected differences: %d; parts not compared: %d", unexpected, skipped)
	}
	return nil
}

func printable(text string) string {
	if strconv.CanBackquote(text) {
		return text
	}
	return strconv.Quote(text)
}
