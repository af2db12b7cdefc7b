"""What AMD's compilers make of the kernel that decodes one token."""

import pytest

from tests.helpers import python
from tests.hipsim.launcher import environment

pytestmark = pytest.mark.toolchain

# Each way of storing scales, and codes of each width of load.
ONE_OF_EACH_KIND = "float32,float16,int8,int5,uint4,nf4,mxfp4,nvfp4,q8_0,q6_k,q4_k,q4_1,q4_0"


@pytest.mark.parametrize(
    "arch", ["gfx942", "gfx1100", pytest.param("gfx950", marks=pytest.mark.current_llvm)]
)
def test_a_third_of_the_loop_runs_between_any_load_and_its_wait(request, arch):
    everything = request.config.getoption("everything")
    dtypes = "all,extended,gguf,nvfp4" if everything else ONE_OF_EACH_KIND
    run = python("-m", "tests.rocm.disassembly", arch, dtypes, base=environment(arch))
    assert run.code == 0, run.err
    assert len(run.json) == (53 if everything else 13)
    assert {k: found for k, found in run.json.items() if 3 * found["overlap"] < found["loop"]} == {}
