// Handles are numbers that are never reused, so a stale or mistyped one is always recognised.
#pragma once

#include "hip.h"

typedef enum {
  KIND_MODULE,
  KIND_FUNCTION,
  KIND_STREAM,
  KIND_EVENT,
  KIND_GRAPH,
  KIND_GRAPH_NODE,
  KIND_GRAPH_EXEC,
  KIND_PROGRAM,
  KIND_BLAS_HANDLE,
  KIND_BLAS_LAYOUT,
  KIND_BLAS_MATMUL,
  KIND_BLAS_PREFERENCE,
  KIND_COUNT,
} Kind;

// Makes a zeroed object of `size` bytes, and stores its handle.
void* create_object(Kind kind, size_t size, Handle* handle);

// Returns NULL unless `handle` is a live object of this kind.
void* find_object(Kind kind, Handle handle);
bool destroy_object(Kind kind, Handle handle);

long live_handles(Kind kind);

// The key in the report, or NULL for a kind that another object owns.
const char* kind_name(Kind kind);
