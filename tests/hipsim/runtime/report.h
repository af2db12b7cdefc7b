// What the simulator tells a test: complaints on stderr, and a JSON report.
#pragma once

#define PRINTF_LIKE(at) __attribute__((format(printf, at, at + 1)))

typedef enum { TALLY_CALLS, TALLY_KERNELS, TALLY_INJECTED, TALLY_COUNT } Tally;

void tally(Tally which, const char* name);
void clear_report(void);

// Explains why a call fails, and returns `error`.
PRINTF_LIKE(2) int complain(int error, const char* format, ...);

// For a simulator that is set up wrongly, which no error code should hide.
PRINTF_LIKE(1) _Noreturn void die(const char* format, ...);
const char* required_setting(const char* name);
