#include "msgpack.h"

#include <stdio.h>

typedef struct {
  enum { SCALAR, STRING, ARRAY, MAP } type;
  size_t number;
} Head;

static const uint8_t* take(Reader* reader, size_t bytes) {
  reader->failed |= bytes > (size_t)(reader->end - reader->at);
  if (reader->failed) return NULL;
  reader->at += bytes;
  return reader->at - bytes;
}

static size_t read_big_endian(Reader* reader, size_t bytes) {
  const uint8_t* start = take(reader, bytes);
  size_t value = 0;
  for (size_t i = 0; start && i < bytes; i++) value = value << 8 | start[i];
  return value;
}

static Head read_head(Reader* reader) {
  size_t tag = read_big_endian(reader, 1);
  switch (tag) {
    case 0x00 ... 0x7f:
      return (Head){SCALAR, tag};
    case 0x80 ... 0x8f:
      return (Head){MAP, tag - 0x80};
    case 0x90 ... 0x9f:
      return (Head){ARRAY, tag - 0x90};
    case 0xa0 ... 0xbf:
      return (Head){STRING, tag - 0xa0};
    case 0xc2 ... 0xc3:
      return (Head){SCALAR, tag - 0xc2};
    case 0xcc ... 0xcf:
      return (Head){SCALAR, read_big_endian(reader, 1 << (tag - 0xcc))};
    case 0xd9 ... 0xdb:
      return (Head){STRING, read_big_endian(reader, 1 << (tag - 0xd9))};
    case 0xdc ... 0xdd:
      return (Head){ARRAY, read_big_endian(reader, 2 << (tag - 0xdc))};
    case 0xde ... 0xdf:
      return (Head){MAP, read_big_endian(reader, 2 << (tag - 0xde))};
  }
  reader->failed = true;
  return (Head){SCALAR, 0};
}

size_t read_number(Reader* reader) { return read_head(reader).number; }

void read_string(Reader* reader, char* text, size_t capacity) {
  Head head = read_head(reader);
  reader->failed |= head.type != STRING;
  const char* start = (const char*)take(reader, head.number);
  snprintf(text, capacity, "%.*s", (int)head.number, start ? start : "");
}

void skip_value(Reader* reader) {
  for (size_t left = 1; left && !reader->failed; left--) {
    Head head = read_head(reader);
    if (head.type == STRING) take(reader, head.number);
    if (head.type == ARRAY) left += head.number;
    if (head.type == MAP) left += 2 * head.number;
  }
}
