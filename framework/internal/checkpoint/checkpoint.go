// Package checkpoint describes the file in which the kubelet stores device
// allocations.
package checkpoint

// Name is the name of the file in the plugin folder.
const Name = "kubelet_internal_checkpoint"

// File is the content of the file, as JSON.
type File struct {
	Data     *Data
	Checksum uint64
}

// Data is the part of the file that the checksum covers.
type Data struct {
	PodDeviceEntries  []Entry
	RegisteredDevices map[string][]string // the healthy IDs of each resource
}

// Entry is what one container holds of one resource.
type Entry struct {
	PodUID        string
	ContainerName string
	ResourceName  string
	DeviceIDs     map[int64][]string // by NUMA node, or -1 for none
	AllocResp     []byte             // a ContainerAllocateResponse in protobuf
}
