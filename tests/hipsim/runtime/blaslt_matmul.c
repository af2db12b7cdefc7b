// hipBLASLt's heuristic and product: D = epilogue(alpha op(A) op(B) + beta C).
#include <string.h>

#include "blaslt.h"
#include "handles.h"
#include "memory.h"
#include "report.h"
#include "streams.h"

enum { WORKSPACE_BYTES = 4096, WORKSPACE_ALIGNMENT = 16 };

typedef struct {
  char data[16];
  size_t max_workspace_bytes;
} Algorithm;

typedef struct {
  Algorithm algorithm;
  size_t workspace_bytes;
  int state;
  float waves;
  int reserved[4];
} HeuristicResult;

typedef struct {
  const MatmulDescriptor* descriptor;
  const MatrixLayout *a, *b, *c, *d;
  uint64_t depth;
} Problem;

static const Algorithm kAlgorithm = {"simulator", WORKSPACE_BYTES};

static int invalid(const char* reason) {
  return complain(BLAS_INVALID_VALUE, "hipBLASLt: %s", reason);
}

static uint64_t rows_of(const MatrixLayout* layout, int operation) {
  return operation == OP_N ? layout->rows : layout->columns;
}

static uint64_t columns_of(const MatrixLayout* layout, int operation) {
  return operation == OP_N ? layout->columns : layout->rows;
}

static size_t index_of(const MatrixLayout* layout, int operation, size_t row, size_t column) {
  return operation == OP_N ? row + column * layout->leading : column + row * layout->leading;
}

static int check_descriptor(const MatmulDescriptor* descriptor) {
  int a = descriptor->operation_a, b = descriptor->operation_b, epilogue = descriptor->epilogue;
  if ((a != OP_N && a != OP_T) || (b != OP_N && b != OP_T)) return invalid("unknown transposition");
  if (epilogue != EPILOGUE_DEFAULT && (!epilogue || epilogue & ~(EPILOGUE_RELU | EPILOGUE_BIAS))) {
    return invalid("the stand-in knows only the bias and ReLU epilogues");
  }
  return descriptor->bias_type == TYPE_FLOAT32 ? BLAS_SUCCESS : invalid("the bias must be float32");
}

static int check_shapes(const Problem* problem) {
  int a = problem->descriptor->operation_a, b = problem->descriptor->operation_b;
  uint64_t rows = problem->d->rows, columns = problem->d->columns;
  bool consistent = rows_of(problem->a, a) == rows && rows_of(problem->b, b) == problem->depth &&
                    columns_of(problem->b, b) == columns && problem->c->rows == rows &&
                    problem->c->columns == columns;
  return consistent ? BLAS_SUCCESS : invalid("the shapes of op(A), op(B), C and D do not agree");
}

static int find_problem(Handle library, Handle descriptor, Handle a, Handle b, Handle c, Handle d,
                        Problem* problem) {
  if (!find_object(KIND_BLAS_HANDLE, library)) return BLAS_NOT_INITIALIZED;
  *problem = (Problem){find_object(KIND_BLAS_MATMUL, descriptor), find_object(KIND_BLAS_LAYOUT, a),
                       find_object(KIND_BLAS_LAYOUT, b), find_object(KIND_BLAS_LAYOUT, c),
                       find_object(KIND_BLAS_LAYOUT, d)};
  if (!problem->descriptor || !problem->a || !problem->b || !problem->c || !problem->d) {
    return invalid("the descriptor or a layout does not exist");
  }
  RETURN_IF_ERROR(check_descriptor(problem->descriptor));
  problem->depth = columns_of(problem->a, problem->descriptor->operation_a);
  return check_shapes(problem);
}

// This succeeds with no results when no algorithm fits the workspace allowed.
EXPORT int hipblasLtMatmulAlgoGetHeuristic(Handle library, Handle descriptor, Handle a, Handle b,
                                           Handle c, Handle d, Handle preference_handle,
                                           int requested, HeuristicResult* results, int* count) {
  *count = 0;
  ENTER_BLAS();
  Problem problem;
  RETURN_IF_ERROR(find_problem(library, descriptor, a, b, c, d, &problem));
  const Preference* preference = find_object(KIND_BLAS_PREFERENCE, preference_handle);
  if (!preference) return invalid("the preference does not exist");
  if (requested < 1 || !results) return invalid("there is no room for a result");
  if (preference->max_workspace_bytes < WORKSPACE_BYTES) return BLAS_SUCCESS;
  results[(*count)++] = (HeuristicResult){kAlgorithm, WORKSPACE_BYTES, BLAS_SUCCESS, 1};
  return BLAS_SUCCESS;
}

