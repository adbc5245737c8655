// Package deployments has no code. Its tests check the Helm chart and the
// manifests beside it, and need helm on the PATH.
package deployments
