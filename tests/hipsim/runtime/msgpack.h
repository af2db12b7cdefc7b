// Enough MessagePack to read a code object's metadata.
#pragma once

#include "hip.h"

typedef struct {
  const uint8_t *at, *end;
  bool failed;
} Reader;

// Reads an unsigned integer, or the length with which an array or a map starts.
size_t read_number(Reader* reader);
void read_string(Reader* reader, char* text, size_t capacity);
void skip_value(Reader* reader);
