// The part of hipRTC that the product uses, over a current clang, for the chips that the real
// hipRTC doesn't know. The launcher defines CLANG, and CLANG_OPTIONS, a file of options.
#include <errno.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SUCCESS = 0, COMPILATION_FAILED = 6 };

typedef struct {
  char* data;
  size_t bytes;
} Buffer;

typedef struct {
  char* source;
  Buffer code, log;
} Program;

// Closes the file. A zero follows the bytes.
static Buffer contents(FILE* file) {
  fseek(file, 0, SEEK_END);
  size_t bytes = ftell(file);
  char* data = calloc(bytes + 1, 1);
  rewind(file);
  bytes = fread(data, 1, bytes, file);
  fclose(file);
  return (Buffer){data, bytes};
}

static int run_clang(char** command, FILE* source, FILE* code, FILE* log) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, fileno(source), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, fileno(code), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, fileno(log), STDERR_FILENO);
  pid_t child;
  int status = posix_spawn(&child, CLANG, &actions, NULL, command, environ);
  posix_spawn_file_actions_destroy(&actions);
  if (status) return status;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  return status;
}

int hiprtcCompileProgram(Program* program, int count, char** options) {
  // The header's own way to the width of a wave went with ROCm 7.
  char* wave = "-D__AMDGCN_WAVEFRONT_SIZE=64";
  char* command[count + 4];
  for (int i = 0; i < count; i++) {
    command[i + 3] = options[i];
    if (strstr(options[i], "arch=gfx1")) wave = "-D__AMDGCN_WAVEFRONT_SIZE=32";
  }
  memcpy(command, (char*[]){CLANG, "@" CLANG_OPTIONS, wave}, 3 * sizeof(char*));
  command[count + 3] = NULL;
  FILE *source = tmpfile(), *code = tmpfile(), *log = tmpfile();
  fputs(program->source, source);
  rewind(source);
  int status = run_clang(command, source, code, log);
  fclose(source);
  program->code = contents(code);
  program->log = contents(log);
  program->log.bytes++;
  return status ? COMPILATION_FAILED : SUCCESS;
}

int hiprtcVersion(int* major, int* minor) {
  *major = __clang_major__;
  *minor = __clang_minor__;
  return SUCCESS;
}

int hiprtcCreateProgram(Program** program, const char* source, const char* name, int header_count,
                        const char** headers, const char** header_names) {
  *program = calloc(1, sizeof **program);
  (*program)->source = strdup(source);
  return SUCCESS;
}

int hiprtcDestroyProgram(Program** program) {
  free((*program)->source);
  free((*program)->code.data);
  free((*program)->log.data);
  free(*program);
  return SUCCESS;
}

#define GETTERS(Name, field)                                   \
  int hiprtcGet##Name##Size(Program* program, size_t* bytes) { \
    *bytes = program->field.bytes;                             \
    return SUCCESS;                                            \
  }                                                            \
  int hiprtcGet##Name(Program* program, char* into) {          \
    memcpy(into, program->field.data, program->field.bytes);   \
    return SUCCESS;                                            \
  }

GETTERS(Code, code)
GETTERS(ProgramLog, log)
