"""Numbers the points at which threads meet, so that the lanes of a wave can reconverge.

Hardware finishes a branch or a loop for every lane before any lane goes past it. The scheduler
does likewise by always releasing the lanes at the lowest position. That needs positions that
follow the control flow, with each loop's blocks together and a position for each loop's end.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

Graph = dict[str, list[str]]

_FUNCTION = re.compile(r"^(define [^\n]*\{\n)(.*?)^\}", re.M | re.S)
_MEETING = re.compile(
    r"^.*call .*@llvm\.amdgcn\.(?:s\.barrier|wave\.barrier|ds\.bpermute|mfma|wmma)", re.M
)
_TERMINATOR = re.compile(r"^  (?:br|switch) ", re.M)
_DECLARATIONS = "declare void @hipsim_reach(i32)\ndeclare void @hipsim_end_iteration(i32)\n"


def mark_positions(module: str) -> str:
    positions = itertools.count(1)

    def mark(function: re.Match[str]) -> str:
        if not _MEETING.search(function[2]):
            return function[0]
        return function[1] + _Marker(function[2], positions).marked_body() + "}"

    return _FUNCTION.sub(mark, module) + _DECLARATIONS


class _Marker:
    def __init__(self, body: str, positions: Iterator[int]) -> None:
        self._positions = positions
        self._blocks = {_label(block): block for block in body.split("\n\n")}
        self._successors = {
            label: re.findall(r"label %([\w.$-]+)", block) for label, block in self._blocks.items()
        }

    def marked_body(self) -> str:
        self._mark_region(self._successors, next(iter(self._blocks)))
        return "\n\n".join(self._blocks.values())

    def _mark_region(self, graph: Graph, entry: str) -> None:
        for component in _components_in_order(graph, entry):
            first = component[0]
            if len(component) > 1 or first in graph[first]:
                self._mark_loop(graph, component)
            else:
                self._blocks[first] = _MEETING.sub(self._mark_meeting, self._blocks[first])

    def _mark_meeting(self, call: re.Match[str]) -> str:
        return f"  call void @hipsim_reach(i32 {next(self._positions)})\n{call[0]}"

    def _mark_loop(self, graph: Graph, loop: list[str]) -> None:
        if not any(_MEETING.search(self._blocks[label]) for label in loop):
            return
        header, inside = loop[0], set(loop[1:])
        self._mark_region({at: [to for to in graph[at] if to in inside] for at in loop}, header)
        end = f"  call void @hipsim_end_iteration(i32 {next(self._positions)})\n\\g<0>"
        for latch in (label for label in loop if header in graph[label]):
            self._blocks[latch] = _TERMINATOR.sub(end, self._blocks[latch])


def _label(block: str) -> str:
    """The entry block has no label."""
    match = re.match(r"([\w.$-]+):", block)
    return match[1] if match else ""


def _components_in_order(graph: Graph, entry: str) -> Iterator[list[str]]:
    """Yields the strongly connected components in topological order, each with its entry first."""
    order = _reverse_postorder(graph, entry)
    predecessors: Graph = {label: [] for label in order}
    for label in order:
        for successor in graph[label]:
            predecessors[successor].append(label)
    taken: set[str] = set()
    for first in order:
        if first in taken:
            continue
        component = [first]
        taken.add(first)
        for label in component:
            found = [at for at in dict.fromkeys(predecessors[label]) if at not in taken]
            taken.update(found)
            component.extend(found)
        yield component


def _reverse_postorder(graph: Graph, entry: str) -> list[str]:
    """Not recursive: an unrolled kernel can be thousands of blocks deep."""
    finished, seen, path = [], {entry}, [entry]
    while path:
        successor = next((label for label in graph[path[-1]] if label not in seen), None)
        if successor is None:
            finished.append(path.pop())
        else:
            seen.add(successor)
            path.append(successor)
    return finished[::-1]
