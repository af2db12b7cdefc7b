// hipBLASLt's handle, layouts, descriptors and preferences.
#include <string.h>

#include "blaslt.h"
#include "devices.h"
#include "handles.h"
#include "report.h"

enum { DESC_TRANSA, DESC_TRANSB, DESC_EPILOGUE, DESC_BIAS_POINTER, DESC_BIAS_DATA_TYPE };
enum { PREF_SEARCH_MODE, PREF_MAX_WORKSPACE_BYTES };

static int unknown_object(const char* function) {
  return complain(BLAS_INVALID_VALUE, "%s: the object does not exist", function);
}

static int unsupported(const char* what) {
  return complain(BLAS_NOT_SUPPORTED, "the stand-in hipBLASLt lacks %s", what);
}

#define DEFINE_DESTROY(function, kind)                                       \
  EXPORT int function(Handle handle) {                                       \
    LOCK_UNTIL_RETURN();                                                     \
    int status = count_call(__func__, BLAS_INTERNAL_ERROR);                  \
    return destroy_object(kind, handle) ? status : unknown_object(__func__); \
  }

DEFINE_DESTROY(hipblasLtDestroy, KIND_BLAS_HANDLE)
DEFINE_DESTROY(hipblasLtMatrixLayoutDestroy, KIND_BLAS_LAYOUT)
DEFINE_DESTROY(hipblasLtMatmulDescDestroy, KIND_BLAS_MATMUL)
DEFINE_DESTROY(hipblasLtMatmulPreferenceDestroy, KIND_BLAS_PREFERENCE)

EXPORT int hipblasLtCreate(Handle* handle) {
  ENTER_BLAS();
  if (!device_count()) return BLAS_NOT_INITIALIZED;
  create_object(KIND_BLAS_HANDLE, 1, handle);
  return BLAS_SUCCESS;
}

EXPORT int hipblasLtMatrixLayoutCreate(Handle* handle, int type, uint64_t rows, uint64_t columns,
                                       int64_t leading) {
  ENTER_BLAS();
  if (type != TYPE_FLOAT32) return unsupported("types other than float32");
  if (!rows || !columns || leading < 0 || (rows | columns | leading) > INT32_MAX) {
    return complain(BLAS_INVALID_VALUE, "a layout's sizes must be positive 32-bit integers");
  }
  if ((uint64_t)leading < rows) {
    return complain(BLAS_INVALID_VALUE, "leading dimension %ld is less than %lu rows", leading,
                    rows);
  }
  MatrixLayout* layout = create_object(KIND_BLAS_LAYOUT, sizeof *layout, handle);
  *layout = (MatrixLayout){rows, columns, leading};
  return BLAS_SUCCESS;
}

EXPORT int hipblasLtMatmulDescCreate(Handle* handle, int compute_type, int scale_type) {
  ENTER_BLAS();
  if (compute_type != COMPUTE_FLOAT32 || scale_type != TYPE_FLOAT32) {
    return unsupported("types other than float32");
  }
  MatmulDescriptor* descriptor = create_object(KIND_BLAS_MATMUL, sizeof *descriptor, handle);
  *descriptor = (MatmulDescriptor){OP_N, OP_N, EPILOGUE_DEFAULT, TYPE_FLOAT32};
  return BLAS_SUCCESS;
}

EXPORT int hipblasLtMatmulPreferenceCreate(Handle* handle) {
  ENTER_BLAS();
  create_object(KIND_BLAS_PREFERENCE, sizeof(Preference), handle);
  return BLAS_SUCCESS;
}

static int set_field(void* field, size_t field_bytes, const void* value, size_t bytes) {
  if (!value || bytes != field_bytes) {
    return complain(BLAS_INVALID_VALUE, "the attribute takes %zu bytes, not %zu", field_bytes,
                    value ? bytes : 0);
  }
  memcpy(field, value, bytes);
  return BLAS_SUCCESS;
}

#define SET(field) set_field(&(field), sizeof(field), value, bytes)

EXPORT int hipblasLtMatmulDescSetAttribute(Handle handle, int attribute, const void* value,
                                           size_t bytes) {
  ENTER_BLAS();
  MatmulDescriptor* descriptor = find_object(KIND_BLAS_MATMUL, handle);
  if (!descriptor) return unknown_object(__func__);
  switch (attribute) {
    case DESC_TRANSA:
      return SET(descriptor->operation_a);
    case DESC_TRANSB:
      return SET(descriptor->operation_b);
    case DESC_EPILOGUE:
      return SET(descriptor->epilogue);
    case DESC_BIAS_POINTER:
      return SET(descriptor->bias);
    case DESC_BIAS_DATA_TYPE:
      return SET(descriptor->bias_type);
  }
  return unsupported("this attribute");
}

EXPORT int hipblasLtMatmulPreferenceSetAttribute(Handle handle, int attribute, const void* value,
                                                 size_t bytes) {
  ENTER_BLAS();
  Preference* preference = find_object(KIND_BLAS_PREFERENCE, handle);
  if (!preference) return unknown_object(__func__);
  switch (attribute) {
    case PREF_SEARCH_MODE:
      return SET(preference->search_mode);
    case PREF_MAX_WORKSPACE_BYTES:
      return SET(preference->max_workspace_bytes);
  }
  return unsupported("this attribute");
}
