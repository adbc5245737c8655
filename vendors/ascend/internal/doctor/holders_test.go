package doctor

import (
	"strings"
	"testing"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/podresources"
	"github.com/berth/berth/vendors/ascend/internal/cluster"
	"github.com/berth/berth/vendors/ascend/internal/ledger"
	"github.com/berth/berth/vendors/ascend/internal/node"
)

// direct is the mode without Volcano, in which an ID names its chip.
type direct struct {
	node.Mode
	names ascend.Names
}

func (direct) Serves(framework.ResourceName) bool { return true }

func (d direct) Resolve(_ ascend.Inventory, _ framework.ResourceName, ids []framework.DeviceID, _ *cluster.Pod) map[framework.DeviceID]ascend.Device {
	device, _ := d.names.Behind(ascend.DeviceName(ids[0]))
	return map[framework.DeviceID]ascend.Device{ids[0]: device}
}

// Each of two pods has the ID that names the other's chip.
func TestPlaceholdersAreNotTakenForChipsWhenVolcanoIsLeftOff(t *testing.T) {
	const resource = "huawei.com/Ascend910"
	for name, c := range map[string]struct {
		mark     string
		failures int
		want     string
	}{
		"placed by Volcano": {"predicate-time", 0, "-volcanoType is off"},
		"no API server":     {"", 0, "no chip is given to two pods"},
		"placed by another": {"other", 2, "held twice"},
	} {
		t.Run(name, func(t *testing.T) {
			chips, err := sim.New("910B")
			if err != nil {
				t.Fatal(err)
			}
			var out strings.Builder
			e := &exam{w: &out, listing: &podresources.Snapshot{}, api: &cluster.Snapshot{}}
			e.Owner, e.Names, e.PluginDir = ascend.NewOwner(chips), ascend.NamesOf(ascend.Family910B), t.TempDir()
			defer e.Owner.Close()
			e.Mode, e.Inventory.Chips = direct{names: e.Names}, []ascend.Chip{{Physical: 4}, {Physical: 5}}
			for pod, chip := range map[string]ascend.PhysicalID{"a": 4, "b": 5} {
				id := framework.DeviceID(e.Names.Chip(4 + 5 - chip))
				e.listing.Pods = append(e.listing.Pods, podresources.Pod{
					Name: pod, Containers: []podresources.Container{{Devices: holdings{resource: {id}}}},
				})
				e.api.Pods = append(e.api.Pods, cluster.Pod{PodRef: cluster.PodRef{Name: pod}, Annotations: map[string]string{c.mark: "1"}})
				e.saved.Grants = append(e.saved.Grants, ledger.Grant{
					Key: ledger.Key{Resource: resource, ID: id}, Owner: ledger.Owner{Name: pod}, Device: &ascend.Device{Chip: chip},
				})
			}
			if c.mark == "" {
				e.api = nil
			}
			if e.holders(t.Context()); e.failures != c.failures || !strings.Contains(out.String(), c.want) {
				t.Errorf("want %d failures and %q:\n%s", c.failures, c.want, &out)
			}
		})
	}
}
