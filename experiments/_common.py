"""The options, output and error handling that all experiments share."""

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import jax
import pooch

import ipujax

LAYOUT_OPTIONS = [field.name for field in fields(ipujax.Layout) if field.name != "devices"]
# The reference programs run as they did on IPUs.
LOCK_STEP = ipujax.Layout(executor="spmd")


def user_path(text: str) -> Path:
    """A shell leaves the tilde in `--option=~/name`."""
    if re.match(r"[A-Za-z][\w+.-]+://", text):  # `Path` would take it for a local folder named "gs:"
        raise argparse.ArgumentTypeError(
            f"{text} is a URL, but only local files are read and written. Mount the storage as a folder, or use a "
            "local one and copy it."
        )
    return Path(os.path.expanduser(text))


@contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    """For a block that imports optional packages."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ValueError(
            f"{purpose} needs the {(error.name or '').partition('.')[0]} package. Install the {extra} extra: "
            f'pip install ".[{extra}]"'
        ) from error


def at_least(minimum: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, got {text}")
        return int(text)

    return whole_number


def devices(text: str) -> list[int]:
    return [int(part) for part in text.strip("[]").split(",")]


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _split(text: str) -> int | list[str]:
    return int(text) if text.isdigit() else _names(text)


def _stage_mesh(text: str) -> dict[str, int]:
    axes = [axis.partition("=") for axis in _names(text)]
    if not axes or not all(size.strip().isdecimal() for _, _, size in axes):
        raise argparse.ArgumentTypeError(f"must give each axis a name and a size, as in model=2; got {text}")
    if len(sizes := {name.strip(): int(size) for name, _, size in axes}) < len(axes):
        raise argparse.ArgumentTypeError(f"names an axis twice: {text}")
    return sizes


def _budget(text: str) -> float | str:
    with suppress(ValueError):
        return float(text)
    return text


def _recompute(text: str) -> bool | str:
    if text not in ("stages", "layers"):
        raise argparse.ArgumentTypeError(f"takes no value, or else stages or layers; got {text}")
    return text == "stages" or text


def _with_recompute_spelled_out(words: list[str]) -> list[str]:
    """In "--recompute mixed", the second word is fashion_cnn's precision."""
    pairs = zip(words, [*words[1:], ""], strict=False)
    return [
        f"{word}=stages" if word == "--recompute" and after in ("mixed", "float32") else word for word, after in pairs
    ]


