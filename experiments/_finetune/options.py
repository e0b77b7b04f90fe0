"""The program's options, and the combinations that make no sense."""

import argparse
import math

from experiments._common import at_least, make_parser, refuse_with, user_path
from experiments._data.corpus import add_data_options

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UPDATES, SEQ_LEN, HELD_OUT_ROWS, NEW_TOKENS = 100, 128, 32, 32
FULL_RATE, LORA_RATE = 5e-5, 1e-3


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, got {text}")
    return float(text)


def number_from_zero(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be 0 or a positive number, got {text}")
    return float(text)


def updates_or_share(text: str) -> float:
    if (number := number_from_zero(text)) > 1 and not number.is_integer():
        raise argparse.ArgumentTypeError(f"must be a whole number of updates, or a share below 1; got {text}")
    return number


def finetune_parser(summary: str | None) -> argparse.ArgumentParser:
    parser = make_parser("finetune", summary, micro_batches=4)
    add = parser.add_argument
    add("--model", default=MODEL, metavar="NAME|DIR", help="a Hugging Face name or a folder; default: %(default)s")
    add_data_options(parser)
    add("--preview", type=at_least(1), metavar="N", help="show the first N texts as the model will see them, and stop")
    add("--validation", type=user_path, metavar="PATH", help="like --data, but only scored; no rows are then held out")
    add("--held-out-rows", type=at_least(0), metavar="N", help=f"default: a fifth, up to {HELD_OUT_ROWS}")
    add("--seq-len", type=at_least(1), metavar="N", help=f"tokens in a row; default: {SEQ_LEN}, or the model's limit")
    add("--rows", type=at_least(1), default=2, metavar="N", help="in a micro-batch; default: %(default)s")

    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=at_least(1), metavar="N", help=f"passes over the data; default: {UPDATES} updates")
    add("--lora", type=at_least(1), metavar="RANK", help="train adapters of this rank, and freeze the rest")
    add("--lora-alpha", type=positive_number, metavar="A", help="adapters are scaled by A / RANK; default: RANK")
    add("--learning-rate", type=positive_number, metavar="RATE", help=f"default: {FULL_RATE}, or {LORA_RATE} for LoRA")
    add("--warmup", type=updates_or_share, metavar="N", help="raise the rate from 0 over N updates, or a share of all")
    add("--decay", choices=("none", "linear", "cosine"), help="lower the rate to 0 by the end; default: none")
    add("--weight-decay", type=number_from_zero, metavar="RATE", help="AdamW's, for matrices; default: 0")
    add("--compute", choices=("float32", "bfloat16"), default="float32", help="for matmuls; default: %(default)s")
    add("--checkpoint-dir", type=user_path, metavar="DIR", help="save there, and resume from there")

    add = parser.add_argument_group("results").add_argument
    add("--out", type=user_path, metavar="DIR", help="write the trained model there, for transformers to load")
    add("--adapter-out", type=user_path, metavar="DIR", help="write the adapters there, for peft to load")
    add("--prompt", metavar="TEXT", help="continue this text or, after training on chats, answer it")
    add("--new-tokens", type=at_least(1), metavar="N", help=f"the most to add to --prompt; default: {NEW_TOKENS}")
    return parser


def check(args: argparse.Namespace) -> None:
    """--preview goes with any other option, so that it can be added to the command that is to run."""
    for option, needed in (("new_tokens", "prompt"), ("lora_alpha", "lora"), ("adapter_out", "lora")):
        if getattr(args, option) is not None and getattr(args, needed) is None:
            raise ValueError(f"--{option.replace('_', '-')} has no effect without --{needed}. Give both, or neither.")
    if args.plan:
        refuse_with(args, "--plan", "out", "adapter_out", "prompt", "preview", "validation")
    if args.epochs and args.updates:
        raise ValueError("--epochs and --updates both say how long to train. Give one of them.")
    if args.validation is not None and args.held_out_rows:
        refuse_with(args, "--validation", "held_out_rows")
    if args.out and args.adapter_out and args.out.resolve() == args.adapter_out.resolve():
        raise ValueError("--out has the adapters merged in, and they would be applied twice. Give each its own folder.")
