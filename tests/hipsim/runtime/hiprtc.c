// Forwards to the real hipRTC, and has it embed each program's bitcode in the code object. The
// machine code is unchanged, and the bitcode goes wherever the caller takes the bytes.
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "calls.h"
#include "handles.h"
#include "report.h"

enum { INVALID_INPUT = 3, INVALID_PROGRAM = 4, INTERNAL_ERROR = 11 };

static void* real_function(const char* name) {
  static void* library;
  LOCK_UNTIL_RETURN();
  if (!library) {
    // Resolved first, because the library finds its dependencies beside the path it is opened by.
    char link[PATH_MAX], path[PATH_MAX];
    snprintf(link, sizeof link, "%s/real-hiprtc.so", required_setting("HIPSIM_BUILD"));
    if (!realpath(link, path)) die("the real hipRTC is missing: %m");
    if (!(library = dlopen(path, RTLD_NOW))) die("cannot load the real hipRTC: %s", dlerror());
  }
  return dlsym(library, name);
}

#define REAL(function) ((typeof(&function))real_function(#function))

// The lock is not held during the real call, so that threads can compile side by side.
static int begin_program_call(const char* function, Handle* program) {
  LOCK_UNTIL_RETURN();
  RETURN_IF_ERROR(count_call(function, INTERNAL_ERROR));
  Handle* real = find_object(KIND_PROGRAM, *program);
  if (!real) return complain(INVALID_PROGRAM, "the program does not exist");
  *program = *real;
  return 0;
}

EXPORT const char* hiprtcGetErrorString(int error) { return REAL(hiprtcGetErrorString)(error); }

EXPORT int hiprtcVersion(int* major, int* minor) {
  RETURN_IF_ERROR(count_call(__func__, INTERNAL_ERROR));
  return REAL(hiprtcVersion)(major, minor);
}

EXPORT int hiprtcCreateProgram(Handle* program, const char* source, const char* name,
                               int header_count, const char** headers, const char** header_names) {
  LOCK_UNTIL_RETURN();
  RETURN_IF_ERROR(count_call(__func__, INTERNAL_ERROR));
  Handle real;
  RETURN_IF_ERROR(
      REAL(hiprtcCreateProgram)(&real, source, name, header_count, headers, header_names));
  *(Handle*)create_object(KIND_PROGRAM, sizeof real, program) = real;
  return 0;
}

EXPORT int hiprtcDestroyProgram(Handle* program) {
  LOCK_UNTIL_RETURN();
  int status = count_call(__func__, INTERNAL_ERROR);
  Handle* real = program ? find_object(KIND_PROGRAM, *program) : NULL;
  if (!real) return complain(INVALID_PROGRAM, "the program does not exist");
  int real_status = REAL(hiprtcDestroyProgram)(real);
  destroy_object(KIND_PROGRAM, *program);
  return status ? status : real_status;
}

EXPORT int hiprtcCompileProgram(Handle program, int count, const char** options) {
  RETURN_IF_ERROR(begin_program_call(__func__, &program));
  if (count < 0 || (count && !options)) return INVALID_INPUT;
  const char* extended[count + 2];
  for (int i = 0; i < count; i++) extended[i] = options[i];
  extended[count] = "-Xclang";
  extended[count + 1] = "-fembed-bitcode=all";
  return REAL(hiprtcCompileProgram)(program, count + 2, extended);
}

EXPORT int hiprtcGetLoweredName(Handle program, const char* expression, const char** name) {
  RETURN_IF_ERROR(begin_program_call(__func__, &program));
  return REAL(hiprtcGetLoweredName)(program, expression, name);
}

#define FORWARD(function)                                    \
  EXPORT int function(Handle program, void* argument) {      \
    RETURN_IF_ERROR(begin_program_call(__func__, &program)); \
    return REAL(function)(program, argument);                \
  }

FORWARD(hiprtcAddNameExpression)
FORWARD(hiprtcGetCode)
FORWARD(hiprtcGetCodeSize)
FORWARD(hiprtcGetProgramLog)
FORWARD(hiprtcGetProgramLogSize)
