#include "faults.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#include "../device/thread.h"
#include "memory.h"
#include "report.h"

static const int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};
static struct sigaction earlier_actions[COUNT_OF(kSignals)];
static sigjmp_buf recovery;
static pthread_t launching_thread;
static siginfo_t caught;

static void restore_handlers(void) {
  for (size_t i = 0; i < COUNT_OF(kSignals); i++) sigaction(kSignals[i], &earlier_actions[i], NULL);
}

static void on_signal(int number, siginfo_t* info, void* context) {
  if (!pthread_equal(pthread_self(), launching_thread)) {
    // Not a kernel's doing. It will happen again, and reach whoever handled it before.
    restore_handlers();
    return;
  }
  caught = *info;
  siglongjmp(recovery, 1);
}

static void install_handlers(void) {
  struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_ONSTACK};
  launching_thread = pthread_self();
  for (size_t i = 0; i < COUNT_OF(kSignals); i++)
    sigaction(kSignals[i], &action, &earlier_actions[i]);
}

static bool is_near_shared_array(const Kernel* kernel, const void* address) {
  for (const SharedArray* array = kernel->shared_arrays; array->spans; array++) {
    if ((uintptr_t)address - (uintptr_t)array->spans < 3 * SHARED_SPAN) return true;
  }
  return false;
}

static int explain_signal(const Kernel* kernel) {
  const char *what = "illegal access at ", *where = "";
  int error = hipErrorIllegalAddress;
  if (caught.si_signo != SIGSEGV && caught.si_signo != SIGBUS) {
    what = caught.si_signo == SIGFPE ? "integer division by zero, or its overflow" : "trap";
    error = hipErrorLaunchFailure;
  } else if (caught.si_code == SI_KERNEL) {
    where = "a misaligned or wild address";
  } else if (is_near_shared_array(kernel, caught.si_addr)) {
    where = "an index outside a __shared__ array";
  } else {
    where = describe_address(caught.si_addr);
  }
  const uint32_t *block = hipsim_running.block_id, *thread = hipsim_running.thread->id;
  return complain(error, "kernel %s, block (%u, %u, %u), thread (%u, %u, %u): %s%s", kernel->name,
                  block[0], block[1], block[2], thread[0], thread[1], thread[2], what, where);
}

int run_catching_faults(const Grid* grid) {
  // The handler needs a stack of its own, since the fault may be a thread's overflowing.
  static char handler_stack[1 << 17];
  stack_t earlier_stack;
  sigaltstack(&(stack_t){.ss_sp = handler_stack, .ss_size = sizeof handler_stack}, &earlier_stack);
  install_handlers();
  int status;
  if (sigsetjmp(recovery, 1)) {
    status = explain_signal(grid->kernel);
  } else {
    status = run_grid(grid);
  }
  restore_handlers();
  sigaltstack(&earlier_stack, NULL);
  return status;
}
