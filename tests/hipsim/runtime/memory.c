#include "memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "calls.h"
#include "devices.h"
#include "report.h"
#include "streams.h"

// The real runtime aligns more coarsely, but then a short overrun would not reach the guard.
enum { ALIGNMENT = 16, PAGE = 4096, GUARD = 1 << 20 };

typedef struct Allocation {
  struct Allocation* next;
  uint8_t *reservation, *start;
  size_t reserved_bytes, bytes;
  int device;
} Allocation;

// Freed addresses stay reserved and inaccessible, so that any later use of them faults.
static Allocation *live, *freed;
static size_t used_bytes[MAX_DEVICES];

static size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

static const Allocation* find_near(const Allocation* list, const void* address) {
  while (list && (uintptr_t)address - (uintptr_t)list->reservation >= list->reserved_bytes) {
    list = list->next;
  }
  return list;
}

static size_t free_bytes(void) {
  size_t total = device_memory_bytes(), used = used_bytes[current_device()];
  return used < total ? total - used : 0;
}

static void* reserve(void* at, size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  return mmap(at, bytes, PROT_NONE, flags, -1, 0);
}

long live_allocations(void) {
  long count = 0;
  for (const Allocation* each = live; each; each = each->next) count++;
  return count;
}

bool is_device_address(const void* address) {
  return find_near(live, address) || find_near(freed, address);
}

bool is_live_address(const void* address, int device) {
  const Allocation* found = find_near(live, address);
  return found && found->device == device;
}

bool is_device_range(const void* start, size_t bytes) {
  const Allocation* found = find_near(live, start);
  if (!found) return false;
  size_t offset = (uintptr_t)start - (uintptr_t)found->start;
  return offset <= found->bytes && bytes <= found->bytes - offset;
}

const char* describe_address(const void* address) {
  static char text[160];
  const Allocation* alive = find_near(live, address);
  const Allocation* found = alive ? alive : find_near(freed, address);
  if (found) {
    snprintf(text, sizeof text, "offset %td of a %sallocation of %zu bytes on device %d",
             (const uint8_t*)address - found->start, alive ? "live " : "freed ", found->bytes,
             found->device);
  } else {
    snprintf(text, sizeof text, "address %#tx, which is in no allocation", (uintptr_t)address);
  }
  return text;
}

const void* find_overwritten_padding(void) {
  for (const Allocation* each = live; each; each = each->next) {
    size_t end = round_up(each->bytes, ALIGNMENT);
    for (size_t at = each->bytes; at < end; at++) {
      if (each->start[at] == POISON) continue;
      memset(each->start + at, POISON, end - at);
      return each->start + at;
    }
  }
  return NULL;
}

EXPORT int hipMalloc(void** pointer, size_t bytes) {
  *pointer = NULL;
  ENTER_HIP();
  RETURN_IF_ERROR(refuse_during_capture(__func__));
  if (!bytes) return hipSuccess;
  if (bytes > free_bytes()) return hipErrorOutOfMemory;
  size_t mapped = round_up(bytes, PAGE), reserved = mapped + 2 * GUARD;
  uint8_t* reservation = reserve(NULL, reserved);
  if (reservation == MAP_FAILED) return hipErrorOutOfMemory;
  if (mprotect(reservation + GUARD, mapped, PROT_READ | PROT_WRITE)) {
    munmap(reservation, reserved);
    return hipErrorOutOfMemory;
  }
  memset(reservation + GUARD, POISON, mapped);
  *pointer = reservation + GUARD + mapped - round_up(bytes, ALIGNMENT);
  Allocation* allocation = malloc(sizeof *allocation);
  *allocation = (Allocation){live, reservation, *pointer, reserved, bytes, current_device()};
  live = allocation;
  used_bytes[allocation->device] += bytes;
  return hipSuccess;
}

EXPORT int hipFree(void* pointer) {
  ENTER_HIP_RELEASE(status);
  RETURN_IF_ERROR(refuse_during_capture(__func__));
  if (!pointer) return status;
  Allocation** link = &live;
  while (*link && (*link)->start != pointer) link = &(*link)->next;
  Allocation* allocation = *link;
  if (!allocation)
    return complain(hipErrorInvalidValue, "hipFree of %s", describe_address(pointer));
  reserve(allocation->reservation, allocation->reserved_bytes);
  used_bytes[allocation->device] -= allocation->bytes;
  *link = allocation->next;
  allocation->next = freed;
  freed = allocation;
  return status;
}

EXPORT int hipMemGetInfo(size_t* available, size_t* total) {
  ENTER_HIP();
  *available = free_bytes();
  *total = device_memory_bytes();
  return hipSuccess;
}
