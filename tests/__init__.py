import os

# Set before NumPy loads, and inherited by the test workers, which already fill every core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The tests start Python hundreds of times, and each start would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
