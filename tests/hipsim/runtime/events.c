// Events. They hold no time, so that no simulated time can pass as a GPU's.
#include "calls.h"
#include "handles.h"
#include "report.h"
#include "streams.h"

typedef struct {
  bool recorded;
} Event;

static int unknown_event(void) {
  return complain(hipErrorInvalidHandle, "the event does not exist");
}

EXPORT int hipEventCreate(Handle* handle) {
  ENTER_HIP();
  create_object(KIND_EVENT, sizeof(Event), handle);
  return hipSuccess;
}

EXPORT int hipEventDestroy(Handle handle) {
  ENTER_HIP_RELEASE(status);
  return destroy_object(KIND_EVENT, handle) ? status : unknown_event();
}

EXPORT int hipEventRecord(Handle handle, Handle stream) {
  ENTER_HIP();
  Event* event = find_object(KIND_EVENT, handle);
  if (!event) return unknown_event();
  RETURN_IF_ERROR(refuse_if_capturing(stream, __func__));
  event->recorded = true;
  return hipSuccess;
}

EXPORT int hipEventSynchronize(Handle handle) {
  ENTER_HIP();
  return find_object(KIND_EVENT, handle) ? refuse_during_capture(__func__) : unknown_event();
}

EXPORT int hipEventElapsedTime(float* milliseconds, Handle start_handle, Handle stop_handle) {
  *milliseconds = 0;
  ENTER_HIP();
  Event *start = find_object(KIND_EVENT, start_handle),
        *stop = find_object(KIND_EVENT, stop_handle);
  if (!start || !stop) return unknown_event();
  if (start->recorded && stop->recorded) return hipSuccess;
  return complain(hipErrorInvalidHandle, "the event was never recorded");
}
