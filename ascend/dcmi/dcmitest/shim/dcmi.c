// A stand-in for libdcmi.so. It lays out the server's answers as the driver
// would, and fills the fields that it has no value for with a pattern.
#include "wire.h"

#define FILL(pointer) memset(pointer, 0xAA, sizeof *(pointer))

typedef union { u32 size[100 / 4]; FIELD(32, name, char name[32]); FIELD(96, cores, u32 cores); } chip_info;
typedef union { u32 size[132 / 4]; chip_info head; } chip_info_v2;
typedef union { u32 size[64 / 4]; FIELD(16, address, u32 address[4]); } pcie_info_all;
typedef union { u64 size[32 / 8]; FIELD(0, memory_size, u64 memory_size); } hbm_info;
typedef union { u64 size[16 / 8]; FIELD(0, pid, int32_t pid); FIELD(8, usage, u64 usage); } proc_mem_info;
typedef union { u32 size[20 / 4]; FIELD(0, address, u8 address[16]); FIELD(16, type, u32 type); } ip_addr;
typedef union { u32 size[48 / 4]; FIELD(0, values, u32 values[6]); } spod_info;
typedef union { u64 size[24 / 8]; FIELD(0, eid, u8 eid[16]); FIELD(16, index, u32 index); } urma_eid_info;
typedef union { u32 size[52 / 4]; FIELD(0, id, u32 id); FIELD(16, vfg, u32 vfg); } create_vdev_out;

typedef union {
	u32 size[104 / 4];
	FIELD(0, id, u32 id);
	FIELD(4, vfg, u32 vfg);
	FIELD(8, name, char name[32]);
} create_vdev_res;

typedef union {
	u64 size[264 / 8];
	FIELD(0, id, u32 id);
	FIELD(8 + 0, name, char name[16]);
	FIELD(8 + 28, vfg, u32 vfg);
	FIELD(8 + 104, aic, float aic);
} vdev_query;

typedef union {
	u64 size[360 / 8];
	FIELD(0, count, u32 count);
	FIELD(4, ids, u32 ids[32]);
	FIELD(208, aic, float aic);
} soc_total_resource;

typedef union {
	u64 size[48 / 8];
	FIELD(0, flag, u64 flag);
	FIELD(8, id, u32 id);
	FIELD(12, severity, u8 severity);
	FIELD(13, node_type, u8 node_type);
} event_filter;

typedef union {
	u64 size[360 / 8];
	FIELD(0, type, u32 type);
	FIELD(8 + 0, id, u32 id);
	FIELD(8 + 4, device, u16 device);
	FIELD(8 + 6, node_type, u8 node_type);
	FIELD(8 + 10, severity, u8 severity);
	FIELD(8 + 11, assertion, u8 assertion);
} event;

// take_text copies the rest of the reply, one character to a word. Like the
// driver, it leaves out the NUL if the field is full.
static int take_text(char *field, size_t size) {
	size_t length = 0;
	while (length < size && more()) field[length++] = word();
	if (length < size) field[length] = 0;
	return length;
}

// take_list copies a count, and then as many values as there are and as fit.
static void take_list(int *count, u32 *list, u32 capacity) {
	*count = word();
	for (u32 i = 0; i < capacity && more(); i++) list[i] = word();
}

