// A unit of work on a stream: run at once, or kept as the node of a graph.
#pragma once

#include "hip.h"

enum { MAX_ARGUMENT_BYTES = 4096 };

typedef struct {
  Handle function;
  Dim3 grid, block;
  uint8_t arguments[MAX_ARGUMENT_BYTES];
} Launch;

typedef struct {
  enum { COMMAND_LAUNCH, COMMAND_FILL, COMMAND_COPY } kind;
  Launch launch;
  void* destination;
  const void* source;
  size_t bytes;
  int value;
  bool involves_host;
} Command;

// In launch.c. Checks the limits, and copies the arguments from `parameters` or `extra`.
int prepare_launch(Launch* launch, int device, unsigned shared_bytes, void** parameters,
                   void** extra);
int run_launch(const Launch* launch);

// In transfers.c.
int run_transfer(const Command* command);

static inline int run_command(const Command* command) {
  return command->kind == COMMAND_LAUNCH ? run_launch(&command->launch) : run_transfer(command);
}
