// Has the retarget package build a kernel for the host, unless that is cached, and loads it.
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernel.h"
#include "report.h"

// 64-bit FNV-1a.
static uint64_t hash(const void* data, size_t bytes) {
  uint64_t value = 0xcbf29ce484222325;
  for (size_t i = 0; i < bytes; i++) value = (value ^ ((const uint8_t*)data)[i]) * 0x100000001b3;
  return value;
}

static void run_retarget(Kernel* kernel, char* output, int input, int log) {
  char* python = (char*)required_setting("HIPSIM_PYTHON");
  char* command[] = {python, "-E", "-S", "-m", "retarget", kernel->name, output, NULL};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addchdir_np(&actions, required_setting("HIPSIM_BUILD"));
  posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, log, STDERR_FILENO);
  pid_t child;
  int error = posix_spawn(&child, python, &actions, NULL, command, environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error) dprintf(log, "cannot run %s: %s", python, strerror(error));
  while (!error && waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
}

static int build(Kernel* kernel, char* output) {
  int input = memfd_create("bitcode", MFD_CLOEXEC), log = memfd_create("log", MFD_CLOEXEC);
  char reason[1500] = "";
  if (pwrite(input, kernel->bitcode.data, kernel->bitcode.bytes, 0) > 0) {
    run_retarget(kernel, output, input, log);
  }
  ssize_t length = pread(log, reason, sizeof reason - 1, 0);
  if (length > 0 && reason[length - 1] == '\n') reason[length - 1] = 0;
  close(input);
  close(log);
  if (!access(output, R_OK)) return hipSuccess;
  return complain(hipErrorNotSupported, "cannot simulate kernel %s: %s", kernel->name, reason);
}

int build_for_host(Kernel* kernel) {
  if (kernel->entry) return hipSuccess;
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/kernels/%016lx-%016lx.so", required_setting("HIPSIM_BUILD"),
           hash(kernel->bitcode.data, kernel->bitcode.bytes),
           hash(kernel->name, strlen(kernel->name)));
  if (access(path, R_OK)) RETURN_IF_ERROR(build(kernel, path));
  void* library = dlopen(path, RTLD_NOW);
  if (!library) return complain(hipErrorNotSupported, "kernel %s: %s", kernel->name, dlerror());
  kernel->entry = dlsym(library, "hipsim_entry");
  kernel->shared_arrays = dlsym(library, "hipsim_shared_arrays");
  for (const SharedArray* array = kernel->shared_arrays; array->spans; array++) {
    mprotect(array->spans, SHARED_SPAN, PROT_NONE);
    mprotect(array->spans + 2 * SHARED_SPAN, SHARED_SPAN, PROT_NONE);
  }
  return hipSuccess;
}
