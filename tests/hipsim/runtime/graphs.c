#include "graphs.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"
#include "handles.h"
#include "report.h"
#include "streams.h"

typedef struct {
  Handle handle;
  Command command;
} Node;

// Also an executable graph, whose nodes are copies that keep the handles of their originals.
typedef struct {
  int device;
  size_t count;
  Node* nodes;
} Graph;

typedef struct {
  Dim3 block;
  void** extra;
  Handle function;
  Dim3 grid;
  void** parameters;
  unsigned shared_bytes;
} KernelNodeParams;

static int unknown(const char* what) {
  return complain(hipErrorInvalidValue, "the %s does not exist", what);
}

Handle create_graph(int device) {
  Handle handle;
  Graph* graph = create_object(KIND_GRAPH, sizeof *graph, &handle);
  graph->device = device;
  return handle;
}

Handle append_node(Handle handle, const Command* command) {
  Graph* graph = find_object(KIND_GRAPH, handle);
  graph->nodes = realloc(graph->nodes, (graph->count + 1) * sizeof(Node));
  Node* node = &graph->nodes[graph->count++];
  node->command = *command;
  create_object(KIND_GRAPH_NODE, 1, &node->handle);
  return node->handle;
}

bool destroy_graph(Handle handle) {
  Graph* graph = find_object(KIND_GRAPH, handle);
  if (!graph) return false;
  for (size_t i = 0; i < graph->count; i++) destroy_object(KIND_GRAPH_NODE, graph->nodes[i].handle);
  free(graph->nodes);
  return destroy_object(KIND_GRAPH, handle);
}

EXPORT int hipGraphDestroy(Handle graph) {
  ENTER_HIP_RELEASE(status);
  return destroy_graph(graph) ? status : unknown("graph");
}

static bool is_in_hip_python(void* code) {
  Dl_info library;
  return dladdr(code, &library) && strstr(library.dli_fname, "rocm/bindings/");
}

// The real runtime writes `*count` entries, padding with nulls. hip-python 10 gives it room for one
// and an uninitialised count. That would work or corrupt memory by chance, so it is always refused.
EXPORT int hipGraphGetNodes(Handle handle, Handle* nodes, size_t* count) {
  ENTER_HIP();
  if (is_in_hip_python(__builtin_return_address(0))) {
    return complain(hipErrorInvalidValue,
                    "hip-python's hipGraphGetNodes passes an uninitialised capacity: use "
                    "hipStreamGetCaptureInfo_v2 after the launch, or call it through ctypes");
  }
  Graph* graph = find_object(KIND_GRAPH, handle);
  if (!graph) return unknown("graph");
  for (size_t i = 0; nodes && i < *count; i++) {
    nodes[i] = i < graph->count ? graph->nodes[i].handle : NULL;
  }
  if (!nodes || *count > graph->count) *count = graph->count;
  return hipSuccess;
}

EXPORT int hipGraphInstantiateWithFlags(Handle* result, Handle handle, unsigned long long flags) {
  ENTER_HIP();
  Graph* graph = find_object(KIND_GRAPH, handle);
  if (!graph) return unknown("graph");
  if (flags) return complain(hipErrorInvalidValue, "the simulator knows no instantiation flags");
  Graph* executable = create_object(KIND_GRAPH_EXEC, sizeof *executable, result);
  *executable = (Graph){graph->device, graph->count, calloc(graph->count, sizeof(Node))};
  for (size_t i = 0; i < graph->count; i++) executable->nodes[i] = graph->nodes[i];
  return hipSuccess;
}

EXPORT int hipGraphExecDestroy(Handle handle) {
  ENTER_HIP_RELEASE(status);
  Graph* executable = find_object(KIND_GRAPH_EXEC, handle);
  if (!executable) return unknown("executable graph");
  free(executable->nodes);
  destroy_object(KIND_GRAPH_EXEC, handle);
  return status;
}

static Launch* find_launch(Graph* graph, Handle node) {
  for (Node* each = graph->nodes; each < graph->nodes + graph->count; each++) {
    if (each->handle == node && each->command.kind == COMMAND_LAUNCH) return &each->command.launch;
  }
  return NULL;
}

EXPORT int hipGraphExecKernelNodeSetParams(Handle handle, Handle node,
                                           const KernelNodeParams* given) {
  ENTER_HIP();
  Graph* executable = find_object(KIND_GRAPH_EXEC, handle);
  if (!executable) return unknown("executable graph");
  if (!find_object(KIND_GRAPH_NODE, node)) return unknown("node, or the graph that it came from,");
  Launch* old = find_launch(executable, node);
  if (!old) return complain(hipErrorInvalidValue, "the node is not a kernel node of this graph");
  if (!given || !given->function) return complain(hipErrorInvalidValue, "the function is not set");
  Launch launch = {given->function, given->grid, given->block};
  RETURN_IF_ERROR(prepare_launch(&launch, executable->device, given->shared_bytes,
                                 given->parameters, given->extra));
  *old = launch;
  return hipSuccess;
}

EXPORT int hipGraphLaunch(Handle handle, Handle stream) {
  ENTER_HIP();
  Graph* executable = find_object(KIND_GRAPH_EXEC, handle);
  if (!executable) return unknown("executable graph");
  RETURN_IF_ERROR(refuse_if_capturing(stream, __func__));
  for (size_t i = 0; i < executable->count && !sticky_error(); i++) {
    if (loses_captured_memsets && executable->nodes[i].command.kind == COMMAND_FILL) continue;
    RETURN_IF_ERROR(run_command(&executable->nodes[i].command));
  }
  return hipSuccess;
}
