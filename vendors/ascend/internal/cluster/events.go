package cluster

import (
	"context"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/ascend/mindcluster"
	"github.com/berth/berth/framework/outbox"
)

// Emit has an Event created in the background, with one try. After a burst of
// ten they go at ten a minute, and those beyond a hundred waiting are dropped.
func (l *Link) Emit(event mindcluster.Event) { l.events.out.Put(event) }

type events struct {
	api       *api
	node, pod string
	out       *outbox.Unacked[mindcluster.Event]
	// named is the time in the last name.
	named time.Time
}

func newEvents(l *Link, cfg Config) *events {
	e := &events{api: l.api, node: cfg.Node, pod: cfg.Pod}
	e.out = outbox.NewUnacked(&l.outbox, 100, outbox.Pace{Interval: 6 * time.Second, Burst: 10}, e.send)
	return e
}

func (e *events) send(ctx context.Context, event mindcluster.Event) error {
	const longestMessage = 1024 // that the server accepts

	// Two faults of one chip in one millisecond would get the same name.
	unique := event
	if unique.Time.UnixMilli() <= e.named.UnixMilli() {
		unique.Time = e.named.Add(time.Millisecond)
	}
	e.named = unique.Time
	severity := "Normal"
	if event.Warning {
		severity = "Warning"
	}
	type fields = map[string]any
	request := withJSON(e.api.post(target{resource: "events", namespace: mindcluster.Namespace}))
	_, err := call[struct{}](ctx, request, fields{
		"apiVersion":         "v1",
		"kind":               "Event",
		"metadata":           fields{"name": unique.Name(e.pod), "namespace": mindcluster.Namespace},
		"involvedObject":     fields{"kind": "pod", "namespace": mindcluster.Namespace, "name": e.pod},
		"source":             fields{"component": mindcluster.EventComponent, "host": e.node},
		"reportingComponent": mindcluster.EventComponent,
		"reportingInstance":  e.pod,
		"eventTime":          metav1.NewMicroTime(event.Time.Truncate(time.Millisecond)),
		"type":               severity,
		"reason":             event.Reason,
		"action":             event.Action,
		"message":            strings.ToValidUTF8(event.Message[:min(len(event.Message), longestMessage)], ""),
	})
	e.api.trouble.noteOnce(ctx, "creating Events", err)
	return err
}
