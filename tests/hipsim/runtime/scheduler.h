// Runs a grid, one block at a time, with a fiber for each thread.
#pragma once

#include "kernel.h"

typedef struct {
  const Kernel* kernel;
  Dim3 blocks, threads;
  void** arguments;
} Grid;

int run_grid(const Grid* grid);
