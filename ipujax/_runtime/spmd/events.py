"""Names a job in a CPU profiler's trace, whose events do not show named scopes.

An event is called after the primitive that its operation came from, unless that was fused. So a job begins with a tiny
operation that is never fused, a sort, which comes from a primitive of the job's name. A call around the job would
lose its name to the partitioner, and jaxlib 0.10 would copy its buffers.
"""

from functools import cache

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir


def announce(name: str, number: jax.Array) -> jax.Array:
    """The same number, by way of an event of that name."""
    return _sort_called(name).bind(number + jax.lax.iota(number.dtype, 2))[0]


@cache
def _sort_called(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda pair: pair)
    mlir.register_lowering(primitive, _lower)
    return primitive


def _lower(_: mlir.LoweringRuleContext, pair: ir.Value) -> list[ir.Value]:
    sort = stablehlo.SortOp([pair.type], [pair], dimension=0)
    element = ir.RankedTensorType.get([], ir.RankedTensorType(pair.type).element_type)
    comparator = sort.comparator.blocks.append(element, element)
    with ir.InsertionPoint(comparator):
        first, second = comparator.arguments
        stablehlo.return_([stablehlo.compare(first, second, stablehlo.ComparisonDirectionAttr.get("LT"))])
    return list(sort.results)
