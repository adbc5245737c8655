// The parts of the DCMI ABI that we use. Layouts are the same on amd64 and arm64.
#include <stddef.h>
#include <stdint.h>

#define SIZE(type, size) _Static_assert(sizeof(type) == size, "size of " #type)
#define AT(type, field, offset) _Static_assert(offsetof(type, field) == offset, "offset of " #type "." #field)

// The older call fills only the first 100 bytes.
typedef struct { char kind[32], name[32], version[32]; uint32_t cores; char npu_name[32]; } chip_info;
SIZE(chip_info, 132); AT(chip_info, name, 32); AT(chip_info, cores, 96);

typedef struct { uint32_t board, pcb, bom, slot; } board_info;
SIZE(board_info, 16);

typedef struct {
	uint32_t vendor, subvendor, product, subproduct;
	int32_t domain;
	uint32_t bus, device, function;
	uint8_t reserved[32];
} pcie_info;
SIZE(pcie_info, 64); AT(pcie_info, domain, 16); AT(pcie_info, function, 28);

typedef struct { uint64_t size; uint32_t frequency; uint64_t used; int32_t temperature; uint32_t load; } hbm_info;
SIZE(hbm_info, 32);

typedef struct { int32_t pid; uint64_t memory; } process_info;
SIZE(process_info, 16); AT(process_info, memory, 8);

typedef struct { uint8_t bytes[16]; uint32_t kind; } ip_address;
SIZE(ip_address, 20); AT(ip_address, kind, 16);

typedef struct { uint32_t device, size, id, server, rack, kind, reserved[6]; } super_pod_info;
SIZE(super_pod_info, 48); AT(super_pod_info, kind, 20);

typedef struct { _Alignas(8) uint8_t eid[16]; uint32_t index; } eid_info;
SIZE(eid_info, 24);

typedef struct { uint32_t id, group; char template_name[32]; uint8_t reserved[64]; } vnpu_request;
SIZE(vnpu_request, 104); AT(vnpu_request, template_name, 8);

typedef struct { uint32_t id, bus, device, function, group; uint8_t reserved[32]; } vnpu_created;
SIZE(vnpu_created, 52); AT(vnpu_created, group, 16);

// The base, computing and media resources, of which we read the AI cores alone.
typedef struct { uint64_t base[8]; float cores; uint8_t computing[92], media[56]; } resources;
SIZE(resources, 216); AT(resources, cores, 64);

typedef struct {
	uint32_t id, padding;
	char template_name[16];
	uint32_t status, in_use, function, group;
	uint64_t container;
	resources share;
} vnpu_info;
SIZE(vnpu_info, 264); AT(vnpu_info, template_name, 8); AT(vnpu_info, group, 36); AT(vnpu_info, share, 48);

typedef struct { uint32_t count, ids[32], groups, group_bitmap; resources total; } partition_info;
SIZE(partition_info, 360); AT(partition_info, ids, 4); AT(partition_info, total, 144);

typedef struct { uint64_t flags; uint32_t code; uint8_t severity, node_type, reserved[32]; } chip_filter;
SIZE(chip_filter, 48);

// The head of a chip's fault event, which is all that is queued.
typedef struct { uint32_t code; uint16_t logic; uint8_t node[4], severity, assertion; int32_t serial; } chip_fault;
SIZE(chip_fault, 16); AT(chip_fault, logic, 4); AT(chip_fault, severity, 10); AT(chip_fault, assertion, 11);

typedef struct { uint32_t kind; _Alignas(8) chip_fault fault; uint8_t rest[336]; } chip_event;
SIZE(chip_event, 360); AT(chip_event, fault, 8);

typedef struct { uint32_t flags, kind, id; uint8_t severity; uint32_t chip; } switch_filter;
SIZE(switch_filter, 20);

// The head of a switch's event, likewise.
typedef struct {
	uint32_t kind, subkind;
	uint16_t peer_device, peer_port, chip, port;
	uint8_t severity, assertion, reserved[6];
	uint32_t serials[2];
	uint64_t raised_ms;
} switch_fault;
SIZE(switch_fault, 40); AT(switch_fault, port, 14); AT(switch_fault, severity, 16); AT(switch_fault, raised_ms, 32);

typedef struct { switch_fault fault; uint8_t rest[72]; } switch_event;
SIZE(switch_event, 112);
