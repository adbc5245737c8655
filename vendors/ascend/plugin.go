package ascend

import (
	"context"
	"maps"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/framework"
	"github.com/berth/berth/vendors/ascend/internal/inject"
	"github.com/berth/berth/vendors/ascend/internal/node"
)

// plugin is what all Strategies have in common.
type plugin struct {
	node     *node.Node
	injector *inject.Injector
	log      logrus.FieldLogger
}

// offer publishes the resources of each State, until ctx ends.
func (p *plugin) offer(ctx context.Context, publish func([]framework.Resource), resources func(*node.State) []framework.Resource) error {
	p.node.WatchChanges(ctx, func(s *node.State) {
		offered := resources(s)
		publish(offered)
		p.node.Offered(s, offered)
	})
	return nil
}

// Sent implements [framework.SendObserver].
func (p *plugin) Sent(r framework.Resource) { p.node.Sent(r) }

// answer gives a container the devices.
func (p *plugin) answer(devices []ascend.Device) (framework.Allocation, error) {
	allocation, err := p.injector.Allocation(p.node.State().Inventory, devices)
	if link := p.node.Link(); link != nil {
		maps.Copy(allocation.Env, link.SlowNodeEnv())
	}
	return allocation, err
}

// followHost keeps the injector's view of the host fresh.
func (p *plugin) followHost(ctx context.Context, period time.Duration) {
	var refreshed time.Time
	problem := onceLogger{log: p.log, what: "Looking for device nodes"}
	p.node.Watch(ctx, func(s *node.State) {
		if time.Since(refreshed) >= period/2 {
			refreshed = time.Now()
			problem.note(p.injector.Refresh(s.Inventory))
		}
	})
}

// onceLogger logs the failures of a repeated task when they change.
type onceLogger struct {
	log        logrus.FieldLogger
	what, last string
}

func (l *onceLogger) note(err error) {
	if err == nil {
		l.last = ""
	} else if err.Error() != l.last {
		l.last = err.Error()
		l.log.WithError(err).Warn(l.what + " failed")
	}
}
