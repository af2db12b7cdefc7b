// Device memory: each allocation is poisoned, and ends where a guard begins.
#pragma once

#include "hip.h"

// All ones is a NaN in the IEEE formats, and an index that is out of range.
enum { POISON = 0xff };

long live_allocations(void);

// Whether `address` is in or near an allocation, live or freed.
bool is_device_address(const void* address);

// Whether `address` is in or near a live allocation of this device.
bool is_live_address(const void* address, int device);

// Whether all the bytes lie in one live allocation.
bool is_device_range(const void* start, size_t bytes);

// Words that place an address, for a complaint. They stay valid until the next call.
const char* describe_address(const void* address);

// Alignment leaves up to 15 bytes between an allocation and its guard. Returns one that was
// written, after poisoning it again, or NULL.
const void* find_overwritten_padding(void);
