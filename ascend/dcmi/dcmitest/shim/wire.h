// The connection to the Go server, shared by both libraries. A request is one
// fixed record. A reply is 32-bit words: their number, a status, then values.
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;

enum { BAD_PARAMETER = -8001, NOT_READY = -8012, IN_USE = -8020 };

// FIELD puts a member of a union at a byte offset. Structures are declared this
// way so that they share no reasoning about padding with the binding's.
#define FIELD(offset, name, declaration) \
	struct __attribute__((packed)) { u8 before_##name[offset]; declaration; }

struct request {
	char symbol[48];
	int32_t overlapped;
	int32_t args[5];
	char text[32];
};

static __thread struct { u32 *words; size_t capacity, count, next; } reply;

// word takes the next value of this thread's last reply, or 0 after its end.
static u32 word(void) { return reply.next < reply.count ? reply.words[reply.next++] : 0; }

static u64 wide(void) {
	u64 low = word();
	return low | (u64)word() << 32;
}

static int more(void) { return reply.next < reply.count; }

static int receive(int fd, void *buffer, size_t size) {
	for (ssize_t n; size > 0; buffer = (char *)buffer + n, size -= n) {
		while ((n = read(fd, buffer, size)) < 0 && errno == EINTR) {}
		if (n <= 0) return 0;
	}
	return 1;
}

static int receive_reply(int fd) {
	u32 count;
	reply.count = reply.next = 0;
	if (!receive(fd, &count, sizeof count)) return 0;
	if (count > reply.capacity) {
		reply.capacity = count;
		if ((reply.words = realloc(reply.words, count * sizeof(u32))) == NULL) abort();
	}
	if (!receive(fd, reply.words, count * sizeof(u32))) return 0;
	reply.count = count;
	return 1;
}

static int dial(void) {
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	const char *path = getenv("DCMITEST_SOCKET");
	if (path == NULL || strlen(path) >= sizeof address.sun_path) return -1;
	strcpy(address.sun_path, path);
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address) != 0) {
		close(fd);
		return -1;
	}
	return fd;
}

// exchange makes one round trip on *fd, which it opens and closes as needed.
// Without a server, the driver is not ready.
static int exchange(int *fd, struct request request) {
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static atomic_int inside;
	request.overlapped = atomic_fetch_add(&inside, 1) > 0;
	pthread_mutex_lock(&lock);
	int status = NOT_READY;
	reply.count = 0;
	if (*fd >= 0 || (*fd = dial()) >= 0) {
		if (send(*fd, &request, sizeof request, MSG_NOSIGNAL) == sizeof request && receive_reply(*fd)) {
			status = word();
		} else {
			close(*fd);
			*fd = -1;
		}
	}
	pthread_mutex_unlock(&lock);
	atomic_fetch_sub(&inside, 1);
	return status;
}

static int connection = -1;

static struct request named(const char *symbol, struct request request) {
	snprintf(request.symbol, sizeof request.symbol, "%s", symbol);
	return request;
}

#define REQUEST(symbol, ...) named(symbol, (struct request){.args = {__VA_ARGS__}})
// ASK sends a call's integer inputs, and returns from the function if it fails.
#define ASK(symbol, ...) \
	do { \
		int status = exchange(&connection, REQUEST(symbol, __VA_ARGS__)); \
		if (status != 0) return status; \
	} while (0)

// Events come as replies on a connection of their own, read by a detached thread.
static int events = -1;
static void deliver(void);

static void *listen_for_events(void *unused) {
	while (receive_reply(events)) {
		word();
		deliver();
	}
	return unused;
}

static int subscribe(struct request request) {
	int status = exchange(&events, request);
	pthread_t thread;
	if (status == 0) {
		if (pthread_create(&thread, NULL, listen_for_events, NULL) != 0) abort();
		pthread_detach(thread);
	} else if (events >= 0) {
		close(events);
		events = -1;
	}
	return status;
}
