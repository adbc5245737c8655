// Package softshare keeps the files through which pods share a chip by quota: a
// limits file for each pod, and a shared-memory file for each chip.
package softshare

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/berth/berth/vendors/ascend/internal/cluster"
)

// Whole is the quota of a whole chip, and so the number of its kubelet IDs.
const Whole = 100

const annotationPrefix = "huawei.com/scheduler.softShareDev."

var jobFolder = regexp.MustCompile(`^[a-z0-9-]+\.[A-Za-z0-9][A-Za-z0-9._-]*$`)

// Limits are a pod's share of a chip.
type Limits struct {
	// Cores is a percentage.
	Cores int
	// Memory is in MB.
	Memory uint64
	// policy is 0 for the runtime's default.
	policy int
	// job is the folder that the pods of a job have in common.
	job string
}

// LimitsOf reads a pod's limits. The error is for the pod's owner.
func LimitsOf(pod cluster.Pod) (Limits, error) {
	cores, err := quota(pod, "aicoreQuota", Whole)
	if err != nil {
		return Limits{}, err
	}
	memory, err := quota(pod, "hbmQuota", 1<<31)
	if err != nil {
		return Limits{}, err
	}
	job, err := jobOf(pod)
	policy := map[string]int{"fixed-share": 1, "elastic": 2, "best-effort": 3}[pod.Annotations[annotationPrefix+"policy"]]
	return Limits{Cores: int(cores), Memory: memory, policy: policy, job: job}, err
}

func quota(pod cluster.Pod, name string, most uint64) (uint64, error) {
	text := pod.Annotations[annotationPrefix+name]
	value, err := strconv.ParseUint(strings.TrimSpace(text), 10, 64)
	if err != nil || value < 1 || value > most {
		return 0, fmt.Errorf("annotation %s is %.32q, but must be a whole number from 1 to %d", annotationPrefix+name, text, most)
	}
	return value, nil
}

func jobOf(pod cluster.Pod) (string, error) {
	labels := []string{"volcano.sh/job-name", "training.kubeflow.org/job-name", "deploy-name"}
	for _, label := range labels {
		if name := pod.Labels[label]; name != "" {
			job := pod.Namespace + "." + name
			if len(pod.Namespace) > 63 || len(name) > 63 || !jobFolder.MatchString(job) {
				return "", fmt.Errorf("label %s is %.64q, which cannot name a folder", label, name)
			}
			return job, nil
		}
	}
	return "", fmt.Errorf("a pod that shares a chip needs one of the labels %s", strings.Join(labels, ", "))
}
