/* Stands in for CUDA's and ROCm's drivers. The variables are set by test_planning.py. */
#include <stdlib.h>
#include <string.h>

static int number(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }

static int init(unsigned flags) { return number("STAND_IN_ERROR"); }
static int count(int *found) { *found = number("STAND_IN_GPUS"); return 0; }
static int get(int *device, int index) { *device = index; return 0; }
static int explain(int code, const char **text) { *text = "system not yet initialized"; return 0; }
static int capability(int *major, int attribute, int device) {
    *major = number("STAND_IN_OLD_GPUS") ? 7 : 9;
    return 0;
}
static int uuid(char *bytes, int device) {
    memset(bytes, number("STAND_IN_HOST"), 16);
    bytes[0] = number("STAND_IN_FIRST_GPU") + device;
    return 0;
}

#define EXPORT(name, function) __typeof__(function) name __attribute__((alias(#function)))
EXPORT(cuInit, init);
EXPORT(cuDeviceGetCount, count);
EXPORT(cuDeviceGet, get);
EXPORT(cuDeviceGetAttribute, capability);
EXPORT(cuDeviceGetUuid, uuid);
EXPORT(cuGetErrorString, explain);
EXPORT(hipInit, init);
EXPORT(hipGetDeviceCount, count);
EXPORT(hipDeviceGet, get);
EXPORT(hipDeviceGetUuid, uuid);
