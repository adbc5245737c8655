// Definitions of the NVML functions that go-nvml leaves undefined.
//
// They are weak, so another definition in the binary wins. They are hidden, so
// neither shared libraries nor dlsym see them, and each can look up the real
// function under its own name.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

#define NVML_ERROR_FUNCTION_NOT_FOUND 13

// NVML's functions take at most six arguments, each an integer or a pointer,
// and return one such, so one signature can pass on a call to any of them.
typedef uintptr_t word;
#define PARAMETERS word a, word b, word c, word d, word e, word f

__attribute__((noinline)) static word forward(PARAMETERS, const char *name) {
	word (*real)(PARAMETERS) = dlsym(RTLD_DEFAULT, name);
	if (real) {
		return real(a, b, c, d, e, f);
	}
	if (strcmp(name, "nvmlErrorString") == 0) {
		return (word) "NVML is not loaded";
	}
	return NVML_ERROR_FUNCTION_NOT_FOUND;
}

#define FORWARD(name) \
	__attribute__((weak, visibility("hidden"))) word name(PARAMETERS) { return forward(a, b, c, d, e, f, #name); }

#include "nvml_functions.h"