// V1, V2 and BOTH export a function on a chip. Its body sees symbol, and the
// chip as a and b: card and device, or logic ID and 0.
#define LIST(...) __VA_ARGS__
#define BODY(name, parameters) static int name##_body(const char *symbol, int a, int b LIST parameters)
#define EXPORT1(name, body, parameters, arguments) \
	int name(int card, int device LIST parameters) { return body##_body(#name, card, device LIST arguments); }
#define EXPORT2(name, body, parameters, arguments) \
	int name(int logic LIST parameters) { return body##_body(#name, logic, 0 LIST arguments); }
#define V1(v1, parameters, arguments) BODY(v1, parameters); EXPORT1(v1, v1, parameters, arguments) BODY(v1, parameters)
#define V2(v2, parameters, arguments) BODY(v2, parameters); EXPORT2(v2, v2, parameters, arguments) BODY(v2, parameters)
#define BOTH(v1, v2, parameters, arguments) \
	BODY(v1, parameters); EXPORT2(v2, v1, parameters, arguments) V1(v1, parameters, arguments)

// The bodies of the functions that return one word, or nothing.
#define WORD { ASK(symbol, a, b); *out = word(); return 0; }
#define NOTHING { ASK(symbol, a, b); return 0; }
#define BOTH_WORD(v1, v2) BOTH(v1, v2, (, u32 *out), (, out)) WORD

int dcmi_init(void) { ASK(__func__, 0); return 0; }
int dcmiv2_init(void) { ASK(__func__, 0); return 0; }

static int version(const char *symbol, char *buffer, u32 size) {
	if (size < 16) return BAD_PARAMETER;
	ASK(symbol, 0);
	take_text(buffer, size);
	return 0;
}
int dcmi_get_dcmi_version(char *buffer, u32 size) { return version(__func__, buffer, size); }
int dcmiv2_get_dcmi_version(char *buffer, u32 size) { return version(__func__, buffer, size); }

int dcmi_get_card_list(int *count, u32 *list, int capacity) { ASK(__func__, 0); take_list(count, list, capacity); return 0; }
int dcmiv2_get_device_list(u32 *list, int *count, int capacity) { ASK(__func__, 0); take_list(count, list, capacity); return 0; }
int dcmiv2_get_all_device_count(int *count) { ASK(__func__, 0); *count = word(); return 0; }
int dcmi_get_device_num_in_card(int card, int *count) { ASK(__func__, card); *count = word(); return 0; }
int dcmi_get_device_logic_id(int *logic, int card, int device) { ASK(__func__, card, device); *logic = word(); return 0; }
int dcmi_get_device_phyid_from_logicid(u32 logic, u32 *id) { ASK(__func__, logic); *id = word(); return 0; }
int dcmiv2_get_chip_phy_id_by_dev_id(u32 logic, u32 *id) { ASK(__func__, logic); *id = word(); return 0; }
int dcmi_set_multi_die_policy(u32 policy) { ASK(__func__, policy); return 0; }

int dcmi_get_topo_info_by_device_id(int card, int device, int peer_card, int peer_device, int *link) {
	ASK(__func__, card, device, peer_card, peer_device);
	*link = word();
	return 0;
}

int dcmiv2_get_topo_info_by_device_id(int logic, int peer, int *link) {
	ASK(__func__, logic, 0, peer);
	*link = word();
	return 0;
}

BOTH_WORD(dcmi_get_device_type, dcmiv2_get_device_type)
BOTH_WORD(dcmi_get_mainboard_id, dcmiv2_get_mainboard_id)
BOTH_WORD(dcmi_get_device_health, dcmiv2_get_device_health)
BOTH_WORD(dcmi_get_device_outband_channel_state, dcmiv2_get_device_outband_channel_state)
BOTH_WORD(dcmi_get_device_boot_status, dcmiv2_get_device_boot_status)
V1(dcmi_get_netdev_brother_device, (, u32 *out), (, out)) WORD
V1(dcmi_get_device_share_enable, (, u32 *out), (, out)) WORD
V2(dcmiv2_get_urma_device_cnt, (, u32 *out), (, out)) WORD
BOTH(dcmi_pre_reset_soc, dcmiv2_pre_reset_device, (), ()) NOTHING
V1(dcmi_set_device_pre_reset, (), ()) NOTHING
BOTH(dcmi_rescan_soc, dcmiv2_rescan_device, (), ()) NOTHING
BOTH(dcmi_set_device_reset, dcmiv2_reset_device, (, u32 channel), (, channel)) { ASK(symbol, a, b, channel); return 0; }
V1(dcmi_set_destroy_vdevice, (, u32 id), (, id)) { ASK(symbol, a, b, id); return 0; }

V1(dcmi_get_device_chip_info, (, chip_info *info), (, info)) {
	ASK(symbol, a, b);
	FILL(info);
	info->cores = word();
	take_text(info->name, sizeof info->name);
	return 0;
}

BOTH(dcmi_get_device_chip_info_v2, dcmiv2_get_device_chip_info, (, chip_info_v2 *info), (, info)) {
	FILL(info);
	return dcmi_get_device_chip_info_body(symbol, a, b, &info->head);
}

V1(dcmi_get_product_type, (, char *buffer, int size), (, buffer, size)) {
	if (size < 32) return BAD_PARAMETER;
	ASK(symbol, a, b);
	take_text(buffer, size);
	return 0;
}

BOTH(dcmi_get_device_board_info, dcmiv2_get_device_board_info, (, u32 *info), (, info)) {
	ASK(symbol, a, b);
	for (int i = 0; i < 4; i++) info[i] = word();
	return 0;
}

BOTH(dcmi_get_device_die_v2, dcmiv2_get_device_die_id, (, u32 type, u32 *die), (, type, die)) {
	ASK(symbol, a, b, type);
	for (int i = 0; i < 5; i++) die[i] = word();
	return 0;
}

BOTH(dcmi_get_device_errorcode_v2, dcmiv2_get_device_error_code_list, (, int *count, u32 *codes, u32 capacity), (, count, codes, capacity)) {
	ASK(symbol, a, b, capacity);
	take_list(count, codes, capacity);
	return 0;
}

BOTH(dcmi_get_device_ip, dcmiv2_get_device_ip, (, u32 type, int port, ip_addr *ip, ip_addr *mask), (, type, port, ip, mask)) {
	if (type != 1 || port != 0) return BAD_PARAMETER;
	ASK(symbol, a, b, ip->type);
	FILL(mask);
	take_text((char *)ip->address, sizeof ip->address);
	return 0;
}

BOTH(dcmi_get_device_hbm_info, dcmiv2_get_device_hbm_info, (, hbm_info *info), (, info)) {
	ASK(symbol, a, b);
	FILL(info);
	info->memory_size = wide();
	return 0;
}

BOTH(dcmi_get_device_resource_info, dcmiv2_get_device_proc_mem_info, (, proc_mem_info *list, int *count), (, list, count)) {
	ASK(symbol, a, b);
	for (*count = word(); more(); list++) {
		FILL(list);
		list->pid = word();
		list->usage = wide();
	}
	return 0;
}

BOTH(dcmi_get_device_pcie_info_v2, dcmiv2_get_device_pcie_info, (, pcie_info_all *info), (, info)) {
	ASK(symbol, a, b);
	FILL(info);
	for (int i = 0; i < 4; i++) info->address[i] = word();
	return 0;
}

BOTH(dcmi_get_affinity_cpu_info_by_device_id, dcmiv2_get_affinity_cpu_info_by_dev_id, (, char *buffer, int *length), (, buffer, length)) {
	ASK(symbol, a, b);
	*length = take_text(buffer, 4096);
	return 0;
}

BOTH(dcmi_get_device_info, dcmiv2_get_device_info, (, u32 major, u32 minor, void *buffer, u32 *size), (, major, minor, buffer, size)) {
	if (major == 12 && minor == 1 && *size == sizeof(spod_info)) {
		spod_info *pod = buffer;
		ASK(symbol, a, b, major, minor);
		FILL(pod);
		for (int i = 0; i < 6; i++) pod->values[i] = word();
	} else if (major == 52 && minor == 1 && *size == sizeof(soc_total_resource)) {
		soc_total_resource *total = buffer;
		ASK(symbol, a, b, major, minor);
		FILL(total);
		total->aic = word();
		total->count = word();
		for (int i = 0; i < 32 && more(); i++) total->ids[i] = word();
	} else if (major == 52 && minor == 0 && *size == sizeof(vdev_query)) {
		vdev_query *query = buffer;
		ASK(symbol, a, b, major, minor, query->id);
		FILL(query);
		query->vfg = word();
		query->aic = word();
		take_text(query->name, sizeof query->name);
	} else {
		return BAD_PARAMETER;
	}
	return 0;
}

V1(dcmi_create_vdevice, (, create_vdev_res *wanted, create_vdev_out *out), (, wanted, out)) {
	if (wanted->id != 0xFFFFFFFF || wanted->vfg != 0xFFFFFFFF) return BAD_PARAMETER;
	struct request request = REQUEST(symbol, a, b);
	memcpy(request.text, wanted->name, sizeof request.text);
	int status = exchange(&connection, request);
	FILL(out);
	out->id = word();
	out->vfg = word();
	return status;
}

V2(dcmiv2_get_eid_list_by_urma_dev_index, (, u32 index, urma_eid_info *list, u32 *count), (, index, list, count)) {
	u32 capacity = *count;
	if (index >= 32 || capacity > 32) return BAD_PARAMETER;
	ASK(symbol, a, b, index);
	*count = word();
	for (u32 i = 0; i < capacity && more(); i++) {
		FILL(&list[i]);
		take_text((char *)list[i].eid, sizeof list[i].eid);
		list[i].index = i;
	}
	return 0;
}

static event_filter filter;
static void (*callback)(event *);

static void deliver(void) {
	static event e;
	FILL(&e);
	e.type = 0;
	e.id = word();
	e.device = word();
	e.severity = word();
	e.assertion = word();
	if ((filter.flag & 1 && e.id != filter.id) || (filter.flag & 2 && e.severity < filter.severity) ||
	    (filter.flag & 4 && e.node_type != filter.node_type)) return;
	callback(&e);
	FILL(&e); // whoever kept the pointer reads rubbish
}

BOTH(dcmi_subscribe_fault_event, dcmiv2_subscribe_fault_event, (, event_filter wanted, void (*handler)(event *)), (, wanted, handler)) {
	if (events >= 0) return IN_USE;
	if (wanted.flag > 7 || handler == NULL) return BAD_PARAMETER;
	filter = wanted;
	callback = handler;
	return subscribe(REQUEST(symbol, a, b));
}
