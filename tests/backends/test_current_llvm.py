"""The kernels under a current LLVM, as ROCm 7 has, and on chips that hipRTC 6.3 doesn't know."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from dtypesweep.backends.gpu.rocm import RocmDriver, amd_target
from dtypesweep.commands.compile import catalogue
from dtypesweep.formats.registry import select_dtypes
from dtypesweep.formats.storage import Storage
from dtypesweep.parallel import core_count
from tests.helpers import CURRENT_CLANG, CURRENT_TOOLCHAIN, python
from tests.hipsim.launcher import find_toolchain

pytestmark = [pytest.mark.toolchain, pytest.mark.current_llvm]

ONE_OF_EACH_KIND = "float16,bfloat16,fp8e4m3,mxfp4,nf4,int3,uint4,ternary,binary,q4_k"
IN_EVERY_RUN = "gfx950", "gfx942", "gfx1201"
OTHERS = "gfx908", "gfx1102", "gfx1150", "gfx1200"
PRINT_HEADER = """if True:
    import ctypes, sys
    library = ctypes.CDLL(sys.argv[1])
    size = ctypes.c_uint32.in_dll(library, "__hipRTC_header_size").value
    print((ctypes.c_char * size).in_dll(library, "__hipRTC_header").value.decode())"""


def pytest_generate_tests(metafunc):
    everything = metafunc.config.getoption("everything")
    metafunc.parametrize("arch", IN_EVERY_RUN + OTHERS * everything)


@pytest.fixture
def header(tmp_path):
    """What hipRTC puts before every program."""
    builtins = find_toolchain() / "lib" / "libhiprtc-builtins.so"
    (tmp_path / "header.h").write_text(python("-c", PRINT_HEADER, builtins).out)
    return tmp_path / "header.h"


def test_every_kernel_compiles_without_spills(arch, header):
    target, driver = amd_target(arch), RocmDriver()
    command = [
        CURRENT_CLANG,
        *("--no-default-config", "--cuda-device-only", "--no-gpu-bundle-output", "-nogpuinc"),
        *("-D__HIPCC_RTC__", f"-D__AMDGCN_WAVEFRONT_SIZE={target.wave}", "-Wno-gnu-line-marker"),
        f"--rocm-device-lib-path={CURRENT_TOOLCHAIN}/device/lib/amdgcn/bitcode",
        *("-include", header, *driver.options(target), "-x", "hip", "-"),
    ]

    def spills(numbered):
        number, program = numbered
        output = "-o", header.with_name(f"{number}.co")
        source = program.source(target)
        done = subprocess.run([*command, *output], input=source, capture_output=True, text=True)
        kernels = driver.resources(done.stderr)
        assert done.returncode == 0 and kernels, f"{program}: {done.stderr[-2000:]}"
        return [(str(program), kernel) for kernel in kernels if kernel.spilled_bytes]

    storages = [Storage.of(dtype, "group:128") for dtype in select_dtypes(ONE_OF_EACH_KIND)]
    with ThreadPoolExecutor(core_count()) as pool:
        found = pool.map(spills, enumerate(catalogue(target, storages)))
    assert [spill for some in found for spill in some] == []
