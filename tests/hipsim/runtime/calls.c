#include "calls.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "devices.h"
#include "report.h"

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static bool configured;
static int fault;
bool loses_captured_memsets, matrix_cores_round_down;
static struct {
  char function[64];
  long nth, seen;
  int code;
} injection;

static void set_injection(const char* function, long nth, int code) {
  snprintf(injection.function, sizeof injection.function, "%s", function ? function : "");
  injection.nth = nth;
  injection.seen = 0;
  injection.code = code;
}

static bool is_on(const char* variable) {
  const char* setting = getenv(variable);
  return setting && !strcmp(setting, "1");
}

static void read_settings(void) {
  loses_captured_memsets = is_on("HIPSIM_LOSE_MEMSETS");
  matrix_cores_round_down = is_on("HIPSIM_ROUND_DOWN");
  const char* setting = getenv("HIPSIM_FAIL");
  char function[64] = "";
  long nth = 1;
  int code = 0;
  if (setting && *setting) {
    int fields = sscanf(setting, "%63[^:]:%ld:%d", function, &nth, &code);
    if (fields < 1 || (fields == 1 && strchr(setting, ':')) || nth < 0) {
      die("HIPSIM_FAIL must be FUNCTION[:NTH[:CODE]], not '%s'", setting);
    }
  }
  set_injection(function, nth, code);
  configure_devices();
  configured = true;
}

int lock_runtime(void) {
  pthread_mutex_lock(&mutex);
  if (!configured) read_settings();
  return 0;
}

void unlock_runtime(int* unused) { pthread_mutex_unlock(&mutex); }

int count_call(const char* function, int usual_error) {
  LOCK_UNTIL_RETURN();
  tally(TALLY_CALLS, function);
  if (strcmp(injection.function, function) && strcmp(injection.function, "*")) return 0;
  const char* device = getenv("HIPSIM_FAIL_DEVICE");
  if (device && atoi(device) != current_device()) return 0;
  if (injection.nth && ++injection.seen != injection.nth) return 0;
  tally(TALLY_INJECTED, function);
  while (injection.code == -2) pause();
  if (injection.code < 0) abort();
  return injection.code ? injection.code : usual_error;
}

int begin_hip_call(const char* function) {
  RETURN_IF_ERROR(count_call(function, hipErrorUnknown));
  return device_count() ? fault : hipErrorNoDevice;
}

void set_sticky_error(int error) {
  if (!fault) fault = error;
}

int sticky_error(void) { return fault; }

EXPORT void hipsim_fail(const char* function, long nth, int code) {
  LOCK_UNTIL_RETURN();
  set_injection(function, nth, code);
}

EXPORT void hipsim_reset(void) {
  LOCK_UNTIL_RETURN();
  fault = hipSuccess;
  clear_report();
  read_settings();
}
