// Package apitest has stand-ins for the API server and for an edge node's proxy
// to it. The server knows core/v1 pods, nodes, ConfigMaps and Events, in JSON.
//
// It serves Berth's own tests, and its API may change in any release.
package apitest

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Server is a fake API server. Its methods are safe for concurrent use.
type Server struct {
	// URL and Kubeconfig are set by [Start].
	URL, Kubeconfig string

	mu        sync.Mutex
	objects   map[key]Object
	history   []change
	compacted int
	requests  []Request
	mode      Mode
	role      Role
	intercept func(Request) error
	unfilter  bool
	cuts      int
	// changed is closed and replaced on any change that a held request may await.
	changed chan struct{}
}

// New returns an empty server that allows everything, as a handler only.
func New() *Server { return &Server{objects: map[key]Object{}, changed: make(chan struct{})} }

// Start serves a new server on loopback until the test ends.
func Start(t testing.TB) *Server {
	s := New()
	s.URL, s.Kubeconfig = Serve(t, s)
	return s
}

// Serve serves handler over plain HTTP on loopback until the test ends. It returns
// the address and the path of a kubeconfig for it.
func Serve(t testing.TB, handler http.Handler) (url, kubeconfig string) {
	t.Helper()
	server := httptest.NewServer(handler)
	t.Cleanup(func() {
		_ = server.Listener.Close()
		server.CloseClientConnections()
		server.Close()
	})
	kubeconfig = filepath.Join(t.TempDir(), "kubeconfig")
	text := fmt.Sprintf(`apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test}}]
clusters: [{name: test, cluster: {server: %q}}]
`, server.URL)
	if err := os.WriteFile(kubeconfig, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return server.URL, kubeconfig
}

// Mode is how the server treats requests. Accessors work in every mode.
type Mode int

// The modes.
const (
	Up Mode = iota
	// Refuse breaks the connection of every request and open watch.
	Refuse
	// Hang holds requests, and watches fall silent. When the mode ends, those
	// whose clients still wait are served.
	Hang
	// LoseReplies carries out writes and then breaks their connections.
	LoseReplies
)

// Role maps a resource, such as "nodes/status", to the verbs that are allowed on
// it. A nil Role allows everything.
type Role map[string][]string

// NarrowRole has the least that any of MindCluster's manifests grants.
func NarrowRole() Role {
	return Role{
		"pods":         {"get", "list", "update", "watch", "patch"},
		"nodes":        {"get", "patch"},
		"nodes/status": {"get", "patch", "update"},
		"configmaps":   {"get", "create", "update"},
		"events":       {"create"},
	}
}

// Request is one that the server has received.
type Request struct {
	// Verb and Resource are as in a [Role].
	Verb, Resource  string
	Namespace, Name string
	FieldSelector   string
	Body            string
}

// SetMode changes the mode.
func (s *Server) SetMode(mode Mode) { s.set(func() { s.mode = mode }) }

// SetRole changes what new requests may do.
func (s *Server) SetRole(role Role) { s.set(func() { s.role = role }) }

// IgnoreSelectors has lists and watches return all objects of their resource.
func (s *Server) IgnoreSelectors() { s.set(func() { s.unfilter = true }) }

// Intercept has hook called before each allowed request is carried out. It may
// use the accessors. If it returns an error, such as one from the apierrors
// package, that is the answer. A nil hook removes the last.
func (s *Server) Intercept(hook func(Request) error) { s.set(func() { s.intercept = hook }) }

// EndWatches ends the open watches. If expire is set they cannot be resumed.
func (s *Server) EndWatches(expire bool) {
	s.set(func() {
		s.cuts++
		if expire {
			s.history = append(s.history, change{})
			s.compacted = len(s.history)
		}
	})
}

// Requests returns all so far, including those that were refused or held.
func (s *Server) Requests() []Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.requests)
}

// Count counts the requests with a verb and a resource. "" matches any.
func (s *Server) Count(verb, resource string) (count int) {
	for _, r := range s.Requests() {
		if (verb == "" || r.Verb == verb) && (resource == "" || r.Resource == resource) {
			count++
		}
	}
	return count
}

