"""How long llama.cpp takes to decode in each type, as a multiple of its time in q4_k.

benchmarks/llama_type_times.py measured these with a current build, on two cores of an AMD EPYC with
AVX-512. They only tip the choice between types that are nearly equal, so rough ones do.
"""

from dtypesweep.formats.storage import Storage

_TIMES = {"float32": 3.5, "float16": 2.1, "bfloat16": 2.3, "q8_0": 1.9, "q6_k": 1.8}
_TIMES |= {"q5_k": 1.9, "q5_1": 1.9, "q5_0": 1.9, "q4_k": 1.0, "q4_1": 1.7, "q4_0": 1.0}
_TIMES |= {"mxfp4": 1.1, "iq4_nl": 1.0, "iq4_xs": 1.7, "q3_k": 1.7, "q2_k": 1.0}
_TIMES |= {"iq3_s": 4.2, "iq3_xxs": 2.8, "iq2_s": 2.2, "iq2_xs": 2.5, "iq2_xxs": 2.6}


def decoding_time(storage: Storage) -> float:
    return _TIMES[storage.dtype.name]
