#include "streams.h"

#include "calls.h"
#include "devices.h"
#include "graphs.h"
#include "handles.h"
#include "report.h"

enum { CAPTURE_NONE, CAPTURE_ACTIVE, CAPTURE_INVALIDATED };
enum { LAST_CAPTURE_MODE = 2, NON_BLOCKING = 1 };

typedef struct Stream {
  struct Stream* next_capturing;
  int device, capture;
  Handle graph, last_node;
} Stream;

static Stream* capturing;

static int invalidate(Stream* stream, const char* what) {
  stream->capture = CAPTURE_INVALIDATED;
  return complain(hipErrorStreamCaptureUnsupported, "%s is not allowed during a capture", what);
}

// Returns the graph, or NULL if the capture is not to be kept.
static Handle stop_capturing(Stream* stream, bool keep) {
  Stream** link = &capturing;
  while (*link != stream) link = &(*link)->next_capturing;
  *link = stream->next_capturing;
  stream->capture = CAPTURE_NONE;
  if (!keep) destroy_graph(stream->graph);
  return keep ? stream->graph : NULL;
}

static int unknown_stream(void) {
  return complain(hipErrorInvalidHandle, "the stream does not exist");
}

int find_stream_device(Handle handle, int* device) {
  Stream* stream = find_object(KIND_STREAM, handle);
  if (handle && !stream) return unknown_stream();
  *device = stream ? stream->device : current_device();
  return hipSuccess;
}

int refuse_during_capture(const char* function) {
  int status = hipSuccess;
  for (Stream* each = capturing; each; each = each->next_capturing) {
    status = invalidate(each, function);
  }
  return status;
}

int refuse_if_capturing(Handle handle, const char* function) {
  if (!handle) return refuse_during_capture("use of the default stream");
  Stream* stream = find_object(KIND_STREAM, handle);
  if (!stream) return unknown_stream();
  return stream->capture ? invalidate(stream, function) : hipSuccess;
}

int submit(Handle handle, const Command* command) {
  Stream* stream = find_object(KIND_STREAM, handle);
  if (!stream || !stream->capture) {
    RETURN_IF_ERROR(refuse_if_capturing(handle, "work"));
    return run_command(command);
  }
  if (stream->capture == CAPTURE_INVALIDATED) return hipErrorStreamCaptureInvalidated;
  if (command->involves_host) return invalidate(stream, "a copy to or from the host");
  stream->last_node = append_node(stream->graph, command);
  return hipSuccess;
}

EXPORT int hipStreamCreateWithFlags(Handle* handle, unsigned flags) {
  ENTER_HIP();
  if (flags > NON_BLOCKING) return hipErrorInvalidValue;
  Stream* stream = create_object(KIND_STREAM, sizeof *stream, handle);
  stream->device = current_device();
  return hipSuccess;
}

EXPORT int hipStreamDestroy(Handle handle) {
  ENTER_HIP_RELEASE(status);
  Stream* stream = find_object(KIND_STREAM, handle);
  if (!stream) return unknown_stream();
  if (stream->capture) stop_capturing(stream, false);
  destroy_object(KIND_STREAM, handle);
  return status;
}

EXPORT int hipStreamSynchronize(Handle stream) {
  ENTER_HIP();
  return refuse_if_capturing(stream, __func__);
}

EXPORT int hipDeviceSynchronize(void) {
  ENTER_HIP();
  return refuse_during_capture(__func__);
}

// Every mode is held to the rules of the strictest, the global one.
EXPORT int hipStreamBeginCapture(Handle handle, unsigned mode) {
  ENTER_HIP();
  if (!handle)
    return complain(hipErrorStreamCaptureUnsupported, "the default stream cannot capture");
  Stream* stream = find_object(KIND_STREAM, handle);
  if (!stream) return unknown_stream();
  if (mode > LAST_CAPTURE_MODE) return hipErrorInvalidValue;
  if (stream->capture) return complain(hipErrorIllegalState, "the stream is already capturing");
  *stream = (Stream){capturing, stream->device, CAPTURE_ACTIVE, create_graph(stream->device)};
  capturing = stream;
  return hipSuccess;
}

EXPORT int hipStreamEndCapture(Handle handle, Handle* graph) {
  ENTER_HIP_RELEASE(status);
  Stream* stream = find_object(KIND_STREAM, handle);
  if (!stream) return unknown_stream();
  if (!stream->capture) return complain(hipErrorIllegalState, "the stream is not capturing");
  if (!status && stream->capture == CAPTURE_INVALIDATED) status = hipErrorStreamCaptureInvalidated;
  *graph = stop_capturing(stream, !status);
  return status;
}

// The only dependency of the next node is the one captured last, so this is a way to name a node.
EXPORT int hipStreamGetCaptureInfo_v2(Handle handle, int* capture, unsigned long long* id,
                                      Handle* graph, const Handle** dependencies, size_t* count) {
  *capture = CAPTURE_NONE;
  ENTER_HIP();
  Stream* stream = find_object(KIND_STREAM, handle);
  if (!stream) return handle ? unknown_stream() : hipSuccess;
  *capture = stream->capture;
  if (stream->capture != CAPTURE_ACTIVE) return hipSuccess;
  if (id) *id = (uintptr_t)stream->graph;
  if (graph) *graph = stream->graph;
  if (dependencies) *dependencies = &stream->last_node;
  if (count) *count = stream->last_node ? 1 : 0;
  return hipSuccess;
}
