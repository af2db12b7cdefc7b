// How the host calls a kernel. dtypesweep/backends/cpu/launches.py is the twin.
//
// A kernel is a struct of operands, whose fields all take 8 bytes, with a method
// `run(task, scratch)`. No task may depend on another, or on which thread runs it.

#include "cpu/vectors.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

#define KERNEL(name, Operands)                                                      \
  EXPORTED void name(const Operands* shared, i64 first, i64 end, Floats* scratch) { \
    const Operands operands = *shared;                                              \
    for (i64 task = first; task < end; ++task) operands.run(task, scratch);         \
  }
