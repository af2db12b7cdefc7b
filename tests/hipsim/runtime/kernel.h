// A kernel: what AMD's compiler says about it, and its build for the host.
#pragma once

#include "hip.h"

enum { MAX_ARGUMENTS = 128, NAME_BYTES = 1024 };

// A __shared__ array ends where the second of its three spans does; see retarget/rewrite.py.
enum { SHARED_SPAN = 65536 };

typedef struct {
  uint8_t *spans, *start;
} SharedArray;

typedef struct {
  uint32_t offset, bytes;
  bool is_pointer;
} Argument;

typedef struct {
  uint8_t* data;
  size_t bytes;
} Bitcode;

typedef struct {
  char name[NAME_BYTES];
  uint32_t max_threads, shared_bytes, wave_size, argument_count;
  Argument arguments[MAX_ARGUMENTS];
  // Set when the module is loaded.
  Bitcode bitcode;
  int device;
  Handle handle;
  // Set by build_for_host. The last shared array is null.
  void (*entry)(void** arguments);
  const SharedArray* shared_arrays;
} Kernel;

// In host_build.c. Kernels are built on first use, since most runs launch only a few of a module's.
int build_for_host(Kernel* kernel);
