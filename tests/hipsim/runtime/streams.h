// Streams and their capture. Work that is not captured runs before the call returns.
#pragma once

#include "commands.h"

// Checks the handle, which may be null for the default stream, and gives the stream's device.
int find_stream_device(Handle stream, int* device);
int submit(Handle stream, const Command* command);

// These fail, and invalidate the capture, if any stream or this stream is capturing.
int refuse_during_capture(const char* function);
int refuse_if_capturing(Handle stream, const char* function);
