// Reads an AMDGPU code object: the metadata note, and the bitcode that hiprtc.c had embedded.
#pragma once

#include "kernel.h"

typedef struct {
  char target[NAME_BYTES];
  Kernel* kernels;
  size_t kernel_count;
  Bitcode bitcode;
} CodeObject;

// Copies all it needs out of `image`. Call free_code_object afterwards, even on failure.
int read_code_object(const uint8_t* image, CodeObject* object);
void free_code_object(CodeObject* object);
