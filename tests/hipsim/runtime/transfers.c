// Copies and fills.
#include <string.h>

#include "calls.h"
#include "commands.h"
#include "memory.h"
#include "report.h"
#include "streams.h"

enum { HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE, INFERRED };

static int check_side(const char* side, const void* start, size_t bytes, bool on_device) {
  if (on_device ? is_device_range(start, bytes) : start && !is_device_address(start)) return 0;
  return complain(hipErrorInvalidValue, "the %s must be %zu bytes of %s memory, but is at %s", side,
                  bytes, on_device ? "device" : "host", describe_address(start));
}

static bool overlap(const char* one, const char* other, size_t bytes) {
  return one < other + bytes && other < one + bytes;
}

int run_transfer(const Command* command) {
  // A graph may have outlived its memory.
  if (!command->involves_host) {
    RETURN_IF_ERROR(check_side("destination", command->destination, command->bytes, true));
    if (command->source)
      RETURN_IF_ERROR(check_side("source", command->source, command->bytes, true));
  }
  if (command->kind == COMMAND_FILL) {
    memset(command->destination, command->value, command->bytes);
  } else {
    memcpy(command->destination, command->source, command->bytes);
  }
  return hipSuccess;
}

EXPORT int hipMemcpyAsync(void* destination, const void* source, size_t bytes, int kind,
                          Handle stream) {
  ENTER_HIP();
  if (kind < HOST_TO_HOST || kind > INFERRED) return hipErrorInvalidMemcpyDirection;
  if (!bytes) return hipSuccess;
  bool to_device = kind == HOST_TO_DEVICE || kind == DEVICE_TO_DEVICE ||
                   (kind == INFERRED && is_device_address(destination));
  bool from_device = kind == DEVICE_TO_HOST || kind == DEVICE_TO_DEVICE ||
                     (kind == INFERRED && is_device_address(source));
  RETURN_IF_ERROR(check_side("destination", destination, bytes, to_device));
  RETURN_IF_ERROR(check_side("source", source, bytes, from_device));
  if (overlap(destination, source, bytes)) {
    return complain(hipErrorInvalidValue, "the source and destination of a copy overlap");
  }
  return submit(stream, &(Command){.kind = COMMAND_COPY,
                                   .destination = destination,
                                   .source = source,
                                   .bytes = bytes,
                                   .involves_host = !to_device || !from_device});
}

EXPORT int hipMemsetAsync(void* destination, int value, size_t bytes, Handle stream) {
  ENTER_HIP();
  if (!bytes) return hipSuccess;
  RETURN_IF_ERROR(check_side("destination", destination, bytes, true));
  return submit(
      stream,
      &(Command){.kind = COMMAND_FILL, .destination = destination, .bytes = bytes, .value = value});
}
