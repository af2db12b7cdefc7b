"""Rewrites optimised AMDGPU IR, as text, into IR that the host can compile."""

from __future__ import annotations

import re

from .convergence import mark_positions

_KERNEL = "@hipsim.kernel"
_INTRINSIC = re.compile(r"@llvm\.(amdgcn\.[\w.]+)")
_SHARED = re.compile(r"^(@\S+) = .*addrspace\(3\) global (.+) (?:undef|poison), align (\d+)$", re.M)
# Must match SHARED_SPAN in runtime/kernel.h.
_SHARED_SPAN = 65536

_REMOVALS = (
    r"^(?:; ModuleID|source_filename|target |attributes |@llvm\.(?:compiler\.)?used).*$",
    r"^@__hip_cuid_.*$",
    # Attribute groups call cross-lane operations pure, and the host would move them about.
    r" #\d+(?=,| \{| !| comdat|$)",
    r",? ?addrspace\(\d+\)",
    r" byref\([^)]*\)",
    r" immarg\b",
    # Other threads write through the same pointers while this one waits at a barrier.
    r"(?<= )noalias ",
    r", !(?:noalias|alias\.scope) !\d+",
)


class UnsupportedError(Exception):
    """The kernel uses something that the simulator lacks."""


def rewrite_for_host(module: str, kernel: str, known_intrinsics: set[str]) -> str:
    _refuse_unsupported(module, known_intrinsics)
    module = re.sub(rf"@{re.escape(kernel)}(?![\w.$])", _KERNEL, module)
    module = mark_positions(module)
    entry = _entry_point(module)
    module = _guard_shared_arrays(module) + entry
    module = re.sub(r"^define .*amdgpu_kernel ", "define internal ", module, flags=re.M)
    for pattern in _REMOVALS:
        module = re.sub(pattern, "", module, flags=re.M)
    module = re.sub(r"\baddrspacecast\b", "bitcast", module)
    module = re.sub(r'syncscope\("[^"]*"\)', 'syncscope("singlethread")', module)
    return _INTRINSIC.sub(lambda match: "@" + _shim_name(match[1]), module)


def _shim_name(intrinsic: str) -> str:
    return intrinsic.replace(".", "_")


def _refuse_unsupported(module: str, known_intrinsics: set[str]) -> None:
    used = set(_INTRINSIC.findall(module))
    unknown = sorted(f"llvm.{name}" for name in used if _shim_name(name) not in known_intrinsics)
    if unknown:
        raise UnsupportedError(f"the simulator lacks the intrinsic {', '.join(unknown)}")
    if re.search(r'\bcall .* asm [a-z ]*"[^"]', module):
        raise UnsupportedError("the simulator cannot run inline assembly")
    if re.search(r"= external .*addrspace\(3\) global", module):
        raise UnsupportedError("the simulator lacks dynamic shared memory")


def _guard_shared_arrays(module: str) -> str:
    """Gives each __shared__ array three spans of its own, and puts it at the end of the second.

    The runtime finds them in a table, protects the outer spans and poisons the array.
    """
    rows: list[str] = []

    def relocate(match: re.Match[str]) -> str:
        name, array, alignment = match.groups()
        spans = f"@hipsim.spans.{len(rows)}"
        rows.append(f"ptr {spans}, ptr {name}, ")
        aligned = f"{{ [0 x <{alignment} x i8>], {array} }}"
        end = f"ptr getelementptr (i8, ptr {spans}, i64 {2 * _SHARED_SPAN})"
        return (
            f"{spans} = internal global [{3 * _SHARED_SPAN} x i8] zeroinitializer, align 4096\n"
            f"{name} = internal alias {array}, ptr getelementptr ({aligned}, {end}, i64 -1)"
        )

    module = _SHARED.sub(relocate, module)
    table = f"[{2 * len(rows) + 2} x ptr] [{''.join(rows)}ptr null, ptr null]"
    return f"{module}\n@hipsim_shared_arrays = constant {table}\n"


def _entry_point(module: str) -> str:
    """Returns a function that calls the kernel, given an array of pointers to its arguments."""
    signature = re.search(rf"^define .*{re.escape(_KERNEL)}\((.*)$", module, re.M)
    if signature is None:
        raise UnsupportedError("the kernel is missing from its bitcode")
    body, arguments = [], []
    for index, parameter in enumerate(_split_parameters(signature[1])):
        declared = parameter.rsplit(" ", 1)[0]
        body.append(f"%slot{index} = getelementptr ptr, ptr %arguments, i64 {index}")
        body.append(f"%address{index} = load ptr, ptr %slot{index}")
        if "byref(" in declared:
            arguments.append(f"{declared} %address{index}")
        else:
            value_type = re.findall(r"^(?:<.*>|\[.*\]|\S+)", declared)[0]
            body.append(f"%value{index} = load {value_type}, ptr %address{index}")
            arguments.append(f"{declared} %value{index}")
    body += [f"call void {_KERNEL}({', '.join(arguments)})", "ret void"]
    return "define void @hipsim_entry(ptr %arguments) {\n" + "\n".join(body) + "\n}\n"


def _split_parameters(text: str) -> list[str]:
    """Splits at the outermost commas, up to the parenthesis that closes the list."""
    parameters, depth, start = [], 0, 0
    for index, character in enumerate(text):
        depth += (character in "([{<") - (character in ")]}>")
        if depth < 0 or (depth == 0 and character == ","):
            parameters.append(text[start:index].strip())
            start = index + 1
        if depth < 0:
            break
    return [parameter for parameter in parameters if parameter]
