"""Sends a value straight to the stage that uses it, past those that would only hand it on."""

from dataclasses import replace

from jax.extend.core import Var

from ipujax._compiler.program import PhaseCode, StagedProgram
from ipujax._compiler.tracing.equations import Atom, free_variables
from ipujax.schedules._tasks import Link, Phase


def with_shortcuts(program: StagedProgram) -> StagedProgram:
    """The same program with links between any two stages. A schedule for neighbours alone is still valid for it."""
    phases = program.phases
    # What each link carries: the sender's name for a value, and the receiver's.
    messages: dict[Link, list[tuple[Atom, Var]]] = {
        link: list(zip(atoms, phases[link.target].loads[link], strict=True))
        for code in phases.values()
        for link, atoms in code.stores.items()
    }
    for phase in program.serial_order:
        _bypass(phase, phases[phase], messages)
    return replace(
        program,
        phases={
            phase: replace(
                code,
                loads={link: [var for _, var in pairs] for link, pairs in messages.items() if link.target == phase},
                stores={link: [atom for atom, _ in pairs] for link, pairs in messages.items() if link.source == phase},
            )
            for phase, code in phases.items()
        },
    )


def _bypass(phase: Phase, code: PhaseCode, messages: dict[Link, list[tuple[Atom, Var]]]) -> None:
    kept = replace(code, stores={link: atoms for link, atoms in code.stores.items() if link.is_stash})
    used = set(free_variables(code.equations, kept.outputs))
    incoming = [link for link in messages if link.target == phase and not link.is_stash]
    idle = {var: (link.source, atom) for link in incoming for atom, var in messages[link] if var not in used}
    for link in incoming:
        messages[link] = [(atom, var) for atom, var in messages[link] if var in used]
    for link in [link for link in messages if link.source == phase and not link.is_stash]:
        pairs, messages[link] = messages[link], []
        for atom, var in pairs:
            sender, origin = idle.get(atom, (phase, atom)) if isinstance(atom, Var) else (phase, atom)
            messages.setdefault(Link(sender, link.target), []).append((origin, var))
