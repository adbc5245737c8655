// Package dcmi is [ascend.Driver] on top of Huawei's libdcmi.so and
// liblingqu-dcmi.so, which it loads at run time and never unloads. It needs cgo,
// and none of Huawei's headers.
package dcmi
