"""Python imports this at the start of each program that `zoo.start_python` starts."""

import gc
import os

# Importing JAX and tracing make millions of objects, and collecting as often as usual takes a fifth of a short run.
if os.environ.get("IPUJAX_TEST_RARE_GC"):
    gc.set_threshold(50_000, 20, 20)
