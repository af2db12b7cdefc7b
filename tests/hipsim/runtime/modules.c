// Loading modules, and finding their functions. A function's handle holds a Kernel*.
#include <string.h>

#include "calls.h"
#include "code_object.h"
#include "devices.h"
#include "handles.h"
#include "report.h"

static int read_for_device(const void* image, int device, CodeObject* object) {
  RETURN_IF_ERROR(read_code_object(image, object));
  if (device_runs(device, object->target)) return hipSuccess;
  return complain(hipErrorNoBinaryForGpu, "the code object is for %s, but the device is %s",
                  object->target, device_target(device));
}

EXPORT int hipModuleLoadData(Handle* handle, const void* image) {
  ENTER_HIP();
  if (!image) return hipErrorInvalidValue;
  CodeObject object;
  int status = read_for_device(image, current_device(), &object);
  if (status) {
    free_code_object(&object);
    return status;
  }
  for (Kernel* kernel = object.kernels; kernel < object.kernels + object.kernel_count; kernel++) {
    kernel->bitcode = object.bitcode;
    kernel->device = current_device();
    *(Kernel**)create_object(KIND_FUNCTION, sizeof kernel, &kernel->handle) = kernel;
  }
  *(CodeObject*)create_object(KIND_MODULE, sizeof object, handle) = object;
  return hipSuccess;
}

static int unknown_module(void) {
  return complain(hipErrorInvalidHandle, "the module does not exist");
}

EXPORT int hipModuleGetFunction(Handle* function, Handle handle, const char* name) {
  ENTER_HIP();
  CodeObject* module = find_object(KIND_MODULE, handle);
  if (!module) return unknown_module();
  if (!name) return hipErrorInvalidValue;
  for (size_t i = 0; i < module->kernel_count; i++) {
    if (strcmp(module->kernels[i].name, name)) continue;
    *function = module->kernels[i].handle;
    return hipSuccess;
  }
  return hipErrorNotFound;
}

EXPORT int hipModuleUnload(Handle handle) {
  ENTER_HIP_RELEASE(status);
  CodeObject* module = find_object(KIND_MODULE, handle);
  if (!module) return unknown_module();
  for (size_t i = 0; i < module->kernel_count; i++) {
    destroy_object(KIND_FUNCTION, module->kernels[i].handle);
  }
  free_code_object(module);
  destroy_object(KIND_MODULE, handle);
  return status;
}
