// Turns a crash inside a kernel into a complaint and an error code.
#pragma once

#include "scheduler.h"

int run_catching_faults(const Grid* grid);
