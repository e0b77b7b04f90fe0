"""What each release made public is still there.

At a release, `python THIS_FILE` prints its record. Add that to the JSON file, under the release's commit.
"""

import inspect
import json
from importlib import import_module
from pathlib import Path

import pytest

RECORD = Path(__file__).with_name("released_interface.json")
MODULES = ("", ".optim", ".nn", ".models", ".data", ".callbacks", ".schedules", ".metrics")
EXPERIMENTS = ("lstm_split", "imdb", "fashion_cnn", "gradient_normalisation", "ema_regression", "transformer")
EXPERIMENTS += ("finetune",)


def shown(default):
    """A default that is an object, such as a `Layout`, has its own defaults checked under its own name."""
    if isinstance(default, str | int | float | tuple | Path | None):
        return repr(default).replace("PosixPath", "Path")
    return getattr(default, "__name__", type(default).__name__)


def parameters_of(function):
    """Each as "name", "name=default" or, if it can be given only by keyword, "*name=default"."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a property, a constant or a built-in
        return []
    return [
        "*" * (each.kind is each.KEYWORD_ONLY)
        + each.name
        + f"={shown(each.default)}" * (each.default is not each.empty)
        for each in parameters
    ]


def interface():
    found = {}
    for module in (import_module(f"ipujax{suffix}") for suffix in MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            classes = [each for each in getattr(value, "__mro__", ()) if each.__module__.startswith("ipujax")]
            members = {member for each in classes for member in vars(each) if member[0] != "_" or member == "__call__"}
            found[path] = parameters_of(value.__init__ if "__init__" in getattr(value, "__dict__", ()) else value)
            found |= {f"{path}.{member}": parameters_of(getattr(value, member)) for member in sorted(members)}
    for name in EXPERIMENTS:
        actions = import_module(f"experiments.{name}").parser._actions
        flags = [(flag, action) for action in actions for flag in action.option_strings or [action.dest]]
        found[f"experiments.{name}"] = [f"*{flag}={shown(action.default)}" for flag, action in flags]
    return found


def still_accepts(released, today):
    """A parameter may gain a default, and new ones must have one. Those without a "*" keep their positions."""

    def keeps(old, new):
        return old.lstrip("*") in (new.lstrip("*"), new.lstrip("*").partition("=")[0])

    positional = [old for old in released if old[0] != "*"]
    in_place = [new for new in today if new[0] != "*"][: len(positional)]
    added = [new for new in today if not any(keeps(old, new) for old in released)]
    return (
        len(in_place) == len(positional)
        and all(map(keeps, positional, in_place))
        and all(any(keeps(old, new) for new in today) for old in released)
        and all("=" in new for new in added)
    )


def test_the_released_names_parameters_defaults_and_flags_remain():
    releases, today = json.loads(RECORD.read_text()), interface()
    broken = {
        (commit, name): today.get(name)
        for commit, released in releases.items()
        for name, old in released.items()
        if name not in today or not still_accepts(old, today[name])
    }
    assert broken == {}


@pytest.mark.parametrize("today", [["b=1", "a"], ["a", "b=2"], ["a", "*b=1"], ["a"], ["a", "b"], ["a", "b=1", "*c"]])
def test_a_break_would_be_noticed(today):
    assert still_accepts(["a", "b=1"], ["a=0", "b=1", "*c=2"])
    assert not still_accepts(["a", "b=1"], today)


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in interface().items()) + "\n}")