def _profile_file(text: str) -> Path:
    if (path := user_path(text)).suffix.lower() not in (".json", ".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"must end in .json, .png, .svg or .pdf; got {text}")
    return path


def make_parser(
    name: str, summary: str | None, micro_batches: int | None, epochs: int | None = None
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m experiments.{name}", description=summary, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument_group("every experiment").add_argument
    add("--seed", type=at_least(0), default=0, help="for whatever is random: weights, dropout, data order")
    add("--updates", type=at_least(1), metavar="N", help="train for exactly N updates")
    add("--micro-batches", type=at_least(1), default=micro_batches, metavar="N", help="per update, over all replicas")
    add("--plan", action="store_true", help="print stages, memory and timeline instead of training")
    add("--plan-for", metavar="GPU", help="as --plan, for GPUs such as H100 that this machine need not have")
    add(
        "--profile",
        nargs="?",
        const=True,
        type=_profile_file,
        metavar="FILE",
        help="measure an update, and save it as a Chrome trace (.json) or a picture; it trains too only with --updates",
    )
    add("--json", type=user_path, metavar="FILE", help="write losses, seconds_per_update, peak_bytes and more")
    if epochs is not None:
        parser.add_argument("--epochs", type=at_least(1), help=f"default: {epochs}")
        parser.set_defaults(default_epochs=epochs)
    add = parser.add_argument_group("layout: changes time and memory, never the weights").add_argument
    add("--replicas", type=at_least(1), metavar="N")
    add("--schedule", help="grouped, interleaved, sequential, gpipe, 1f1b, zero_bubble, dualpipe_v or phased")
    add("--executor", help="spmd (all devices in lock-step), mpmd (each runs its own programs) or auto")
    add("--device-mapping", type=devices, metavar="0,1", help="the device of each stage")
    add("--split", type=_split, metavar="N|PATH,PATH", help="a number of stages, or the weights that begin them")
    add("--stage-mesh", type=_stage_mesh, metavar="model=2", help="split each stage over a mesh of devices")
    add(
        "--recompute",
        nargs="?",
        const=True,
        type=_recompute,
        metavar="stages|layers",
        help="keep only the inputs of each stage, which is the default, or of each layer",
    )
    add("--shard-optimizer-state", action="store_true", default=None, help="split it over the replicas")
    add("--shard-weights", action="store_true", default=None, help="split the weights over the replicas too")
    add("--offload", type=_names, metavar="optimizer,ema,weights,stash", help="keep these in host memory")
    add("--budget", type=_budget, metavar="BYTES|80GB|GC2|GC200|Bow", help="refuse a layout that needs more per device")
    return parser


def choose_layout(
    args: argparse.Namespace, default: ipujax.Layout, stages: int, most_devices: int = 1
) -> ipujax.Layout:
    """The experiment's layout with the given options, and enough devices for it or for a search of `most_devices`."""
    given = {name: value for name in LAYOUT_OPTIONS if (value := getattr(args, name)) is not None}
    if args.split is not None:
        stages = args.split if isinstance(args.split, int) else len(args.split) + 1
        given.setdefault("device_mapping", None)
    if args.stage_mesh is not None or args.shard_weights or {"weights", "stash"}.intersection(args.offload or ()):
        given.setdefault("executor", "auto")
    layout = replace(default, **given)
    depth = (max(layout.device_mapping or range(stages)) + 1) * math.prod((layout.stage_mesh or {}).values())
    if args.plan_for is not None:
        return replace(layout, devices=_described(args.plan_for, max(layout.replicas * depth, most_devices)))
    ipujax.configure(ipus=layout.replicas * depth)
    with suppress(RuntimeError):  # too late if JAX has started, as in a notebook, and only speed depends on it
        ipujax.configure(ipus=layout.replicas * depth, spare_thread=depth > 1 and layout.executor == "spmd")
    return layout


def _described(name: str, count: int) -> list[jax.Device]:
    try:
        return ipujax.describe_gpus(name, count)
    except RuntimeError as error:
        raise ValueError(str(error)) from None


def duration(args: argparse.Namespace, updates_per_epoch: int) -> dict[str, Any]:
    """The arguments of `fit` for --epochs or --updates."""
    if args.updates is None:
        return {"epochs": getattr(args, "epochs", None) or getattr(args, "default_epochs", 1)}
    if getattr(args, "epochs", None):
        raise ValueError("--epochs and --updates both say how long to train. Give one of them.")
    return {"epochs": math.ceil(args.updates / updates_per_epoch), "max_updates": args.updates}


def refuse_with(args: argparse.Namespace, option: str, *unused: str) -> None:
    if given := [name for name in unused if getattr(args, name, None) not in (None, False)]:
        raise ValueError(f"--{given[0].replace('_', '-')} has no effect with {option}. Leave one of them out.")


def figures(plan: ipujax.Plan, history: ipujax.History | None = None, /, **more: object) -> dict[str, Any]:
    return {
        "losses": [] if history is None else history.per_update["loss"],
        "seconds_per_update": None if history is None else history.seconds_per_update,
        "peak_bytes": plan.peak_bytes,
        "temporary_bytes": plan.memory.temporary_bytes,
        **more,
    }


def show_plan(args: argparse.Namespace, plan: ipujax.Plan) -> dict[str, object]:
    refuse_with(args, "--plan", "updates", "epochs", "checkpoint_dir", "profile")
    print(plan)
    return figures(plan)


def show_profile(args: argparse.Namespace, trainer: ipujax.Trainer, batch: object, *unused: str) -> dict[str, object]:
    """The run's results, or none if it is to go on and train. Only training uses the `unused` options."""
    trains = bool(args.updates or getattr(args, "epochs", None))
    if not trains:
        refuse_with(args, "--profile and no --updates", "checkpoint_dir", *unused)
    print(profile := trainer.profile(batch))
    if isinstance(args.profile, Path):
        profile.save(args.profile)
        print(f"Saved the profile as {args.profile}.")
    if trains:
        return {}
    return figures(trainer.plan(batch), seconds_per_update=profile.seconds, stage_seconds=profile.stage_seconds)


def run(parser: argparse.ArgumentParser, main: Callable[[argparse.Namespace], dict[str, object]]) -> None:
    args = parser.parse_args(_with_recompute_spelled_out(sys.argv[1:]))
    args.plan |= args.plan_for is not None
    for option, path in (("--json", args.json), ("--profile", args.profile)):
        if isinstance(path, Path) and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"{option} needs a file in a folder that exists, not {path}")
    if args.json is not None and isinstance(args.profile, Path) and args.json.resolve() == args.profile.resolve():
        parser.error("--json and --profile name the same file. Give each its own.")
    # JAX cannot read back a program for described devices, and warns each time that it finds one.
    if jax.config.values["jax_compilation_cache_dir"] is None and args.plan_for is None:
        jax.config.update("jax_compilation_cache_dir", str(pooch.os_cache("ipujax") / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        results = main(args)
        if args.json is not None and jax.process_index() == 0:
            args.json.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    except (ValueError, FloatingPointError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
