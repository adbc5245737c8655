package conformance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/internal/checkpoint"
	"github.com/berth/berth/framework/internal/sock"
	"github.com/berth/berth/framework/kubelettest"
)

const pollInterval = 2 * time.Millisecond

// suite is one run of the checks. They share a running plugin, which is started
// afresh after a failure so that one defect does not fail the checks after it.
type suite struct {
	Plugin
	temp    string
	kubelet *kubelettest.Kubelet

	instance *instance     // nil while the plugin is not running
	startup  time.Duration // from its start to its registration
	hopeless bool          // it did not come up, so further tries would only wait
	pods     int
	notes    []string // of the check in progress
}

// lists has the current list of each resource.
type lists = map[framework.ResourceName]kubelettest.List

// skipped is the error of a check that does not apply.
type skipped string

func (s skipped) Error() string { return string(s) }

func newSuite(p Plugin) (*suite, error) {
	switch {
	case p.Start == nil:
		return nil, errors.New("the plugin has no Start")
	case (p.RaiseFault == nil) != (p.ClearFault == nil):
		return nil, errors.New("the hooks that raise and clear a fault go together, and only one is set")
	case min(p.Timeout, p.Quiet, p.RestartLimit) < 0:
		return nil, errors.New("a time limit is negative")
	}
	names := checkNames()
	for _, name := range p.Skip {
		if !slices.Contains(names, name) {
			return nil, fmt.Errorf("cannot skip %q: the checks are %s", name, strings.Join(names, ", "))
		}
	}
	p.Timeout, p.Quiet = cmp.Or(p.Timeout, 30*time.Second), cmp.Or(p.Quiet, 50*time.Millisecond)

	temp, err := os.MkdirTemp("", "berth")
	if err != nil {
		return nil, fmt.Errorf("making a folder for the sockets: %w", err)
	}
	p.Dirs.PluginDir = cmp.Or(p.Dirs.PluginDir, filepath.Join(temp, "plugins"))
	p.Dirs.PodResourcesSocket = cmp.Or(p.Dirs.PodResourcesSocket, filepath.Join(temp, "pod-resources", sock.Kubelet))
	kubelet, err := kubelettest.Start(kubelettest.Config{PluginDir: p.Dirs.PluginDir, PodResourcesSocket: p.Dirs.PodResourcesSocket})
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(temp))
	}
	return &suite{Plugin: p, temp: temp, kubelet: kubelet}, nil
}

// close also removes the stand-in's files from fixed folders, where a real
// kubelet might find them one day.
func (s *suite) close() {
	_ = s.stop() // The shutdown check reports on this.
	s.kubelet.Stop()
	sock.RemoveStale(filepath.Join(s.Dirs.PluginDir, sock.Kubelet))
	sock.RemoveStale(s.Dirs.PodResourcesSocket)
	_ = os.Remove(filepath.Join(s.Dirs.PluginDir, checkpoint.Name))
	_ = os.RemoveAll(s.temp)
}

func (s *suite) run(ctx context.Context, c check) Result {
	s.notes = nil
	began := time.Now()
	err := s.attempt(ctx, c)
	r := Result{Name: c.name, Why: c.why, Status: Pass, Detail: strings.Join(s.notes, "; "), Elapsed: time.Since(began)}
	if reason, ok := errors.AsType[skipped](err); ok {
		r.Status, r.Detail = Skip, string(reason)
	} else if err != nil {
		r.Status, r.Detail = Fail, err.Error()
		_ = s.stop() // The check has failed already.
	}
	return r
}

func (s *suite) attempt(ctx context.Context, c check) error {
	switch {
	case slices.Contains(s.Skip, c.name):
		return skipped("left out on request")
	case s.hopeless:
		return skipped("the plugin did not come up for an earlier check")
	}
	overlaps, fresh := s.kubelet.Overlaps(), s.instance == nil
	err := s.bringUp(ctx, c.name != registrationCheck)
	if s.hopeless = fresh && err != nil; err == nil {
		err = c.run(s, ctx)
	}
	if s.kubelet.Overlaps() > overlaps {
		// Whatever else went wrong probably follows from this.
		return errors.New("a resource was registered while its earlier stream was still open")
	}
	return err
}

func (s *suite) bringUp(ctx context.Context, listed bool) error {
	if s.instance == nil {
		if err := s.kubelet.Restart(); err != nil {
			return err
		}
		if err := s.start(ctx); err != nil {
			return err
		}
	}
	if !listed {
		return nil
	}
	return s.await(ctx, s.listed)
}

