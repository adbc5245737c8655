package bench

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/yaml"

	"github.com/berth/berth/test/apitest"
)

const (
	// labKubeconfig exists only on a lab's node, so no other cluster is ever loaded.
	labKubeconfig = "/run/lab/home/conf/admin.kubeconfig"
	configMaps    = "/api/v1/namespaces/kube-system/configmaps"
)

type role int

const (
	chartRole role = iota
	// narrowRole is MindCluster's least, which forbids watching nodes and ConfigMaps.
	narrowRole
)

func (r role) String() string { return []string{"chart's role", "narrow role"}[r] }

// apiServer is the lab's, or a stand-in.
type apiServer struct {
	part
	url   string
	ca    []byte
	admin *http.Client
	// handler serves a request with the credentials that it carries.
	handler http.Handler
	tokens  [2]string
}

func uniqueName() string { return "bench-" + strings.ToLower(rand.Text()[:10]) }

// serve serves TLS and HTTP/2 on loopback, and returns the certificate too.
func (p part) serve(handler http.Handler) (*httptest.Server, []byte) {
	server := httptest.NewUnstartedServer(handler)
	server.EnableHTTP2, server.Config.ErrorLog = true, log.New(io.Discard, "", 0)
	server.StartTLS()
	p.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	return server, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
}

func (p part) fakeAPI() *apiServer {
	handler := apitest.New()
	server, ca := p.serve(handler)
	return &apiServer{part: p, url: server.URL, ca: ca, admin: server.Client(), handler: handler}
}

// labAPI is nil outside a lab, and the table then shows the rows as skipped.
func (p part) labAPI(rows string) *apiServer {
	if _, err := os.Stat(labKubeconfig); err != nil {
		p.targets.set(rows, "", "", "", "needs test/bench/lab.sh", "skipped")
		return nil
	}
	config, err := clientcmd.BuildConfigFromFlags("", labKubeconfig)
	p.must(err)
	a := &apiServer{part: p, url: config.Host}
	a.ca, err = os.ReadFile(config.CAFile)
	p.must(err)
	a.admin, err = rest.HTTPClientFor(config)
	p.must(err)
	anonymous, err := rest.TransportFor(rest.AnonymousClientConfig(config))
	p.must(err)
	upstream, err := url.Parse(a.url)
	p.must(err)
	a.handler = &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(upstream) }, Transport: anonymous, ErrorLog: log.New(io.Discard, "", 0),
		// A server that is down gives no answer, not even an error.
		ErrorHandler: func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) },
	}

	var narrow []rbacv1.PolicyRule
	for resource, verbs := range apitest.NarrowRole() {
		narrow = append(narrow, rbacv1.PolicyRule{APIGroups: []string{""}, Resources: []string{resource}, Verbs: verbs})
	}
	a.tokens[chartRole] = a.account(p.chartRules())
	a.tokens[narrowRole] = a.account(map[string][]rbacv1.PolicyRule{"ClusterRole": narrow})
	return a
}

// chartRules are by the kind of role.
func (p part) chartRules() map[string][]rbacv1.PolicyRule {
	manifest, err := os.ReadFile("../../deployments/manifests/berth-ascend.yaml")
	p.must(err)
	rules := map[string][]rbacv1.PolicyRule{}
	for document := range bytes.SplitSeq(manifest, []byte("\n---\n")) {
		var object rbacv1.Role
		if p.must(yaml.Unmarshal(document, &object)); object.Rules != nil {
			rules[object.Kind] = object.Rules
		}
	}
	return rules
}

// account makes a service account with roles of the given kinds, and returns its token.
func (a *apiServer) account(rules map[string][]rbacv1.PolicyRule) string {
	const accounts = "/api/v1/namespaces/kube-system/serviceaccounts"
	meta := metav1.ObjectMeta{Name: uniqueName()}
	a.create(accounts, meta.Name, corev1.ServiceAccount{ObjectMeta: meta})
	for kind, rules := range rules {
		path := "/apis/rbac.authorization.k8s.io/v1/" + map[string]string{"ClusterRole": "clusterrole", "Role": "namespaces/kube-system/role"}[kind]
		a.create(path+"s", meta.Name, rbacv1.Role{ObjectMeta: meta, Rules: rules})
		a.create(path+"bindings", meta.Name, rbacv1.RoleBinding{
			ObjectMeta: meta, RoleRef: rbacv1.RoleRef{Kind: kind, Name: meta.Name},
			Subjects: []rbacv1.Subject{{Kind: "ServiceAccount", Namespace: "kube-system", Name: meta.Name}},
		})
	}
	var request struct{ Status struct{ Token string } }
	a.must(json.Unmarshal(a.send(http.MethodPost, accounts+"/"+meta.Name+"/token", struct{}{}), &request))
	return request.Status.Token
}

