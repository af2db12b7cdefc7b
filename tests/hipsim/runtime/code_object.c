#include "code_object.h"

#include <elf.h>
#include <stdlib.h>
#include <string.h>

#include "msgpack.h"
#include "report.h"

enum { MACHINE_AMDGPU = 224, NOTE_METADATA = 32, KEY_BYTES = 64 };

static bool find_section(const uint8_t* image, const char* name, Elf64_Shdr* section) {
  Elf64_Ehdr header;
  Elf64_Shdr names;
  memcpy(&header, image, sizeof header);
  const uint8_t* table = image + header.e_shoff;
  memcpy(&names, table + header.e_shstrndx * sizeof names, sizeof names);
  for (int i = 0; i < header.e_shnum; i++) {
    memcpy(section, table + i * sizeof *section, sizeof *section);
    if (!strcmp((const char*)image + names.sh_offset + section->sh_name, name)) return true;
  }
  return false;
}

static bool find_metadata(const uint8_t* image, Reader* reader) {
  Elf64_Shdr section;
  Elf64_Nhdr note;
  if (!find_section(image, ".note", &section)) return false;
  const uint8_t *at = image + section.sh_offset, *end = at + section.sh_size;
  while (at + sizeof note <= end) {
    memcpy(&note, at, sizeof note);
    const uint8_t* body = at + sizeof note + (note.n_namesz + 3) / 4 * 4;
    *reader = (Reader){body, body + note.n_descsz};
    if (note.n_type == NOTE_METADATA) return reader->end <= end;
    at = body + (note.n_descsz + 3) / 4 * 4;
  }
  return false;
}

static void read_argument(Reader* reader, Kernel* kernel) {
  Argument argument = {0};
  char key[KEY_BYTES], kind[KEY_BYTES] = "";
  for (size_t left = read_number(reader); left && !reader->failed; left--) {
    read_string(reader, key, sizeof key);
    if (!strcmp(key, ".offset")) {
      argument.offset = read_number(reader);
    } else if (!strcmp(key, ".size")) {
      argument.bytes = read_number(reader);
    } else if (!strcmp(key, ".value_kind")) {
      read_string(reader, kind, sizeof kind);
    } else {
      skip_value(reader);
    }
  }
  if (!strncmp(kind, "hidden_", strlen("hidden_"))) return;
  argument.is_pointer = !strcmp(kind, "global_buffer");
  reader->failed |= kernel->argument_count == MAX_ARGUMENTS;
  if (!reader->failed) kernel->arguments[kernel->argument_count++] = argument;
}

static void read_kernel(Reader* reader, Kernel* kernel) {
  char key[KEY_BYTES];
  for (size_t left = read_number(reader); left && !reader->failed; left--) {
    read_string(reader, key, sizeof key);
    if (!strcmp(key, ".name")) {
      read_string(reader, kernel->name, sizeof kernel->name);
    } else if (!strcmp(key, ".args")) {
      for (size_t n = read_number(reader); n && !reader->failed; n--) read_argument(reader, kernel);
    } else if (!strcmp(key, ".max_flat_workgroup_size")) {
      kernel->max_threads = read_number(reader);
    } else if (!strcmp(key, ".group_segment_fixed_size")) {
      kernel->shared_bytes = read_number(reader);
    } else if (!strcmp(key, ".wavefront_size")) {
      kernel->wave_size = read_number(reader);
    } else {
      skip_value(reader);
    }
  }
}

static void read_kernels(Reader* reader, CodeObject* object) {
  for (size_t left = read_number(reader); left && !reader->failed; left--) {
    object->kernels = realloc(object->kernels, (object->kernel_count + 1) * sizeof(Kernel));
    Kernel* kernel = memset(&object->kernels[object->kernel_count++], 0, sizeof *kernel);
    read_kernel(reader, kernel);
  }
}

static bool read_metadata(Reader* reader, CodeObject* object) {
  char key[KEY_BYTES], triple[NAME_BYTES] = "";
  for (size_t left = read_number(reader); left && !reader->failed; left--) {
    read_string(reader, key, sizeof key);
    if (!strcmp(key, "amdhsa.kernels")) {
      read_kernels(reader, object);
    } else if (!strcmp(key, "amdhsa.target")) {
      read_string(reader, triple, sizeof triple);
    } else {
      skip_value(reader);
    }
  }
  const char* target = strstr(triple, "gfx");
  if (target) strcpy(object->target, target);
  return target && !reader->failed;
}

static bool is_for_amdgpu(const uint8_t* image) {
  return !strncmp((const char*)image, ELFMAG, SELFMAG) &&
         image[offsetof(Elf64_Ehdr, e_machine)] == MACHINE_AMDGPU;
}

int read_code_object(const uint8_t* image, CodeObject* object) {
  Reader reader;
  Elf64_Shdr section;
  *object = (CodeObject){0};
  if (!is_for_amdgpu(image) || !find_metadata(image, &reader) || !read_metadata(&reader, object)) {
    return complain(hipErrorInvalidImage, "the image is not an AMDGPU code object");
  }
  if (!find_section(image, ".llvmbc", &section)) {
    return complain(hipErrorInvalidImage, "the code object was not compiled under the simulator");
  }
  object->bitcode = (Bitcode){malloc(section.sh_size), section.sh_size};
  memcpy(object->bitcode.data, image + section.sh_offset, section.sh_size);
  return hipSuccess;
}

void free_code_object(CodeObject* object) {
  free(object->kernels);
  free(object->bitcode.data);
}
