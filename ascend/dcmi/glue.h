#include "abi.h"

typedef struct { int count; int32_t at[4]; } ints;

// berth_call calls function with the integers of before, then first and second
// unless they are NULL, then the integers of after.
int berth_call(void *function, ints before, void *first, void *second, ints after);

// berth_dlopen returns a handle, or NULL and the loader's message in text.
void *berth_dlopen(const char *name, char *text, size_t size);
// berth_path returns the file that a handle was loaded from, or NULL.
const char *berth_path(void *handle);

// The callbacks have no argument of ours, so a process has one queue of each kind.
enum { CHIP_QUEUE, SWITCH_QUEUE };

// berth_claim empties a queue and returns a new descriptor that reads it, or a
// negated errno: EBUSY until berth_release.
int berth_claim(int queue);
void berth_release(int queue);
// berth_overflowed reports whether a chip's event was dropped since it last said so.
// It says so only once the queue is empty, or old events would undo the poll that follows.
int berth_overflowed(void);

int berth_subscribe_v1(void *function);
int berth_subscribe_v2(void *function);
int berth_subscribe_switch(void *function);
