package deployments

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

const chart = "helm/berth-ascend"

// release is what the chart renders, by object name.
type release struct {
	daemonSets map[string]appsv1.DaemonSet
	configMaps map[string]corev1.ConfigMap
	// roles has the ClusterRole under "", and the Roles under their namespaces.
	roles    map[string][]rbacv1.PolicyRule
	subjects []rbacv1.Subject
}

func needHelm(t *testing.T) {
	t.Helper()
	if _, err := exec.LookPath("helm"); err != nil {
		t.Skip("helm is not on the PATH")
	}
	// Go's test cache knows only of the files that this process opens.
	if err := os.CopyFS(t.TempDir(), os.DirFS(chart)); err != nil {
		t.Fatal(err)
	}
}

func helm(t *testing.T, args ...string) (stdout, stderr string, err error) {
	t.Helper()
	needHelm(t)
	var out, problems bytes.Buffer
	cmd := exec.CommandContext(t.Context(), "helm", args...)
	cmd.Stdout, cmd.Stderr = &out, &problems
	err = cmd.Run()
	return out.String(), problems.String(), err
}

func tempFile(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// render takes values as YAML, and fails on any field that Kubernetes lacks.
func render(t *testing.T, values string, args ...string) release {
	t.Helper()
	out, problems, err := helm(t, append([]string{"template", chart, "-n", "npus", "-f", tempFile(t, values)}, args...)...)
	if err != nil {
		t.Fatalf("helm template: %v\n%s", err, problems)
	}
	r := release{daemonSets: map[string]appsv1.DaemonSet{}, configMaps: map[string]corev1.ConfigMap{}, roles: map[string][]rbacv1.PolicyRule{}}
	for document := range strings.SplitSeq(out, "\n---\n") {
		var head metav1.PartialObjectMetadata
		if err := yaml.Unmarshal([]byte(document), &head); err != nil {
			t.Fatal(err)
		}
		switch head.Kind {
		case "DaemonSet":
			r.daemonSets[head.Name] = decode[appsv1.DaemonSet](t, document)
		case "ConfigMap":
			r.configMaps[head.Name] = decode[corev1.ConfigMap](t, document)
		case "Role", "ClusterRole":
			r.roles[head.Namespace] = decode[rbacv1.Role](t, document).Rules
		case "RoleBinding", "ClusterRoleBinding":
			r.subjects = append(r.subjects, decode[rbacv1.RoleBinding](t, document).Subjects...)
		case "ServiceAccount":
			decode[corev1.ServiceAccount](t, document)
		default:
			t.Fatalf("an object of unexpected kind:\n%s", document)
		}
	}
	return r
}

func decode[T any](t *testing.T, document string) (object T) {
	t.Helper()
	if err := yaml.UnmarshalStrict([]byte(document), &object); err != nil {
		t.Fatalf("%v in:\n%s", err, document)
	}
	return object
}

// pod is the pod of a pool, or with "" that of the other nodes.
func (r release) pod(t *testing.T, pool string) corev1.PodTemplateSpec {
	t.Helper()
	set, ok := r.daemonSets[strings.TrimSuffix("berth-ascend-"+pool, "-")]
	if !ok {
		t.Fatalf("no DaemonSet for the pool %q", pool)
	}
	return set.Spec.Template
}

// hostMounts maps paths in the container to the host's, with ":ro" if read-only.
func hostMounts(pod corev1.PodTemplateSpec) map[string]string {
	mounts := map[string]string{}
	for _, volume := range pod.Spec.Volumes {
		for _, mount := range pod.Spec.Containers[0].VolumeMounts {
			if volume.HostPath == nil || mount.Name != volume.Name {
				continue
			}
			mounts[mount.MountPath] = volume.HostPath.Path
			if mount.ReadOnly {
				mounts[mount.MountPath] += ":ro"
			}
		}
	}
	return mounts
}
