//go:build cgo

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "glue.h"

#define BAD_PARAMETER (-8001)
#define I int32_t
#define LIST(...) __VA_ARGS__

// CALL casts function to the exact type: before's integers, then the given types.
#define CALL(types, ...) \
	switch (before.count) { \
	case 0: return ((int (*)(LIST types))function)(__VA_ARGS__); \
	case 1: return ((int (*)(I, LIST types))function)(b[0], __VA_ARGS__); \
	case 2: return ((int (*)(I, I, LIST types))function)(b[0], b[1], __VA_ARGS__); \
	case 3: return ((int (*)(I, I, I, LIST types))function)(b[0], b[1], b[2], __VA_ARGS__); \
	case 4: return ((int (*)(I, I, I, I, LIST types))function)(b[0], b[1], b[2], b[3], __VA_ARGS__); \
	}

int berth_call(void *function, ints before, void *first, void *second, ints after) {
	const I *b = before.at, *a = after.at;
	int pointers = (first != NULL) + (second != NULL);
	if (pointers == 0 && after.count == 0) {
		if (before.count-- == 0) return ((int (*)(void))function)();
		CALL((I), b[before.count])
	}
	if (pointers == 1 && after.count == 0) CALL((void *), first)
	if (pointers == 1 && after.count == 1) CALL((void *, I), first, a[0])
	if (pointers == 1 && after.count == 2) CALL((void *, I, I), first, a[0], a[1])
	if (pointers == 2 && after.count == 0) CALL((void *, void *), first, second)
	if (pointers == 2 && after.count == 1) CALL((void *, void *, I), first, second, a[0])
	return BAD_PARAMETER;
}

// dlerror belongs to the thread, so it has to be read before returning to Go.
void *berth_dlopen(const char *name, char *text, size_t size) {
	void *handle = dlopen(name, RTLD_LAZY | RTLD_GLOBAL);
	if (handle == NULL) snprintf(text, size, "%s", dlerror());
	return handle;
}

const char *berth_path(void *handle) {
	struct link_map *map;
	return dlinfo(handle, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : NULL;
}

// A queue's pipe is never closed: the driver cannot be told to stop calling
// back, and must not write to a descriptor that has been reused.
static struct { atomic_int claimed; int open, pipe[2]; } queues[2];
static atomic_int overflowed;

int berth_claim(int queue) {
	if (atomic_exchange(&queues[queue].claimed, 1)) return -EBUSY;
	int fd = -1, *ends = queues[queue].pipe;
	if (queues[queue].open || pipe2(ends, O_NONBLOCK | O_CLOEXEC) == 0) {
		queues[queue].open = 1;
		char stale[80 * 16]; // whole records of either kind
		while (read(ends[0], stale, sizeof stale) > 0) {}
		fd = fcntl(ends[0], F_DUPFD_CLOEXEC, 0);
	}
	if (fd < 0) {
		fd = -errno;
		berth_release(queue);
	}
	return fd;
}

void berth_release(int queue) { atomic_store(&queues[queue].claimed, 0); }

int berth_overflowed(void) {
	int waiting = 0;
	if (!atomic_load(&overflowed)) return 0;
	ioctl(queues[CHIP_QUEUE].pipe[0], FIONREAD, &waiting);
	return waiting == 0 && atomic_exchange(&overflowed, 0);
}

// enqueue runs on the driver's threads. It never blocks, and a record this
// small is written whole or not at all.
static int enqueue(int queue, const void *record, size_t size) {
	int saved = errno, ok = write(queues[queue].pipe[1], record, size) > 0;
	errno = saved;
	return ok;
}

static void on_chip_event(chip_event *event) {
	if (event == NULL || event->kind != 0 || enqueue(CHIP_QUEUE, &event->fault, sizeof event->fault)) return;
	atomic_store(&overflowed, 1);
	// The reader may have emptied the pipe meanwhile. Wake it to see the flag.
	enqueue(CHIP_QUEUE, &(chip_fault){0}, sizeof(chip_fault));
}

static void on_switch_event(switch_event *event) {
	if (event != NULL) enqueue(SWITCH_QUEUE, &event->fault, sizeof event->fault);
}

// The filters go by value. A pointer in their place works on arm64 only.

int berth_subscribe_v1(void *function) {
	return ((int (*)(I, I, chip_filter, void (*)(chip_event *)))function)(-1, -1, (chip_filter){0}, on_chip_event);
}

int berth_subscribe_v2(void *function) {
	return ((int (*)(I, chip_filter, void (*)(chip_event *)))function)(-1, (chip_filter){0}, on_chip_event);
}

int berth_subscribe_switch(void *function) {
	return ((int (*)(switch_filter, void (*)(switch_event *)))function)((switch_filter){0}, on_switch_event);
}
