"""Which executor `Layout(executor="auto")` takes."""

from ipujax._state.outline import StateOutline

EXECUTORS = ("auto", "spmd", "mpmd")

# A task must take several times as long as Python needs to dispatch it. benchmarks/executors.py checks the figure.
_LEAST_FLOPS = 1.5e8
# Lock-step moves every weight between devices twice in an update. This is the price of a byte, in FLOPs.
_FLOPS_PER_BYTE = 100


def choose_executor(outline: StateOutline, devices: int, tasks: int, flops: float, weight_bytes: int) -> str:
    """`tasks` and `flops` are those of one replica in one update."""
    hides_dispatch = flops + _FLOPS_PER_BYTE * weight_bytes >= _LEAST_FLOPS * tasks
    return "mpmd" if devices > 1 and hides_dispatch and not outline.searches_line else "spmd"


def require_suitable(executor: str, outline: StateOutline) -> None:
    if executor == "mpmd" and outline.searches_line:
        raise ValueError(
            "This optimizer searches along a line, so it runs the whole pipeline again from inside its own compiled "
            "loop. That cannot be done when each device has its own programs. Use executor='spmd' or 'auto', "
            "and no stage mesh."
        )
