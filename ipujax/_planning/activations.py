"""Finds the largest activations, with the layer and the source line that make them."""

from collections import Counter

from jax.extend.core import Var

from ipujax._graph.equations import bytes_of, is_product, nested, shape_of, variables
from ipujax._graph.phases import PhaseCode
from ipujax._graph.source import source_line
from ipujax._graph.staged import StagedProgram
from ipujax._reports.memory import Activation
from ipujax._reports.stages import layer_of
from ipujax.schedules._tasks import Kind, Phase

_LISTED = 8


def largest_activations(program: StagedProgram) -> dict[Activation, int]:
    """With how many alike there are."""
    found = Counter[Activation]()
    for stage in range(max(phase.stage for phase in program.phases) + 1):
        code = program.phases[Phase(Kind.FORWARD, stage)]
        layers, makers = _layers(program, code), {var: e for e in code.equations for var in e.outvars}
        kept = [
            var for link, atoms in code.stores.items() if link.is_stash for var in variables(atoms) if var in makers
        ]
        passing = [var for var, equation in makers.items() if is_product(equation) or any(nested(equation))]
        for var in sorted(kept or passing, key=lambda var: -bytes_of([shape_of(var)]))[: 8 * _LISTED]:
            shape, line = shape_of(var), source_line(makers[var])
            found[Activation(bytes_of([shape]), f"{shape.dtype}{list(shape.shape)}", stage, layers[var], line)] += 1
    return dict(sorted(found.items(), key=lambda item: -item[0].size * item[1])[:_LISTED])


def _layers(program: StagedProgram, code: PhaseCode) -> dict[Var, str]:
    """For each value, the last layer whose weights went into it."""
    of_weights = {var: layer_of(name) for var, name in program.traced.weight_names(code.inputs).items()}
    of_data = dict.fromkeys((*code.inputs, *(v for own in code.loads.values() for v in own)), (-1, "-"))
    for index, equation in enumerate(code.equations):
        operands = variables(equation.invars)
        own = [of_weights[var] for var in operands if var in of_weights]
        earlier = [of_data[var] for var in operands if var in of_data and var not in of_weights]
        if own and not earlier:
            of_weights |= dict.fromkeys(equation.outvars, own[0])
        elif earlier:
            of_data |= dict.fromkeys(equation.outvars, (index, own[0]) if own else max(earlier))
    made = (var for equation in code.equations for var in equation.outvars)
    return {var: of_weights.get(var) or of_data.get(var, (-1, "-"))[1] for var in made}
