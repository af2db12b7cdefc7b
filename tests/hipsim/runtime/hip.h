// The part of HIP's binary interface that the stand-in needs. The toolchain has no HIP headers.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

#define HIP_ERRORS(X)                                                                          \
  X(hipSuccess, 0, "no error")                                                                 \
  X(hipErrorInvalidValue, 1, "invalid argument")                                               \
  X(hipErrorOutOfMemory, 2, "out of memory")                                                   \
  X(hipErrorNotInitialized, 3, "initialization error")                                         \
  X(hipErrorInvalidConfiguration, 9, "invalid configuration argument")                         \
  X(hipErrorInvalidMemcpyDirection, 21, "invalid copy direction")                              \
  X(hipErrorInsufficientDriver, 35, "the driver is too old for the runtime")                   \
  X(hipErrorInvalidDeviceFunction, 98, "invalid device function")                              \
  X(hipErrorNoDevice, 100, "no ROCm-capable device is detected")                               \
  X(hipErrorInvalidDevice, 101, "invalid device ordinal")                                      \
  X(hipErrorInvalidImage, 200, "device kernel image is invalid")                               \
  X(hipErrorNoBinaryForGpu, 209, "no kernel image is available for the device")                \
  X(hipErrorInvalidHandle, 400, "invalid resource handle")                                     \
  X(hipErrorIllegalState, 401, "the operation is not allowed in the present state")            \
  X(hipErrorNotFound, 500, "named symbol not found")                                           \
  X(hipErrorIllegalAddress, 700, "an illegal memory access was encountered")                   \
  X(hipErrorLaunchOutOfResources, 701, "too many resources requested for launch")              \
  X(hipErrorLaunchFailure, 719, "unspecified launch failure")                                  \
  X(hipErrorNotSupported, 801, "operation not supported")                                      \
  X(hipErrorStreamCaptureUnsupported, 900, "operation not permitted when stream is capturing") \
  X(hipErrorStreamCaptureInvalidated, 901, "an earlier error invalidated the capture")         \
  X(hipErrorUnknown, 999, "unknown error")

#define AS_ENUMERATOR(name, code, text) name = code,
enum { HIP_ERRORS(AS_ENUMERATOR) };

// Every stream, event, module and so on is an opaque number; see handles.h.
typedef void* Handle;

typedef struct {
  uint32_t x, y, z;
} Dim3;

#define RETURN_IF_ERROR(expression) \
  do {                              \
    int error_ = (expression);      \
    if (error_) return error_;      \
  } while (0)
