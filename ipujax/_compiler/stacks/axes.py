"""Which operations work on each index of an axis by itself, so that they can be done a band at a time."""

from math import prod

from jax.extend.core import JaxprEqn

from ipujax._compiler.tracing.equations import Parameters, shape_of
from ipujax._util.arrays import is_key

_ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp conj
    convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le
    log log1p logistic lt max min mul name ne neg nextafter not optimization_barrier or pow real reduce_precision rem
    round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt
    square stop_gradient sub tan tanh xor
    """.split()  # noqa: SIM905
)
# They keep their operands' leading axes, and may add or remove later ones.
_ON_KEYS = ("random_bits", "random_fold_in", "random_seed", "random_split", "random_unwrap", "random_wrap")
REDUCTIONS = ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or")
_SHAPE_PARAMETERS = {"broadcast_in_dim": "shape", "reshape": "new_sizes", "slice": "limit_indices"}


def operand_axes(equation: JaxprEqn, axis: int) -> list[int | None] | None:
    """For each operand, the axis that becomes the result's `axis`, or None if every index needs the whole operand.

    The answer is None if the operation mixes or moves the indices of that axis, or is not known here.
    """
    if len(equation.outvars) != 1 or equation.effects:
        return None
    name, parameters = equation.primitive.name, equation.params
    shapes, result = [shape_of(atom).shape for atom in equation.invars], shape_of(equation.outvars[0]).shape
    if name in _ELEMENTWISE or (name in _ON_KEYS and axis < max(map(len, shapes)) and _draws_by_key(equation)):
        return [axis if shape[axis : axis + 1] == (result[axis],) else None for shape in shapes]
    if name in ("slice", "concatenate") and all(shape[axis] == result[axis] for shape in shapes):
        return [axis] * len(shapes)
    if name == "transpose":
        return [parameters["permutation"][axis]]
    if name == "broadcast_in_dim":
        sources = enumerate(parameters["broadcast_dimensions"])
        return [next((i for i, to in sources if to == axis and shapes[0][i] == result[axis]), None)]
    if name == "squeeze" or name in REDUCTIONS:
        gone = parameters["dimensions" if name == "squeeze" else "axes"]
        return [[i for i in range(len(shapes[0])) if i not in gone][axis]]
    if name == "reshape" and parameters["dimensions"] is None:
        [shape], before = shapes, prod(result[:axis])
        same = [i for i, n in enumerate(shape) if n == result[axis] and prod(shape[:i]) == before]
        return [same[0]] if same else None
    if name == "dot_general":
        contracted, batched = parameters["dimension_numbers"]
        lhs, rhs = ([i for i in range(len(shapes[s])) if i not in (*contracted[s], *batched[s])] for s in (0, 1))
        return list([*zip(*batched, strict=True), *((i, None) for i in lhs), *((None, i) for i in rhs)][axis])
    return None


def _draws_by_key(equation: JaxprEqn) -> bool:
    """Threefry does. A batch of "rbg" keys draws all its numbers from the first."""
    shapes = map(shape_of, (*equation.invars, *equation.outvars))
    return all(str(shape.dtype) == "key<fry>" for shape in shapes if is_key(shape))


def resized(equation: JaxprEqn, axis: int, length: int) -> Parameters:
    """The parameters for a result of that length along `axis`."""
    parameters = dict(equation.params)
    if (name := _SHAPE_PARAMETERS.get(equation.primitive.name)) is not None:
        parameters[name] = with_entry(parameters[name], axis, length)
    return parameters


def with_entry(entries: tuple[int, ...], axis: int, entry: int) -> tuple[int, ...]:
    return (*entries[:axis], entry, *entries[axis + 1 :])
