// What every entry point does first: take the lock, count the call and inject a failure.
#pragma once

#include "hip.h"

int lock_runtime(void);
void unlock_runtime(int* unused);
#define LOCK_UNTIL_RETURN() \
  __attribute__((cleanup(unlock_runtime), unused)) int lock_ = lock_runtime()

// Counts a call. Returns 0, or the code to inject: `usual_error` unless the test chose another.
int count_call(const char* function, int usual_error);

// The same, but also fails when there is no device or a kernel has faulted.
int begin_hip_call(const char* function);

#define ENTER_HIP()    \
  LOCK_UNTIL_RETURN(); \
  RETURN_IF_ERROR(begin_hip_call(__func__))

// For calls that release something. They release it even when they return `status`, so that
// whatever is still alive afterwards is something that the caller never tried to release.
#define ENTER_HIP_RELEASE(status) \
  LOCK_UNTIL_RETURN();            \
  int status = begin_hip_call(__func__)

// Records a kernel's fault, which every later HIP call returns.
void set_sticky_error(int error);
int sticky_error(void);

// Known faults of real releases and chips, which docs/simulator.md lists among the settings.
extern bool loses_captured_memsets, matrix_cores_round_down;