// open makes a request. A nil body is none.
func (a *apiServer) open(ctx context.Context, client *http.Client, method, path string, body any) (io.ReadCloser, error) {
	var text []byte
	if body != nil {
		var err error
		if text, err = json.Marshal(body); err != nil {
			return nil, err
		}
	}
	request, err := http.NewRequestWithContext(ctx, method, a.url+path, bytes.NewReader(text))
	if err != nil {
		return nil, err
	}
	if request.Header.Set("Content-Type", "application/json"); method == http.MethodPatch {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode >= http.StatusMultipleChoices {
		defer response.Body.Close()
		text, _ = io.ReadAll(response.Body)
		return nil, fmt.Errorf("%s %s: %s", method, path, text)
	}
	return response.Body, nil
}

func (a *apiServer) try(client *http.Client, method, path string, body any) ([]byte, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	answer, err := a.open(ctx, client, method, path, body)
	if err != nil {
		return nil, err
	}
	defer answer.Close()
	return io.ReadAll(answer)
}

func (a *apiServer) send(method, path string, body any) []byte {
	a.Helper()
	answer, err := a.try(a.admin, method, path, body)
	a.must(err)
	return answer
}

// create makes an object that lasts until the part ends.
func (a *apiServer) create(collection, name string, object any) []byte {
	a.Helper()
	a.removeLater(collection + "/" + name)
	return a.send(http.MethodPost, collection, object)
}

func (a *apiServer) removeLater(path string) {
	a.Cleanup(func() { _, _ = a.try(a.admin, http.MethodDelete, path, nil) }) // It may be gone already.
}

// lab runs a command of the lab's script.
func (p part) lab(command string) {
	script := exec.CommandContext(p.ctx(), "../lab/cluster.sh", command)
	home, err := os.Readlink("/run/lab/home")
	p.must(err)
	script.Env = append(os.Environ(), "LAB_DIR="+home)
	if output, err := script.CombinedOutput(); err != nil {
		p.Fatalf("%s: %v\n%s", command, err, output)
	}
}

// join makes the node's object, the plugin's own pod and its kubeconfig.
func (n *node) join(as role, tapped bool) {
	n.api.create("/api/v1/nodes", n.name, corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: n.name},
		Status:     corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: "192.0.2.1"}}},
	})
	n.api.create(pods, n.name, corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: n.name},
		Spec:       corev1.PodSpec{NodeName: n.name, TerminationGracePeriodSeconds: new(int64(0)), Containers: []corev1.Container{{Name: "main", Image: "none"}}},
	})
	n.api.removeLater(configMaps + "/" + n.deviceInfo())
	address, ca := n.api.url, n.api.ca
	if tapped {
		var server *httptest.Server
		n.tap = &tap{next: n.api.handler}
		server, ca = n.serve(n.tap)
		address = server.URL
	}
	n.write("ca.crt", string(ca))
	n.write("kubeconfig", fmt.Sprintf(`{"apiVersion": "v1", "kind": "Config", "current-context": "c",
		"contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}], "users": [{"name": "u", "user": {"token": %q}}],
		"clusters": [{"name": "c", "cluster": {"server": %q, "certificate-authority": "ca.crt"}}]}`, n.api.tokens[as], address))
	n.kubeconfig = n.path("kubeconfig")
}

func (n *node) deviceInfo() string { return "mindx-dl-deviceinfo-" + n.name }

// tap records the requests of one node.
type tap struct {
	next http.Handler
	mu   sync.Mutex
	seen []request
}

type request struct {
	at           time.Time
	method, path string
	// status is 0 without an answer.
	status int
}

func (r request) accepted() bool { return r.status/100 == 2 }

func (r request) writes(resource string) bool {
	return r.method != http.MethodGet && strings.Contains(r.path, "/"+resource)
}

func (r request) publishes() bool { return r.writes("configmaps") && r.accepted() }

func (t *tap) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	t.mu.Lock()
	index := len(t.seen)
	t.seen = append(t.seen, request{at: time.Now(), method: r.Method, path: r.URL.Path})
	t.mu.Unlock()
	t.next.ServeHTTP(tappedWriter{w, t, index}, r)
}

type tappedWriter struct {
	http.ResponseWriter
	tap   *tap
	index int
}

func (w tappedWriter) WriteHeader(status int) {
	w.tap.mu.Lock()
	w.tap.seen[w.index].status = status
	w.tap.mu.Unlock()
	w.ResponseWriter.WriteHeader(status)
}

func (w tappedWriter) Flush() { _ = http.NewResponseController(w.ResponseWriter).Flush() }

// since returns the requests from a time on that match. A nil match takes all.
func (t *tap) since(from time.Time, match func(request) bool) []request {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(t.seen), func(r request) bool { return r.at.Before(from) || match != nil && !match(r) })
}

func (n *node) awaitPublished(since time.Time) {
	n.await("a write of "+n.deviceInfo(), func() bool { return len(n.tap.since(since, request.publishes)) > 0 })
}
