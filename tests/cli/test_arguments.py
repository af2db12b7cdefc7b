import re
import tracemalloc

import pytest

from dtypesweep.verify.operators import OPERATORS
from tests.helpers import MAMBA, QUICK, TEXT

SCORED = f"--model|{MAMBA}|--text|{TEXT}"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--dtype|flaot16|--backend|rocm", "did you mean float16"),
        ("--dtype|int4,", "unknown dtype ''"),
        ("--scale|group:24", "multiple of 16"),
        ("--scale|row", "tensor, channel or group:N"),
        ("--d-model|10000000", "8192"),
        ("--d-model|0", "--d-model"),
        ("--seq-len|0", "--seq-len"),
        ("--seed|-1", "--seed"),
        ("--batch|16000000|--seq-len|16000000", "limit"),
        ("--d-model|8192|--seq-len|4097", "limit"),
        ("bench|--op|scan|--seed|-1", "--seed"),
        (f"--text|{TEXT}", "--text"),
        ("--max-tokens|5", "--max-tokens"),
        ("--max-kl|0.1", "--text"),
        (f"--model|{MAMBA}|--calibration|{TEXT}", "only with --fit gptq"),
        ("bench|--op|linear|--fit|gptq", "needs a model"),
        (f"--gguf|{TEXT}", "needs a language model"),
        ("--revision|main", "--revision"),
        ("--model|mamba-13m", "mamba-130m"),
        ("--model|mamba-130m|--d-model|8", "--d-model"),
        (f"--model|mamba-130m|--text|{TEXT}", "--tokenizer"),
        ("--backend|cpu|--device|0", "--device"),
        ("--backend|cpu|--require-gpu", "--require-gpu"),
        ("--backend|cpu|--kernels|matrix", "--kernels"),
        ("--set|*.dt_proj=float32", "matches no matrix"),
        ("--set|*", "GLOB=DTYPE"),
        ("--set|*=int7", "int7"),
        ("--output|no/such/folder/r.json", "--output"),
        ("--output|r.xlsx", "--format"),
        ("--plot|p.jpg", ".png or .svg"),
        ("--dry-run|--backend|cpu", "--backend"),
        ("--dtype|int4|check", "after"),
        (f"{SCORED}|--seq-len|1", "--seq-len"),
        (f"{SCORED}|--seed|1", "--seed"),
        (f"{SCORED}|--max-kl|nan", "--max-kl"),
        (f"{SCORED}|--max-size|big", "--max-size"),
        (f"{SCORED}|--max-kl|1|--verify|off", "verified"),
        (f"--model|{MAMBA}|--text|absent.txt", "absent.txt"),
        ("check|--op|linaer", "did you mean linear"),
        ("check|--op|scan|--dtype|int4", "--dtype"),
        ("check|--replay|absent", "absent"),
        ("compile|--arch|mi300", "gfx942"),
        ("bench|--model|smoke", "language model"),
        ("bench|--op|linear|--shape|5", "OUTPUTSxINPUTS"),
        ("bench|--op|linear|--shape|999999x999999", "limit"),
        ("bench|--op|scan|--dtype|int4", "--dtype"),
        ("bench|--op|scan|--heads|7", "does not divide the 5120 channels"),
        ("bench|--op|scan|--heads|80|--groups|3", "does not divide the 80 heads"),
        ("bench|--op|scan|--groups|2", "without --heads"),
        ("bench|--op|linear|--heads|2", "without --op scan"),
        ("bench|--tokens|4", "--tokens"),
        ("sensitivity|--model|smoke", "language model"),
        (f"sensitivity|--model|{MAMBA}|--dtype|all", "one --dtype"),
        ("compare|absent.json|other.json", "absent.json"),
    ],
)
def test_bad_arguments_exit_2(cli, arguments, cause):
    cli(*arguments.split("|")).assert_refused(cause)


def test_a_size_past_the_limit_is_refused_before_anything_is_drawn(cli):
    tracemalloc.start()
    cli("--d-model", 8192, "--seq-len", 4097).assert_refused("limit")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


@pytest.mark.parametrize(
    ("command", "option", "values", "setting"),
    [
        ((), "--scale", ("tensor", "channel"), "scale"),
        ((), "--fit", ("absmax", "mse"), "fit"),
        (("sensitivity",), "--dtype", ("int2", "int8"), "dtype"),
    ],
)
def test_a_repeated_option_warns_and_the_last_wins(cli, command, option, values, setting):
    dtype = () if command else ("--dtype", "int4")
    repeated = option, values[0], option, values[1]
    run = cli(*command, "--model", MAMBA, *QUICK, *dtype, *repeated, "--format", "json")
    assert run.json["settings"][setting] == values[1]
    assert f"{option} is given 2 times" in run.err


def test_version_and_help(cli):
    assert cli("--version").out.startswith("dtypesweep 0.")
    commands = "list doctor check compile bench sensitivity quantize compare"
    assert all(f"  {name} " in cli("-h").out for name in commands.split())


def test_the_help_of_check_names_every_operator(cli):
    assert set(re.findall(r"\w+", cli("check", "--help").out)) >= OPERATORS.keys() > {"linear"}
