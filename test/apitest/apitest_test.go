package apitest_test

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/test/apitest"
)

const configMaps = "/api/v1/namespaces/ns/configmaps"

func open(t *testing.T, method, url, body string) (code int, answer io.Reader) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	request, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader(body))
	if err != nil {
		t.Fatal(err)
	}
	request.Header.Set("Content-Type", "application/json")
	if method == http.MethodPatch {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { response.Body.Close() })
	return response.StatusCode, response.Body
}

func expect(t *testing.T, method, url, body string, wantCode int, wantText string) {
	t.Helper()
	code, answer := open(t, method, url, body)
	if text, _ := io.ReadAll(answer); code != wantCode || !strings.Contains(string(text), wantText) {
		t.Errorf("%s %s %s: %d %s; want %d with %s", method, url, body, code, text, wantCode, wantText)
	}
}

func configMap(name, value string) *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name}, Data: map[string]string{"k": value}}
}

func TestServerGuardsWrites(t *testing.T) {
	s := apitest.Start(t)
	s.Put(configMap("a", "1"))
	url := s.URL + configMaps
	expect(t, "POST", url, `{"metadata":{"name":"a"}}`, 409, "AlreadyExists")
	expect(t, "PUT", url+"/a", `{"metadata":{"name":"a","resourceVersion":"9"}}`, 409, "Conflict")
	expect(t, "PUT", url+"/b", `{"metadata":{"name":"b"}}`, 404, "NotFound")
	expect(t, "PATCH", url+"/a", `{"metadata":{"uid":"other"}}`, 422, "metadata.uid")
	expect(t, "PATCH", url+"/a", `{"metadata":{"labels":{"l":"not valid"}}}`, 422, "metadata.labels")
	expect(t, "PATCH", url+"/a", `{"data":{"k":null,"j":"2"}}`, 200, `"data":{"j":"2"}`)
	s.SetRole(apitest.NarrowRole())
	expect(t, "GET", url, "", 403, "Forbidden")
	if count := s.Count("patch", "configmaps"); count != 3 {
		t.Errorf("counted %d patches, want 3", count)
	}
}

func TestEdgeAnswersFromItsCacheOfflineAndCatchesUp(t *testing.T) {
	s := apitest.Start(t)
	s.Put(configMap("listed", "1"))
	edge := apitest.NewEdge(s.URL, http.DefaultTransport)
	url, _ := apitest.Serve(t, edge)
	url += configMaps
	expect(t, "GET", url, "", 200, "listed")
	expect(t, "POST", url, `{"metadata":{"name":"got"},"data":{"k":"1"}}`, 200, "got")
	expect(t, "GET", url+"/got", "", 200, `"k":"1"`)

	edge.SetOnline(false)
	s.Put(configMap("got", "2"))
	expect(t, "GET", url+"/got", "", 200, `"k":"1"`)
	expect(t, "GET", url+"/listed", "", 404, "NotFound")
	expect(t, "GET", url+"?fieldSelector=metadata.name=listed", "", 200, `"items":[]`)
	expect(t, "PATCH", url+"/got", "{}", 500, "offline")
	_, stream := open(t, "GET", url+"?watch=true&fieldSelector=metadata.name=got", "")
	s.Put(configMap("got", "3"))

	edge.SetOnline(true)
	events := json.NewDecoder(stream)
	for _, want := range []string{"MODIFIED 3", "DELETED 3"} {
		var event struct {
			Type   string
			Object corev1.ConfigMap
		}
		if err := events.Decode(&event); err != nil || event.Type+" "+event.Object.Data["k"] != want {
			t.Fatalf("got %v, %v; want %s", event, err, want)
		}
		s.Delete(configMap("got", ""))
	}
}
