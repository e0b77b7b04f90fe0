"""For each line "METHOD SEED" that it reads, it forks two processes of two writers, and prints how they ended.

python writers.py FOLDER
"""

import os
import random
import signal
import sys
import threading
import traceback
from itertools import count
from pathlib import Path

import numpy as np

import ipujax
import ipujax._training.checkpoints.orbax_arrays  # once, and not in every fork


def model_of(value):
    return {name: np.full(5000, value, np.float32) for name in "abc"}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def keep_writing(write, path):
    try:
        while True:
            write(path)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def write_until_killed(folder, seed, method):
    draw, renames = random.Random(seed), count(1)
    trainers = [ipujax.Trainer(model_of(draw.randrange(1, 10**6))) for _ in range(2)]
    fatal, timer = draw.randrange(1, 8), threading.Timer(draw.uniform(0, 0.1), die)
    end = die if seed % 2 else timer.start  # a timer alone would hardly ever strike between two renames
    sys.addaudithook(lambda event, _: event == "os.rename" and next(renames) == fatal and end())
    signal.alarm(120)  # a deadlock then shows as another signal
    for trainer in trainers:
        threading.Thread(target=keep_writing, args=(getattr(trainer, method), folder / method)).start()
    threading.Event().wait()


if __name__ == "__main__":
    for line in sys.stdin:
        method, seed = line.split()
        children = []
        for index in range(2):
            if not (child := os.fork()):  # safe, as this process has started neither JAX's threads nor TensorStore's
                write_until_killed(Path(sys.argv[1]), 2 * int(seed) + index, method)
            children.append(child)
        print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children), flush=True)
