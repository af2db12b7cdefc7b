// The part of hipBLASLt's interface that the stand-in has: float32, column-major, one batch.
#pragma once

#include "calls.h"

enum {
  BLAS_SUCCESS = 0,
  BLAS_NOT_INITIALIZED = 1,
  BLAS_INVALID_VALUE = 3,
  BLAS_EXECUTION_FAILED = 5,
  BLAS_INTERNAL_ERROR = 6,
  BLAS_NOT_SUPPORTED = 7,
};
enum { TYPE_FLOAT32 = 0, COMPUTE_FLOAT32 = 2, OP_N = 111, OP_T = 112 };
enum { EPILOGUE_DEFAULT = 1, EPILOGUE_RELU = 2, EPILOGUE_BIAS = 4 };

typedef struct {
  uint64_t rows, columns, leading;
} MatrixLayout;

typedef struct {
  int32_t operation_a, operation_b, epilogue, bias_type;
  const float* bias;
} MatmulDescriptor;

typedef struct {
  uint64_t max_workspace_bytes;
  uint32_t search_mode;
} Preference;

#define ENTER_BLAS()   \
  LOCK_UNTIL_RETURN(); \
  RETURN_IF_ERROR(count_call(__func__, BLAS_INTERNAL_ERROR))
