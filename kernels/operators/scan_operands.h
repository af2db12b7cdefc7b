// What both scans take. `Scan` in dtypesweep/backends/operators.py has the shapes.

struct Operands {
  View u, delta, a_log, b, c, state, skip, delta_bias, gate, out;
  int length, groups, group_channels, head_channels;
  float least_delta, greatest_delta;
};
