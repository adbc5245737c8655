package apitest

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/watch"
)

const forwardTimeout = 10 * time.Second

// Edge is a proxy for the core group that behaves as KubeEdge's MetaServer does,
// judging by its source.
//
//   - It speaks only JSON.
//   - What a get or a watch returns is cached. What a list returns is not.
//   - If a get or a list fails upstream, for any reason, the cache answers: with
//     a stale copy, NotFound or a partial list.
//   - Offline, writes fail at once, and watches open but are silent. Back online,
//     they get the latest state of whatever has changed.
//   - The cache knows the field selectors metadata.name, metadata.namespace and
//     spec.nodeName. Any other field reads as empty.
type Edge struct {
	upstream  string
	transport http.RoundTripper

	mu    sync.Mutex
	cache map[key]*unstructured.Unstructured
	// link ends when the proxy goes offline. back is closed while it is online.
	link context.Context
	cut  func()
	back chan struct{}
}

// NewEdge returns a proxy that is online. It reaches the API server at the URL
// upstream through transport, which has to add any credentials.
func NewEdge(upstream string, transport http.RoundTripper) *Edge {
	e := &Edge{upstream: upstream, transport: transport, cache: map[key]*unstructured.Unstructured{}, back: make(chan struct{})}
	e.SetOnline(true)
	return e
}

// SetOnline restores or cuts the link to the API server.
func (e *Edge) SetOnline(online bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch is := e.link != nil && e.link.Err() == nil; {
	case online && !is:
		e.link, e.cut = context.WithCancel(context.Background())
		close(e.back)
	case !online && is:
		e.cut()
		e.back = make(chan struct{})
	}
}

// ServeHTTP answers one request.
func (e *Edge) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	request := parseRequest(r)
	if strings.Contains(r.Header.Get("Accept")+r.Header.Get("Content-Type"), "protobuf") {
		reply(w, nil, apierrors.NewGenericServerResponse(http.StatusNotAcceptable, r.Method, request.groupResource(), "", "", 0, false))
		return
	}
	if request.Verb == "watch" {
		e.watch(w, r, request)
		return
	}
	var answer json.RawMessage
	err := e.fetch(r.Context(), r, r.URL.Query(), &answer)
	switch cached := e.cached(request); {
	case request.Verb == "get" && err == nil:
		if o := new(unstructured.Unstructured); json.Unmarshal(answer, &o.Object) == nil {
			e.keep(request, watch.Modified, o)
		}
	case request.Verb == "get" && cached[request.key()] != nil:
		reply(w, cached[request.key()].Object, nil)
		return
	case request.Verb == "get":
		err = apierrors.NewNotFound(request.groupResource(), request.Name)
	case request.Verb == "list" && err != nil:
		items := []any{}
		for _, o := range cached {
			items = append(items, o.Object)
		}
		reply(w, listOf(request.Resource, "", items), nil)
		return
	}
	reply(w, answer, err)
}

// forward repeats r upstream with another query, and gives a good answer to read.
func (e *Edge) forward(ctx context.Context, r *http.Request, query url.Values, read func(*json.Decoder) error) error {
	e.mu.Lock()
	link := e.link
	e.mu.Unlock()
	if link.Err() != nil {
		return errors.New("the edge node is offline")
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(link, cancel)()
	var body io.Reader
	if r.Method != http.MethodGet {
		body = r.Body
	}
	upstream, err := http.NewRequestWithContext(ctx, r.Method, e.upstream+r.URL.Path+"?"+query.Encode(), body)
	if err != nil {
		return err
	}
	upstream.Header.Set("Accept", "application/json")
	upstream.Header.Set("Content-Type", r.Header.Get("Content-Type"))
	response, err := e.transport.RoundTrip(upstream)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode < http.StatusMultipleChoices {
		return read(json.NewDecoder(response.Body))
	}
	var refusal apierrors.StatusError
	if json.NewDecoder(response.Body).Decode(&refusal.ErrStatus) != nil || refusal.ErrStatus.Code == 0 {
		return errors.New(response.Status)
	}
	return &refusal
}

func (e *Edge) fetch(ctx context.Context, r *http.Request, query url.Values, into any) error {
	ctx, cancel := context.WithTimeout(ctx, forwardTimeout)
	defer cancel()
	return e.forward(ctx, r, query, func(body *json.Decoder) error { return body.Decode(into) })
}

func (e *Edge) cached(request Request) map[key]*unstructured.Unstructured {
	e.mu.Lock()
	defer e.mu.Unlock()
	selected := map[key]*unstructured.Unstructured{}
	for k, o := range e.cache {
		if node, _, _ := unstructured.NestedString(o.Object, "spec", "nodeName"); request.selects(k, node) {
			selected[k] = o
		}
	}
	return selected
}

func (e *Edge) keep(request Request, event watch.EventType, o *unstructured.Unstructured) key {
	e.mu.Lock()
	defer e.mu.Unlock()
	k := key{request.key().resource, o.GetNamespace(), o.GetName()}
	if e.cache[k] = o; event == watch.Deleted {
		delete(e.cache, k)
	}
	return k
}

func (e *Edge) watch(w http.ResponseWriter, r *http.Request, request Request) {
	ctx, send, done := openStream(w, r)
	defer done()
	told := e.cached(request)
	tell := func(event watch.EventType, o *unstructured.Unstructured) {
		k := e.keep(request, event, o)
		if told[k] = o; event == watch.Deleted {
			delete(told, k)
		}
		send(event, o.Object)
	}
	// The first feed starts where the client's list ended, so that it misses nothing.
	for from := r.URL.Query().Get("resourceVersion"); ctx.Err() == nil; from = "" {
		query := url.Values{"fieldSelector": {request.FieldSelector}}
		var listed list[map[string]any]
		if e.fetch(ctx, r, query, &listed) == nil {
			if from == "" {
				from = listed.Metadata.ResourceVersion
				catchUp(request, listed.Items, told, tell)
			}
			for _, item := range listed.Items {
				o := &unstructured.Unstructured{Object: item}
				told[e.keep(request, watch.Added, o)] = o
			}
			query.Set("watch", "true")
			query.Set("resourceVersion", from)
			_ = e.forward(ctx, r, query, func(events *json.Decoder) error { return relay(events, tell) }) // It is tried again.
		}
		e.mu.Lock()
		back := e.back
		e.mu.Unlock()
		select {
		case <-back:
			time.Sleep(50 * time.Millisecond)
		case <-ctx.Done():
		}
	}
}

type teller = func(watch.EventType, *unstructured.Unstructured)

// catchUp tells what differs between the listed objects and those last told.
func catchUp(request Request, listed []map[string]any, told map[key]*unstructured.Unstructured, tell teller) {
	latest := map[key]*unstructured.Unstructured{}
	for _, item := range listed {
		o := &unstructured.Unstructured{Object: item}
		latest[key{request.Resource, o.GetNamespace(), o.GetName()}] = o
	}
	for k, old := range told {
		if latest[k] == nil || latest[k].GetUID() != old.GetUID() {
			tell(watch.Deleted, old)
		}
	}
	for k, o := range latest {
		if told[k] == nil {
			tell(watch.Added, o)
		} else if told[k].GetResourceVersion() != o.GetResourceVersion() {
			tell(watch.Modified, o)
		}
	}
}

func relay(events *json.Decoder, tell teller) error {
	for {
		var event struct {
			Type   watch.EventType
			Object map[string]any
		}
		if err := events.Decode(&event); err != nil || event.Type == watch.Error {
			return err
		}
		tell(event.Type, &unstructured.Unstructured{Object: event.Object})
	}
}
