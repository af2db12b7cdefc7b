// Graphs. Capture from one stream only ever makes a chain of nodes.
#pragma once

#include "commands.h"

Handle create_graph(int device);
Handle append_node(Handle graph, const Command* command);
bool destroy_graph(Handle graph);
