// A stand-in for liblingqu-dcmi.so.
#include "wire.h"

enum { NOT_INITIALISED = -8009, TOO_MANY_SUBSCRIPTIONS = -8014, BAD_FILTER = -8015, INITIALISED = -8017 };

typedef union {
	u32 size[20 / 4];
	FIELD(0, flag, u32 flag);
	FIELD(4, type, u32 type);
	FIELD(8, id, u32 id);
	FIELD(12, severity, u8 severity);
	FIELD(16, chip, u32 chip);
} lq_filter;

typedef union {
	u64 size[112 / 8];
	FIELD(0, type, u32 type);
	FIELD(4, subtype, u32 subtype);
	FIELD(8, peer_device, u16 peer_device);
	FIELD(10, peer_port, u16 peer_port);
	FIELD(12, chip, u16 chip);
	FIELD(14, port, u16 port);
	FIELD(16, severity, u8 severity);
	FIELD(17, assertion, u8 assertion);
	FIELD(32, raised, u64 raised);
} lq_event;

static int initialised;
static lq_filter filter;
static void (*callback)(lq_event *);

static void take_event(lq_event *event) {
	memset(event, 0xAA, sizeof *event);
	event->type = word();
	event->subtype = word();
	event->peer_device = word();
	event->peer_port = word();
	event->chip = word();
	event->port = word();
	event->severity = word();
	event->assertion = word();
	event->raised = wide();
}

static void deliver(void) {
	static lq_event event;
	take_event(&event);
	if ((filter.flag & 1 && event.type != filter.type) || (filter.flag & 2 && event.subtype != filter.id) ||
	    (filter.flag & 4 && event.severity < filter.severity) || (filter.flag & 8 && event.chip != filter.chip)) return;
	callback(&event);
	memset(&event, 0xAA, sizeof event);
}

int lq_dcmi_init(void) {
	if (initialised) return INITIALISED;
	ASK(__func__, 0);
	initialised = 1;
	return 0;
}

int lq_dcmi_subscribe_fault_event(lq_filter wanted, void (*handler)(lq_event *)) {
	if (!initialised) return NOT_INITIALISED;
	if (events >= 0) return TOO_MANY_SUBSCRIPTIONS;
	if (wanted.flag > 15 || handler == NULL) return BAD_FILTER;
	filter = wanted;
	callback = handler;
	return subscribe(REQUEST(__func__, 0));
}

int lq_dcmi_get_fault_info(u32 capacity, u32 *count, lq_event *list) {
	if (!initialised) return NOT_INITIALISED;
	if (capacity < 1 || capacity > 65535) return BAD_PARAMETER;
	ASK(__func__, capacity);
	*count = word();
	for (u32 i = 0; i < capacity && more(); i++) take_event(&list[i]);
	return 0;
}
