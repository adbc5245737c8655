// Just enough of an NVML to show that arguments and results get through.
int nvmlInit(void) { return 0; }
const char *nvmlErrorString(int code) { return code ? "failed" : "fine"; }
int nvmlDeviceGetHandleByIndex(unsigned index, unsigned long *device) { *device = 0x100000 + index; return 0; }
int nvmlDeviceGetMinorNumber(unsigned long device, unsigned *minor) { *minor = device - 0x100000; return 0; }