func (s *suite) note(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); !slices.Contains(s.notes, text) {
		s.notes = append(s.notes, text)
	}
}

// await polls until unmet returns nil. It gives up when the plugin exits.
func (s *suite) await(ctx context.Context, unmet func() error) error {
	return s.hold(ctx, 0, unmet)
}

// hold is like await, but unmet must return nil for a whole period. A stall of
// the machine counts for little, since the plugin had no chance to act in it.
func (s *suite) hold(ctx context.Context, period time.Duration, unmet func() error) error {
	var held time.Duration
	for deadline := time.Now().Add(s.Timeout); ; {
		polled, err := time.Now(), unmet()
		switch {
		case s.instance != nil && s.instance.exited():
			return fmt.Errorf("the plugin exited: %w", cmp.Or(s.instance.err, errors.New("it gave no error")))
		case err == nil && held >= period:
			return nil
		case err != nil && time.Now().After(deadline):
			return fmt.Errorf("after %v, %w", s.Timeout, err)
		}
		if err := pause(ctx, pollInterval); err != nil {
			return err
		}
		if held += min(time.Since(polled), 5*pollInterval); err != nil {
			held = 0
		}
	}
}

func pause(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

var errNoAnswer = errors.New("no answer")

// bounded makes one call of the plugin or a hook.
func (s *suite) bounded(ctx context.Context, call func(context.Context) error) error {
	deadline := time.Now().Add(s.Timeout)
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	err := call(ctx)
	if err != nil && !time.Now().Before(deadline) { // gRPC may notice before ctx does.
		return fmt.Errorf("%w within %v", errNoAnswer, s.Timeout)
	}
	return err
}

// listed is met when every resource has a list.
func (s *suite) listed() error {
	_, err := s.lists()
	return err
}

func (s *suite) lists() (lists, error) {
	all := s.kubelet.Lists()
	maps.DeleteFunc(all, func(name framework.ResourceName, _ kubelettest.List) bool { return !slices.Contains(s.Resources, name) })
	for _, name := range s.Resources {
		if _, ok := all[name]; !ok {
			return all, fmt.Errorf("the kubelet has no list of %s", name)
		}
	}
	return all, nil
}

// serving is met when every resource has a list and answers a call.
func (s *suite) serving(ctx context.Context) error {
	for _, name := range s.Resources {
		if _, err := s.options(ctx, name); err != nil {
			return err
		}
	}
	return s.listed()
}

func (s *suite) options(ctx context.Context, name framework.ResourceName) (options *pluginapi.DevicePluginOptions, err error) {
	client, err := s.kubelet.Client(name)
	if err != nil {
		return nil, err
	}
	err = s.bounded(ctx, func(ctx context.Context) (err error) {
		options, err = client.GetDevicePluginOptions(ctx, &pluginapi.Empty{})
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("asking %s for its options: %w", name, err)
	}
	return options, nil
}

// usable returns the resources that have a healthy device, and the lists.
func (s *suite) usable() ([]framework.ResourceName, lists, error) {
	all, err := s.lists()
	if err != nil {
		return nil, nil, err
	}
	var names []framework.ResourceName
	for _, name := range s.Resources {
		if len(all[name].Healthy()) > 0 {
			names = append(names, name)
		} else {
			s.note("left out %s, which has no healthy device", name)
		}
	}
	if len(names) == 0 {
		return nil, nil, skipped("the plugin lists no healthy device")
	}
	return names, all, nil
}

// missing returns the IDs of want that are not in have.
func missing(want, have []framework.DeviceID) []framework.DeviceID {
	have = slices.Sorted(slices.Values(have))
	return slices.DeleteFunc(slices.Clone(want), func(id framework.DeviceID) bool {
		_, found := slices.BinarySearch(have, id)
		return found
	})
}

func allIDs(l kubelettest.List) []framework.DeviceID {
	ids := make([]framework.DeviceID, len(l.Devices))
	for i, d := range l.Devices {
		ids[i] = d.ID
	}
	return ids
}

// some words a list of IDs that may be very long.
func some(ids []framework.DeviceID) string {
	const shown = 4
	if len(ids) > shown {
		return fmt.Sprintf("%.80q and %d more", ids[:shown], len(ids)-shown)
	}
	return fmt.Sprintf("%.80q", ids)
}

func millis(d time.Duration) string { return fmt.Sprintf("%.1f ms", d.Seconds()*1000) }
