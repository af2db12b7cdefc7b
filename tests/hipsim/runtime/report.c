#include "report.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "calls.h"
#include "handles.h"
#include "memory.h"

typedef struct Count {
  struct Count* next;
  long value;
  char name[];
} Count;

static const char* const kTallyNames[TALLY_COUNT] = {"calls", "kernels", "injected"};
static Count* tallies[TALLY_COUNT];
static char last_complaint[2048];

void tally(Tally which, const char* name) {
  Count** link = &tallies[which];
  while (*link && strcmp((*link)->name, name)) link = &(*link)->next;
  if (!*link) {
    *link = calloc(1, sizeof(Count) + strlen(name) + 1);
    strcpy((*link)->name, name);
  }
  (*link)->value++;
}

void clear_report(void) {
  for (int which = 0; which < TALLY_COUNT; which++) {
    while (tallies[which]) {
      Count* first = tallies[which];
      tallies[which] = first->next;
      free(first);
    }
  }
  last_complaint[0] = 0;
}

static void print_complaint(const char* format, va_list arguments) {
  vsnprintf(last_complaint, sizeof last_complaint, format, arguments);
  fprintf(stderr, "hipsim: %s\n", last_complaint);
}

int complain(int error, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  print_complaint(format, arguments);
  va_end(arguments);
  return error;
}

void die(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  print_complaint(format, arguments);
  va_end(arguments);
  _exit(2);
}

const char* required_setting(const char* name) {
  const char* value = getenv(name);
  if (!value) die("%s is not set: start this command with scripts/hipsim", name);
  return value;
}

static void write_string(FILE* out, const char* text) {
  fputc('"', out);
  for (const unsigned char* at = (const unsigned char*)text; *at; at++) {
    bool plain = *at >= ' ' && *at <= '~' && *at != '"' && *at != '\\';
    fprintf(out, plain ? "%c" : "\\u%04x", *at);
  }
  fputc('"', out);
}

static void write_tally(FILE* out, Tally which) {
  fprintf(out, "\"%s\": {", kTallyNames[which]);
  for (const Count* count = tallies[which]; count; count = count->next) {
    write_string(out, count->name);
    fprintf(out, ": %ld%s", count->value, count->next ? ", " : "");
  }
  fputs("},\n", out);
}

static void write_report(FILE* out) {
  fprintf(out, "{\"live\": {\"allocations\": %ld", live_allocations());
  for (Kind kind = 0; kind < KIND_COUNT; kind++) {
    if (kind_name(kind)) fprintf(out, ", \"%s\": %ld", kind_name(kind), live_handles(kind));
  }
  fputs("},\n", out);
  for (int which = 0; which < TALLY_COUNT; which++) write_tally(out, which);
  fputs("\"complaint\": ", out);
  write_string(out, last_complaint);
  fputs("}\n", out);
}

// The text stays valid until the next call.
EXPORT const char* hipsim_report(void) {
  static char* text;
  size_t size;
  LOCK_UNTIL_RETURN();
  free(text);
  FILE* out = open_memstream(&text, &size);
  write_report(out);
  fclose(out);
  return text;
}

// Children inherit the setting, but exit first, so the file ends up with the parent's report.
__attribute__((destructor)) static void write_report_file(void) {
  const char* path = getenv("HIPSIM_REPORT");
  char* partial;
  if (!path || !*path || asprintf(&partial, "%s.%d", path, getpid()) < 0) return;
  FILE* out = fopen(partial, "w");
  if (out) write_report(out);
  if (!out || fclose(out) || rename(partial, path)) complain(0, "cannot write %s: %m", path);
  free(partial);
}
