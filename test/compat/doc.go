// Package compat holds Berth to its promises. It has only tests.
//
// testdata/api.txt lists the exported Go API, and testdata/names.txt the commands,
// flags, metrics and chart values. No line of either may go or change. This adds
// the lines of what is new, and removes none:
//
//	go test ./test/compat -update
package compat
