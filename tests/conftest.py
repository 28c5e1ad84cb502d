import os
import signal

# Tests run in several processes, and their tensors are tiny.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A shell's background job ignores Ctrl-C, and so would the scripts that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

collect_ignore = ["cases"]
