import os

# Tests run in several processes, and their tensors are tiny.
os.environ.setdefault("OMP_NUM_THREADS", "1")

collect_ignore = ["cases"]
