// Switching between the stacks of simulated threads, on x86-64.
#pragma once

#include "../device/thread.h"

// Leaves saving registers to the compiler, and jumps instead of returning: a return to another
// stack would be mispredicted every time.
static inline __attribute__((always_inline)) void switch_context(Context* from, Context* to) {
  __asm__ volatile(
      "lea 1f(%%rip), %%rax\n"
      "mov %%rsp, 0(%0)\n"
      "mov %%rbp, 8(%0)\n"
      "mov %%rax, 16(%0)\n"
      "mov 0(%1), %%rsp\n"
      "mov 8(%1), %%rbp\n"
      "jmp *16(%1)\n"
      "1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
        "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
        "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
}

// The stack pointer with which the index-th thread of a block enters its first function.
void* initial_stack_pointer(unsigned index);
