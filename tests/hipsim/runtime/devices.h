// The simulated devices, from HIPSIM_ARCH, HIPSIM_DEVICES and HIPSIM_MEMORY.
#pragma once

#include "hip.h"

enum { MAX_DEVICES = 16, MAX_BLOCK_THREADS = 1024, MAX_SHARED_BYTES = 65536, MAX_GRID_YZ = 65535 };

void configure_devices(void);
int device_count(void);
int current_device(void);
size_t device_memory_bytes(void);

// Such as "gfx942:sramecc+:xnack-".
const char* device_target(int device);

// Whether a code object built for `target` may be loaded on the device.
bool device_runs(int device, const char* target);
