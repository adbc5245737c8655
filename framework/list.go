package framework

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/sirupsen/logrus"
	"google.golang.org/protobuf/proto"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/berth/berth/framework/internal/sock"
)

// maxMessage is the most that the kubelet reads in one message, and so do we.
const maxMessage = 4 << 20

var qualifiedName = regexp.MustCompile(
	`^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?$`)

// list is a checked copy of a published resource. It never changes.
type list struct {
	Resource
	index   map[DeviceID]int
	message *pluginapi.ListAndWatchResponse
}

// newLists returns an entry for every name in all, nil for the invalid ones.
func newLists(all []Resource) (map[ResourceName]*list, error) {
	lists := make(map[ResourceName]*list, len(all))
	var errs []error
	for _, r := range all {
		l, err := newList(r)
		if _, again := lists[r.Name]; again {
			l, err = nil, errors.New("it is published twice")
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("resource %.320q: %w", r.Name, err))
		}
		lists[r.Name] = l
	}
	return lists, errors.Join(errs...)
}

func newList(r Resource) (*list, error) {
	// The kubelet also wants the name to be valid with the quota prefix before it.
	const quota = "requests."
	name := string(r.Name)
	if !qualifiedName.MatchString(name) || len(quota+path.Dir(name)) > 253 ||
		strings.HasPrefix(name, quota) || strings.Contains(name, "kubernetes.io/") {
		return nil, errors.New("the name is not an extended resource name, such as example.com/accel")
	}
	if stem := r.stem(); strings.ContainsAny(stem, "/\x00") || !utf8.ValidString(stem) || stem+".sock" == sock.Kubelet {
		return nil, fmt.Errorf("%.80q cannot be the stem of its socket files; set another Socket", stem)
	}

	r.Devices = slices.Clone(r.Devices)
	l := &list{
		Resource: r,
		index:    make(map[DeviceID]int, len(r.Devices)),
		message:  &pluginapi.ListAndWatchResponse{Devices: make([]*pluginapi.Device, len(r.Devices))},
	}
	for i, d := range r.Devices {
		switch {
		case d.ID == "":
			return nil, fmt.Errorf("device %d has an empty ID", i)
		case !utf8.ValidString(string(d.ID)):
			return nil, fmt.Errorf("device ID %.80q is not UTF-8", d.ID)
		case l.has(d.ID):
			return nil, fmt.Errorf("device ID %.80q occurs twice", d.ID)
		}
		l.Devices[i].NUMANodes = slices.Clone(d.NUMANodes)
		l.index[d.ID] = i
		l.message.Devices[i] = d.toWire()
	}
	if size := proto.Size(l.message); size > maxMessage {
		return nil, fmt.Errorf("its %d devices take %d bytes, and the kubelet reads at most %d", len(r.Devices), size, maxMessage)
	}
	return l, nil
}

func (r Resource) stem() string { return cmp.Or(r.Socket, path.Base(string(r.Name))) }

func (d Device) toWire() *pluginapi.Device {
	w := &pluginapi.Device{ID: string(d.ID), Health: pluginapi.Unhealthy}
	if d.Healthy {
		w.Health = pluginapi.Healthy
	}
	if len(d.NUMANodes) > 0 {
		w.Topology = &pluginapi.TopologyInfo{}
		for _, n := range d.NUMANodes {
			w.Topology.Nodes = append(w.Topology.Nodes, &pluginapi.NUMANode{ID: int64(n)})
		}
	}
	return w
}

func (l *list) has(id DeviceID) bool {
	_, ok := l.index[id]
	return ok
}

// looksLike reports whether the kubelet could not tell the two lists apart.
func (l *list) looksLike(other *list) bool {
	return slices.EqualFunc(l.Devices, other.Devices, func(a, b Device) bool {
		return a.ID == b.ID && a.Healthy == b.Healthy && slices.Equal(a.NUMANodes, b.NUMANodes)
	})
}

const maxLoggedIDs = 8

// logChanges logs the news in after. before is nil for a new resource.
func logChanges(log logrus.FieldLogger, before, after *list) {
	if before == nil {
		before = &list{}
	}
	if len(before.Devices) != len(after.Devices) {
		log.WithField("devices", len(after.Devices)).Info("Published devices")
	}
	// The many shares of one chip change together, and get one line.
	type change struct {
		healthy bool
		reason  string
	}
	var changes []change
	changed := map[change][]DeviceID{}
	for _, d := range after.Devices {
		was := Device{Healthy: true}
		if i, ok := before.index[d.ID]; ok {
			was = before.Devices[i]
		}
		c := change{healthy: d.Healthy}
		if !d.Healthy {
			c.reason = d.Reason
		}
		if d.Healthy == was.Healthy && (d.Healthy || d.Reason == was.Reason) {
			continue
		}
		if changed[c] == nil {
			changes = append(changes, c)
		}
		changed[c] = append(changed[c], d.ID)
	}
	for _, c := range changes {
		ids := changed[c]
		entry := log.WithFields(logrus.Fields{"count": len(ids), "devices": ids[:min(len(ids), maxLoggedIDs)]})
		if c.healthy {
			entry.Info("Devices are healthy again")
		} else {
			entry.WithField("reason", c.reason).Warn("Devices are unhealthy")
		}
	}
}
