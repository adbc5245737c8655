package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strconv"
	"time"

	"github.com/sirupsen/logrus"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/framework/outbox"
)

const requestTimeout = 10 * time.Second

// api makes requests of the core group. The objects are this package's own
// structs, with only the fields it uses: k8s.io/api would add megabytes to the
// binary and to its resident memory.
type api struct {
	rest    *rest.RESTClient
	log     logrus.FieldLogger
	trouble *trouble
}

func newAPI(server *rest.Config, log logrus.FieldLogger) (*api, error) {
	core, scheme := schema.GroupVersion{Version: "v1"}, runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, core)
	server.APIPath, server.GroupVersion = "/api", &core
	server.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	server.ContentType, server.AcceptContentTypes = runtime.ContentTypeJSON, runtime.ContentTypeJSON
	server.UserAgent = "ascend-device-plugin"
	server.WarningHandler = rest.NoWarnings{}
	// The outbox paces the background. A throttle here would only slow Allocate.
	server.QPS = -1
	client, err := rest.RESTClientFor(server)
	return &api{client, log, &trouble{log: log, away: map[string]bool{}, logged: map[string]int32{}}}, err
}

func (a *api) close() {
	if a.rest.Client != nil {
		utilnet.CloseIdleConnectionsFor(a.rest.Client.Transport)
	}
}

// target is an object, or without a name a collection.
type target struct{ resource, namespace, name string }

func (t target) of(request *rest.Request) *rest.Request {
	request = request.Resource(t.resource).NamespaceIfScoped(t.namespace, t.namespace != "")
	if t.name != "" {
		request = request.Name(t.name)
	}
	return request
}

func (t target) collection() target { return target{t.resource, t.namespace, ""} }

// get does not retry, since its callers have their own backoff.
func (a *api) get(t target) *rest.Request { return t.of(a.rest.Get()).MaxRetries(0) }

func (a *api) put(t target) *rest.Request   { return t.of(a.rest.Put()) }
func (a *api) post(t target) *rest.Request  { return t.collection().of(a.rest.Post()) }
func (a *api) patch(t target) *rest.Request { return t.of(a.rest.Patch(types.MergePatchType)) }

// call makes a request, with a body unless that is nil, and decodes the answer.
func call[T any](ctx context.Context, request *rest.Request, body any) (*T, error) {
	if body != nil {
		text, err := json.Marshal(body)
		if err != nil {
			return nil, err
		}
		request = request.Body(text)
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	result := request.Do(ctx)
	text, err := result.Raw()
	if err != nil {
		return nil, result.Error() // has the server's own explanation
	}
	answer := new(T)
	if err := json.Unmarshal(text, answer); err != nil {
		return nil, err
	}
	return answer, nil
}

// withJSON labels the body of a create or an update.
func withJSON(request *rest.Request) *rest.Request {
	return request.SetHeader("Content-Type", runtime.ContentTypeJSON)
}

// statusCode is 0 if the server did not answer.
func statusCode(err error) int32 {
	var status apierrors.APIStatus
	if errors.As(err, &status) {
		return status.Status().Code
	}
	return 0
}

// unreachable reports whether err is an outage, and not an answer.
func unreachable(err error) bool {
	code := statusCode(err)
	return err != nil && (code == 0 || code == http.StatusTooManyRequests || code >= http.StatusInternalServerError)
}

// forOutbox marks the errors that a quick retry would only repeat.
func forOutbox(err error) error {
	if unreachable(err) || apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsUnauthorized(err) {
		return err
	}
	return outbox.Permanent(err)
}

// older reports whether resource version a is known to come before b.
func older(a, b string) bool {
	x, errX := strconv.ParseUint(a, 10, 64)
	y, errY := strconv.ParseUint(b, 10, 64)
	return errX == nil && errY == nil && x < y
}

// meta is the metadata of an object that is only read or patched.
type meta struct {
	Name, Namespace, ResourceVersion string
	UID                              string
	Labels, Annotations              map[string]string
	CreationTimestamp                time.Time
	DeletionTimestamp                *time.Time
}

// configMap has every field, since an update replaces the whole object.
type configMap struct {
	metav1.TypeMeta
	Metadata   metav1.ObjectMeta `json:"metadata"`
	Immutable  *bool             `json:"immutable,omitempty"`
	Data       map[string]string `json:"data,omitempty"`
	BinaryData map[string][]byte `json:"binaryData,omitempty"`
}

func (c configMap) identity() (name, version string) {
	return c.Metadata.Name, c.Metadata.ResourceVersion
}
