#include "devices.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"
#include "report.h"

typedef struct {
  const char* target;
  int wave_size, major, minor;
  bool integrated;
} Device;

static const Device kModels[] = {
    {"gfx906:sramecc+:xnack-", 64, 9, 0},
    {"gfx90a:sramecc+:xnack-", 64, 9, 0},
    {"gfx942:sramecc+:xnack-", 64, 9, 4},
    {"gfx950:sramecc+:xnack-", 64, 9, 5},
    {"gfx1030", 32, 10, 3},
    {"gfx1100", 32, 11, 0},
    {"gfx1151", 32, 11, 5, .integrated = true},
    {"gfx1201", 32, 12, 0},
};

// By default HIP 6.3.42134, the version whose rules are followed.
static int hip_version(void) {
  const char* setting = getenv("HIPSIM_VERSION");
  return setting && *setting ? atoi(setting) : 60342134;
}

// Byte offsets in hipDeviceProp_tR0600, most of whose fields are left zero.
enum {
  AT_NAME = 0,
  AT_TOTAL_MEMORY = 288,
  AT_SHARED_PER_BLOCK = 296,
  AT_WARP_SIZE = 308,
  AT_MAX_THREADS = 320,
  AT_MAX_BLOCK = 324,
  AT_MAX_GRID = 336,
  AT_MAJOR = 360,
  AT_MINOR = 364,
  AT_MULTIPROCESSORS = 388,
  AT_INTEGRATED = 396,
  AT_PCI_BUS = 584,
  AT_L2_BYTES = 616,
  AT_THREADS_PER_MULTIPROCESSOR = 624,
  AT_ARCH_NAME = 1160,
  PROPERTIES_BYTES = 1472,
};

static Device devices[MAX_DEVICES];
static int count;
static size_t memory_bytes;
static _Thread_local int current;

static bool same_processor(const char* one, const char* other) {
  size_t length = strcspn(one, ":");
  return length == strcspn(other, ":") && !strncmp(one, other, length);
}

static Device parse_device(const char* entry) {
  const char* kind = strchr(entry, ':');
  bool integrated = kind && !strcmp(kind, ":integrated");
  bool valid_kind = !kind || integrated || !strcmp(kind, ":discrete");
  for (size_t i = 0; valid_kind && i < COUNT_OF(kModels); i++) {
    Device device = kModels[i];
    if (kind) device.integrated = integrated;
    if (same_processor(entry, device.target)) return device;
  }
  die("HIPSIM_DEVICES: '%s' is not ARCH, ARCH:integrated or ARCH:discrete", entry);
}

static size_t parse_memory(const char* setting) {
  if (!setting || !*setting) return (size_t)4 << 30;
  char* end;
  size_t bytes = strtoull(setting, &end, 10);
  if (*end || *setting == '-') die("HIPSIM_MEMORY must be a number of bytes, not '%s'", setting);
  return bytes;
}

void configure_devices(void) {
  const char* setting = getenv("HIPSIM_DEVICES");
  char* list = strdup(setting && *setting ? setting : required_setting("HIPSIM_ARCH"));
  count = current = 0;
  for (char* rest = strcmp(list, "none") ? list : NULL; rest;) {
    if (count == MAX_DEVICES) die("HIPSIM_DEVICES lists more than %d devices", MAX_DEVICES);
    devices[count++] = parse_device(strsep(&rest, ","));
  }
  free(list);
  memory_bytes = parse_memory(getenv("HIPSIM_MEMORY"));
}

int device_count(void) { return count; }
int current_device(void) { return current; }
size_t device_memory_bytes(void) { return memory_bytes; }
const char* device_target(int device) { return devices[device].target; }

// A feature that the code object leaves out may have either value on the device.
bool device_runs(int device, const char* target) {
  const char* own = device_target(device);
  for (const char* at = strchr(target, ':'); at; at = strchr(at + 1, ':')) {
    if (!memmem(own, strlen(own), at, 1 + strcspn(at + 1, ":"))) return false;
  }
  return same_processor(own, target);
}

EXPORT int hipInit(unsigned flags) {
  ENTER_HIP();
  return flags ? hipErrorInvalidValue : hipSuccess;
}

EXPORT int hipGetDeviceCount(int* result) {
  *result = 0;
  ENTER_HIP();
  *result = count;
  return hipSuccess;
}

EXPORT int hipSetDevice(int device) {
  ENTER_HIP();
  if (device < 0 || device >= count) return hipErrorInvalidDevice;
  current = device;
  return hipSuccess;
}

EXPORT int hipGetDevice(int* device) {
  ENTER_HIP();
  *device = current;
  return hipSuccess;
}

EXPORT int hipRuntimeGetVersion(int* version) {
  *version = hip_version();
  return count_call(__func__, hipErrorUnknown);
}

EXPORT int hipDriverGetVersion(int* version) {
  *version = hip_version();
  return count_call(__func__, hipErrorUnknown);
}

#define PUT(offset, type, ...) \
  memcpy(properties + offset, (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__}))

EXPORT int hipGetDevicePropertiesR0600(char* properties, int index) {
  LOCK_UNTIL_RETURN();
  RETURN_IF_ERROR(begin_hip_call("hipGetDeviceProperties"));
  if (index < 0 || index >= count) return hipErrorInvalidDevice;
  const Device* device = &devices[index];
  memset(properties, 0, PROPERTIES_BYTES);
  sprintf(properties + AT_NAME, "%.*s simulator", (int)strcspn(device->target, ":"),
          device->target);
  strcpy(properties + AT_ARCH_NAME, device->target);
  PUT(AT_TOTAL_MEMORY, size_t, memory_bytes);
  PUT(AT_SHARED_PER_BLOCK, size_t, MAX_SHARED_BYTES);
  PUT(AT_WARP_SIZE, int, device->wave_size);
  PUT(AT_MAX_THREADS, int, MAX_BLOCK_THREADS);
  PUT(AT_MAX_BLOCK, int, MAX_BLOCK_THREADS, MAX_BLOCK_THREADS, MAX_BLOCK_THREADS);
  PUT(AT_MAX_GRID, int, INT32_MAX, MAX_GRID_YZ, MAX_GRID_YZ);
  PUT(AT_MAJOR, int, device->major);
  PUT(AT_MINOR, int, device->minor);
  PUT(AT_MULTIPROCESSORS, int, 4);
  PUT(AT_INTEGRATED, int, device->integrated);
  PUT(AT_PCI_BUS, int, index + 1);
  PUT(AT_L2_BYTES, int, 256 << 10);
  PUT(AT_THREADS_PER_MULTIPROCESSOR, int, 2048);
  return hipSuccess;
}
