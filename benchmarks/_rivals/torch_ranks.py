"""PyTorch in two processes, each with half the cores, which talk through Gloo on loopback."""

import os
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import SupportsFloat

import torch
import torch.distributed as dist

from benchmarks._work import Step

RANKS = 2


class TwoRanks:
    """A `Step` that runs `build(rank)`'s step on both ranks. This process is the last, and its loss is returned.

    The memory that the benchmark reports is this one rank's. The time to the first update includes starting the other.
    """

    def __init__(self, build: Callable[[int], Step]) -> None:
        context, self._folder = torch.multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        self._connection, theirs = context.Pipe()
        self._other = context.Process(target=_first_rank, args=(build, self._folder.name, theirs), daemon=True)
        self._other.start()
        theirs.close()
        self._connection.recv()  # raises if it could not start, where Gloo would wait for half an hour
        self._threads = torch.get_num_threads()
        _join(1, self._folder.name)
        self._step = build(1)

    def __call__(self) -> SupportsFloat:
        self._connection.send(True)
        loss = self._step()
        self._connection.recv()
        return loss

    def close(self) -> None:
        self._connection.send(False)
        dist.destroy_process_group()
        self._other.join()
        self._folder.cleanup()
        torch.set_num_threads(self._threads)


def _first_rank(build: Callable[[int], Step], folder: str, connection: Connection) -> None:
    torch.set_flush_denormal(True)
    connection.send(None)
    _join(0, folder)
    step = build(0)
    while connection.recv():
        step()
        connection.send(None)
    dist.destroy_process_group()


def _join(rank: int, folder: str) -> None:
    torch.set_num_threads(max(torch.get_num_threads() // RANKS, 1))
    torch.manual_seed(rank)  # for dropout masks of its own
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
