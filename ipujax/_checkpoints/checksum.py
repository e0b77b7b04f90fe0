"""A checksum of an array that does not depend on how the array is cut into parts.

Each element's bits are multiplied by an odd number that depends on the element's index, and the products are
added modulo 2**64. So processes can sum their own parts separately, under any layout, and a change to any one
element always shows. Checkpoints store these sums, so the arithmetic must never change.
"""

import numpy as np

from ipujax._state.arrays import HeldArray, Part

MODULUS = 2**64


def checksum_of_whole(array: np.ndarray) -> int:
    return checksum_of_part(Part(tuple(slice(0, length) for length in array.shape), array))


def checksum_of_own_parts(array: HeldArray) -> int:
    """This process's term of the array's checksum."""
    return sum(map(checksum_of_part, array.parts())) % MODULUS


def checksum_of_part(part: Part) -> int:
    # Words of at most 32 bits, so that changes to the top bits of two elements cannot cancel.
    words = np.ascontiguousarray(part.values)[..., None].view(f"u{min(part.values.itemsize, 4)}")
    total = words.reshape(*part.values.shape, words.shape[-1])
    for axis, span in reversed(list(enumerate([*part.region, slice(0, total.shape[-1])]))):
        if total.shape[-1] == 1 and axis == part.values.ndim:  # an element of one word needs no factor of its own
            total = total[..., 0]
        else:
            total = np.einsum("...i,i->...", total, _odd_factors(axis, span), dtype=np.uint64)
    return int(total)


def _odd_factors(axis: int, span: slice) -> np.ndarray:
    """One for each index, scrambled as in the SplitMix64 generator."""
    x = (np.arange(span.start, span.stop, dtype=np.uint64) + np.uint64((axis << 48) + 1)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return (x ^ (x >> 31)) | 1
