// Checks a launch and its arguments, and hands it to the scheduler.
#include <string.h>

#include "calls.h"
#include "commands.h"
#include "devices.h"
#include "faults.h"
#include "handles.h"
#include "memory.h"
#include "report.h"
#include "streams.h"

#define EXTRA_BUFFER ((void*)1)
#define EXTRA_SIZE ((void*)2)
#define EXTRA_END ((void*)3)

static int find_kernel(Handle function, Kernel** kernel) {
  Kernel** found = find_object(KIND_FUNCTION, function);
  *kernel = found ? *found : NULL;
  return found ? 0 : complain(hipErrorInvalidHandle, "the function, or its module, does not exist");
}

static int refuse(int error, const Kernel* kernel, const char* reason) {
  return complain(error, "cannot launch kernel %s: %s", kernel->name, reason);
}

static int check_shape(const Kernel* kernel, Dim3 grid, Dim3 block) {
  if (!grid.x || !grid.y || !grid.z || !block.x || !block.y || !block.z) {
    return refuse(hipErrorInvalidValue, kernel, "a size of the grid or the block is zero");
  }
  double threads = (double)block.x * block.y * block.z;
  if (threads > MAX_BLOCK_THREADS) {
    return refuse(hipErrorInvalidValue, kernel, "the block has more than 1024 threads");
  }
  if (threads > kernel->max_threads) {
    return refuse(hipErrorLaunchFailure, kernel, "the block is larger than the launch bound");
  }
  if (grid.x > INT32_MAX || grid.y > MAX_GRID_YZ || grid.z > MAX_GRID_YZ) {
    return refuse(hipErrorInvalidValue, kernel, "the grid is too large");
  }
  if ((uint64_t)grid.x * block.x > UINT32_MAX) {
    return refuse(hipErrorInvalidConfiguration, kernel, "grid times block reaches 2^32");
  }
  return hipSuccess;
}

static size_t argument_bytes(const Kernel* kernel) {
  if (!kernel->argument_count) return 0;
  const Argument* last = &kernel->arguments[kernel->argument_count - 1];
  return last->offset + last->bytes;
}

static int copy_extra(const Kernel* kernel, void** extra, uint8_t* packed) {
  if (extra[0] != EXTRA_BUFFER || extra[2] != EXTRA_SIZE || extra[4] != EXTRA_END) {
    return refuse(hipErrorInvalidValue, kernel, "`extra` is malformed");
  }
  if (*(size_t*)extra[3] < argument_bytes(kernel)) {
    return refuse(hipErrorInvalidValue, kernel, "`extra` is shorter than the arguments");
  }
  memcpy(packed, extra[1], argument_bytes(kernel));
  return hipSuccess;
}

static int copy_arguments(const Kernel* kernel, void** parameters, void** extra, uint8_t* packed) {
  if (argument_bytes(kernel) > MAX_ARGUMENT_BYTES) {
    return refuse(hipErrorInvalidValue, kernel, "the arguments exceed 4096 bytes");
  }
  if (parameters && extra) {
    return refuse(hipErrorInvalidValue, kernel, "both `kernelParams` and `extra` are given");
  }
  if (extra) return copy_extra(kernel, extra, packed);
  for (uint32_t i = 0; i < kernel->argument_count; i++) {
    if (!parameters || !parameters[i] || is_device_address(parameters[i])) {
      return refuse(hipErrorInvalidValue, kernel,
                    "`kernelParams` must point at each argument's value");
    }
    memcpy(packed + kernel->arguments[i].offset, parameters[i], kernel->arguments[i].bytes);
  }
  return hipSuccess;
}

int prepare_launch(Launch* launch, int device, unsigned shared_bytes, void** parameters,
                   void** extra) {
  Kernel* kernel;
  RETURN_IF_ERROR(find_kernel(launch->function, &kernel));
  if (kernel->device != device) {
    return refuse(hipErrorInvalidDevice, kernel, "its module was loaded on another device");
  }
  RETURN_IF_ERROR(check_shape(kernel, launch->grid, launch->block));
  if ((uint64_t)shared_bytes + kernel->shared_bytes > MAX_SHARED_BYTES) {
    return refuse(hipErrorInvalidValue, kernel, "it needs more than 64 KiB of shared memory");
  }
  RETURN_IF_ERROR(copy_arguments(kernel, parameters, extra, launch->arguments));
  return build_for_host(kernel);
}

// A simulated kernel could read host memory without a fault, so this is checked beforehand.
static int check_pointers(const Kernel* kernel, void** arguments) {
  for (uint32_t i = 0; i < kernel->argument_count; i++) {
    const void* pointer = kernel->arguments[i].is_pointer ? *(void**)arguments[i] : NULL;
    if (!pointer || is_live_address(pointer, kernel->device)) continue;
    return complain(hipErrorIllegalAddress, "kernel %s on device %d: argument %u points at %s",
                    kernel->name, kernel->device, i, describe_address(pointer));
  }
  return hipSuccess;
}

static int execute(const Kernel* kernel, const Launch* launch) {
  _Alignas(256) uint8_t packed[MAX_ARGUMENT_BYTES];
  void* arguments[MAX_ARGUMENTS];
  memcpy(packed, launch->arguments, argument_bytes(kernel));
  for (uint32_t i = 0; i < kernel->argument_count; i++) {
    arguments[i] = packed + kernel->arguments[i].offset;
  }
  RETURN_IF_ERROR(check_pointers(kernel, arguments));
  RETURN_IF_ERROR(run_catching_faults(&(Grid){kernel, launch->grid, launch->block, arguments}));
  const void* overwritten = find_overwritten_padding();
  if (!overwritten) return hipSuccess;
  return complain(hipErrorIllegalAddress, "kernel %s wrote at %s", kernel->name,
                  describe_address(overwritten));
}

// As on a GPU, a kernel that goes wrong still launches, and the calls after it fail.
int run_launch(const Launch* launch) {
  Kernel* kernel;
  RETURN_IF_ERROR(find_kernel(launch->function, &kernel));
  tally(TALLY_KERNELS, kernel->name);
  set_sticky_error(execute(kernel, launch));
  return hipSuccess;
}

EXPORT int hipModuleLaunchKernel(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z,
                                 unsigned shared_bytes, Handle stream, void** parameters,
                                 void** extra) {
  ENTER_HIP();
  int device;
  RETURN_IF_ERROR(find_stream_device(stream, &device));
  Command command = {COMMAND_LAUNCH,
                     {function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}}};
  RETURN_IF_ERROR(prepare_launch(&command.launch, device, shared_bytes, parameters, extra));
  return submit(stream, &command);
}
