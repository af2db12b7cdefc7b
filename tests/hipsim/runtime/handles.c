#include "handles.h"

#include <stdlib.h>

typedef struct {
  Kind kind;
  void* object;
} Slot;

// Not a canonical address, so no handle can be mistaken for memory.
static const uintptr_t kFirstHandle = 0x5150000000000000;
static Slot* slots;
static size_t slot_count, slot_capacity;
static long live[KIND_COUNT];

void* create_object(Kind kind, size_t size, Handle* handle) {
  if (slot_count == slot_capacity) {
    slot_capacity = 2 * slot_capacity + 64;
    slots = realloc(slots, slot_capacity * sizeof *slots);
  }
  *handle = (Handle)(kFirstHandle + slot_count);
  slots[slot_count] = (Slot){kind, calloc(1, size)};
  live[kind]++;
  return slots[slot_count++].object;
}

void* find_object(Kind kind, Handle handle) {
  size_t index = (uintptr_t)handle - kFirstHandle;
  return index < slot_count && slots[index].kind == kind ? slots[index].object : NULL;
}

bool destroy_object(Kind kind, Handle handle) {
  void* object = find_object(kind, handle);
  if (!object) return false;
  free(object);
  slots[(uintptr_t)handle - kFirstHandle].object = NULL;
  live[kind]--;
  return true;
}

long live_handles(Kind kind) { return live[kind]; }

const char* kind_name(Kind kind) {
  static const char* const kNames[KIND_COUNT] = {
      [KIND_MODULE] = "modules",
      [KIND_STREAM] = "streams",
      [KIND_EVENT] = "events",
      [KIND_GRAPH] = "graphs",
      [KIND_GRAPH_EXEC] = "graph_execs",
      [KIND_PROGRAM] = "programs",
      [KIND_BLAS_HANDLE] = "blaslt_handles",
      [KIND_BLAS_LAYOUT] = "blaslt_layouts",
      [KIND_BLAS_MATMUL] = "blaslt_descriptors",
      [KIND_BLAS_PREFERENCE] = "blaslt_preferences",
  };
  return kNames[kind];
}