static int check_device(const char* name, const void* start, size_t bytes) {
  if (is_device_range(start, bytes)) return BLAS_SUCCESS;
  return complain(BLAS_INVALID_VALUE,
                  "hipBLASLt: %s must be %zu bytes of device memory, but is at %s", name, bytes,
                  describe_address(start));
}

static int check_matrix(const char* name, const float* start, const MatrixLayout* layout) {
  size_t last = index_of(layout, OP_N, layout->rows - 1, layout->columns - 1);
  return check_device(name, start, (last + 1) * sizeof *start);
}

// With no algorithm the library picks one itself, and that one needs no workspace.
static int check_workspace(const Algorithm* algorithm, void* workspace, size_t bytes) {
  if (algorithm && memcmp(algorithm, &kAlgorithm, sizeof kAlgorithm)) {
    return invalid("the algorithm did not come from the heuristic");
  }
  if (algorithm && bytes < WORKSPACE_BYTES) return invalid("the workspace is too small");
  if ((uintptr_t)workspace % WORKSPACE_ALIGNMENT) return invalid("the workspace is misaligned");
  return bytes ? check_device("the workspace", workspace, bytes) : BLAS_SUCCESS;
}

static float dot(const Problem* problem, const float* a, const float* b, size_t row,
                 size_t column) {
  float sum = 0;
  for (size_t k = 0; k < problem->depth; k++) {
    sum += a[index_of(problem->a, problem->descriptor->operation_a, row, k)] *
           b[index_of(problem->b, problem->descriptor->operation_b, k, column)];
  }
  return sum;
}

static void multiply(const Problem* problem, float alpha, const float* a, const float* b,
                     float beta, const float* c, float* d) {
  const MatmulDescriptor* descriptor = problem->descriptor;
  for (size_t column = 0; column < problem->d->columns; column++) {
    for (size_t row = 0; row < problem->d->rows; row++) {
      float value = alpha * dot(problem, a, b, row, column);
      if (beta != 0) value += beta * c[index_of(problem->c, OP_N, row, column)];
      if (descriptor->epilogue & EPILOGUE_BIAS) value += descriptor->bias[row];
      if (descriptor->epilogue & EPILOGUE_RELU && value < 0) value = 0;
      d[index_of(problem->d, OP_N, row, column)] = value;
    }
  }
}

EXPORT int hipblasLtMatmul(Handle library, Handle descriptor, const float* alpha, const float* a,
                           Handle a_layout, const float* b, Handle b_layout, const float* beta,
                           const float* c, Handle c_layout, float* d, Handle d_layout,
                           const Algorithm* algorithm, void* workspace, size_t workspace_bytes,
                           Handle stream) {
  ENTER_BLAS();
  Problem problem;
  RETURN_IF_ERROR(
      find_problem(library, descriptor, a_layout, b_layout, c_layout, d_layout, &problem));
  if (!alpha || !beta || is_device_address(alpha) || is_device_address(beta)) {
    return invalid("alpha and beta must be in host memory");
  }
  RETURN_IF_ERROR(check_matrix("A", a, problem.a));
  RETURN_IF_ERROR(check_matrix("B", b, problem.b));
  RETURN_IF_ERROR(check_matrix("C", c, problem.c));
  RETURN_IF_ERROR(check_matrix("D", d, problem.d));
  if (problem.descriptor->epilogue & EPILOGUE_BIAS) {
    RETURN_IF_ERROR(
        check_device("the bias", problem.descriptor->bias, problem.d->rows * sizeof *d));
  }
  RETURN_IF_ERROR(check_workspace(algorithm, workspace, workspace_bytes));
  if (sticky_error() || refuse_if_capturing(stream, __func__)) return BLAS_EXECUTION_FAILED;
  if (algorithm) memset(workspace, POISON, WORKSPACE_BYTES);
  multiply(&problem, *alpha, a, b, *beta, c, d);
  return BLAS_SUCCESS;
}
