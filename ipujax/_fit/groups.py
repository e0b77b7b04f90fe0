"""Groups batches into the calls that take them to the devices."""

from collections.abc import Callable, Iterator

from ipujax._fit.feed import Item


def in_groups(items: Iterator[Item], size: int, left: Callable[[], float], keep_whole: bool) -> Iterator[list[Item]]:
    """Runs of `size` batches of one shape. Other batches come singly, so that a shape has two programs at most.

    The batches before a bad one still come, as they would one at a time, unless their group is to be kept whole.
    """
    group: list[Item] = []
    try:
        for item in items:
            if group and item.batch.signature != group[0].batch.signature:
                yield from ([single] for single in group)
                group = []
            group.append(item)
            if left() < size:
                yield from ([single] for single in group)
                group = []
            elif len(group) == size:
                yield group
                group = []
    except Exception:
        if not keep_whole:
            yield from ([single] for single in group)
        raise
    yield from ([single] for single in group)