func (s *Server) set(edit func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	edit()
	close(s.changed)
	s.changed = make(chan struct{})
}

func parseRequest(r *http.Request) Request {
	request := Request{FieldSelector: r.URL.Query().Get("fieldSelector")}
	path := append(strings.Split(strings.TrimPrefix(r.URL.Path, "/api/v1/"), "/"), "", "", "")
	if path[0] == "namespaces" {
		request.Namespace, path = path[1], path[2:]
	}
	request.Resource, request.Name = path[0], path[1]
	if len(path) > 2 && path[2] != "" {
		request.Resource += "/" + path[2]
	}
	request.Verb = map[string]string{"GET": "get", "POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}[r.Method]
	if request.Verb == "get" && request.Name == "" {
		request.Verb = "list"
		if r.URL.Query().Get("watch") == "true" {
			request.Verb = "watch"
		}
	}
	return request
}

func (r Request) key() key {
	return key{strings.TrimSuffix(r.Resource, "/status"), r.Namespace, r.Name}
}

func (r Request) groupResource() schema.GroupResource {
	return schema.GroupResource{Resource: r.key().resource}
}

// selects reports whether a list or a watch covers an object.
func (r Request) selects(k key, nodeName string) bool {
	selector, err := fields.ParseSelector(r.FieldSelector)
	return err == nil && k.resource == r.Resource && (r.Namespace == "" || r.Namespace == k.namespace) &&
		selector.Matches(fields.Set{"metadata.name": k.name, "metadata.namespace": k.namespace, "spec.nodeName": nodeName})
}

// ServeHTTP answers one request.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	request := parseRequest(r)
	body, _ := io.ReadAll(r.Body)
	request.Body = string(body)

	s.mu.Lock()
	s.requests = append(s.requests, request)
	for s.mode == Hang && r.Context().Err() == nil {
		changed := s.changed
		s.mu.Unlock()
		select {
		case <-changed:
		case <-r.Context().Done():
		}
		s.mu.Lock()
	}
	mode, role, intercept := s.mode, s.role, s.intercept
	if s.unfilter {
		request.FieldSelector = ""
	}
	s.mu.Unlock()
	if mode == Refuse || r.Context().Err() != nil {
		panic(http.ErrAbortHandler)
	}

	var answer any
	var err error
	switch {
	case role != nil && !slices.Contains(role[request.Resource], request.Verb):
		err = apierrors.NewForbidden(request.groupResource(), request.Name, fmt.Errorf("the role may not %s it", request.Verb))
	case newObject(request.key().resource) == nil:
		err = apierrors.NewNotFound(request.groupResource(), request.Name)
	case len(body) > 0 && !slices.Contains(contentTypes(request.Verb), r.Header.Get("Content-Type")):
		err = apierrors.NewGenericServerResponse(http.StatusUnsupportedMediaType, r.Method, request.groupResource(), "", "", 0, false)
	case intercept != nil:
		err = intercept(request)
	}
	if err == nil && request.Verb == "watch" {
		s.watch(w, r, request)
		return
	}
	if err == nil {
		s.set(func() { answer, err = s.carryOut(request) })
	}
	if mode == LoseReplies && r.Method != http.MethodGet {
		panic(http.ErrAbortHandler)
	}
	reply(w, answer, err)
}

func contentTypes(verb string) []string {
	if verb == "patch" {
		return []string{"application/merge-patch+json", "application/strategic-merge-patch+json"}
	}
	return []string{"application/json"}
}

func reply(w http.ResponseWriter, answer any, err error) {
	w.Header().Set("Content-Type", "application/json")
	if err != nil {
		status := statusOf(err)
		if status.Details != nil && status.Details.RetryAfterSeconds > 0 {
			w.Header().Set("Retry-After", fmt.Sprint(status.Details.RetryAfterSeconds))
		}
		w.WriteHeader(int(status.Code))
		answer = status
	}
	_ = json.NewEncoder(w).Encode(answer)
}

func statusOf(err error) metav1.Status {
	var known *apierrors.StatusError
	if !errors.As(err, &known) {
		known = apierrors.NewInternalError(err)
	}
	status := known.Status()
	status.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}
	return status
}
