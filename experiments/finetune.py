"""Fine-tunes a pretrained Llama-type language model on your text, fully or with LoRA.

It needs the finetune extra: pip install ".[finetune]"
"""

import argparse
import hashlib
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
import optax
from flax import nnx

import ipujax
from experiments._common import (
    at_least,
    choose_layout,
    duration,
    figures,
    make_parser,
    refuse_with,
    run,
    show_plan,
    show_profile,
    user_path,
)
from experiments._hugging_face import CONFIG, fetch, read_end_ids, read_json, read_tokenizer
from experiments._llama import Cache, Llama, empty_cache
from experiments._llama_config import LlamaConfig, parse_config
from experiments._llama_export import check_destination, write_model
from experiments._llama_weights import PretrainedWeights
from experiments._texts import DATA_HELP, read_texts
from ipujax.data import Batches

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UPDATES, UPDATES_PER_EPOCH, SEQ_LEN, HELD_OUT_ROWS, NEW_TOKENS = 100, 100, 128, 32, 32
FULL_RATE, LORA_RATE = 5e-5, 1e-3
TEXTS_AT_ONCE = 1000  # a tokenizer's results are many times the size of their ids


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, got {text}")
    return float(text)


parser = make_parser("finetune", __doc__, micro_batches=4)
add = parser.add_argument
add("--model", default=MODEL, metavar="NAME|DIR", help="a Hugging Face name or a folder; default: %(default)s")
add("--data", type=user_path, help=DATA_HELP)
add("--lora", type=at_least(1), metavar="RANK", help="train adapters of this rank, and freeze the rest")
add("--learning-rate", type=positive_number, metavar="RATE", help=f"default: {FULL_RATE}, or {LORA_RATE} with --lora")
add("--seq-len", type=at_least(1), metavar="N", help=f"tokens in a row; default: {SEQ_LEN}, or the model's limit")
add("--rows", type=at_least(1), default=2, metavar="N", help="in a micro-batch; default: %(default)s")
add("--held-out-rows", type=at_least(1), metavar="N", help=f"default: a fifth, up to {HELD_OUT_ROWS}")
add("--compute", choices=("float32", "bfloat16"), default="float32", help="for matmuls; default: %(default)s")
add("--checkpoint-dir", type=user_path, metavar="DIR", help="save there, and resume from there")
add("--out", type=user_path, metavar="DIR", help="write the trained model there, for transformers to load")
add("--prompt", metavar="TEXT", help="continue this text with the trained model")
add("--new-tokens", type=at_least(1), metavar="N", help=f"the most to add to --prompt; default: {NEW_TOKENS}")


def loss_fn(model: Llama, ids: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(ids[:, :-1]), ids[:, 1:]).mean()


def make_trainer(args: argparse.Namespace, config: LlamaConfig, layout: ipujax.Layout) -> ipujax.Trainer:
    """It has shapes but no weights yet."""
    rate = args.learning_rate or (LORA_RATE if args.lora else FULL_RATE)
    return ipujax.Trainer(
        nnx.eval_shape(lambda: Llama(config, args.lora, rngs=nnx.Rngs(0))),
        loss_fn,
        optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate)),
        micro_batches=args.micro_batches,
        layout=layout,
        precision=ipujax.Precision(compute=args.compute),
        trainable=nnx.LoRAParam if args.lora else nnx.Param,
    )


def new_adapters(config: LlamaConfig, rank: int, seed: int) -> nnx.State:
    """Under `jit` the model's other weights are never computed."""
    return jax.jit(lambda: nnx.state(Llama(config, rank, rngs=nnx.Rngs(seed)), nnx.LoRAParam))()


def encode(tokenizer: "Tokenizer", texts: Sequence[str], ending: list[int], config: LlamaConfig) -> np.ndarray:
    """The ids of all the texts in one line, with `ending` after each."""
    pieces = [np.zeros(0, np.int32)]
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        encodings = tokenizer.encode_batch_fast(list(texts[start : start + TEXTS_AT_ONCE]))
        pieces.append(np.array([each for text in encodings for each in text.ids + ending], np.int32))
    ids = np.concatenate(pieces)
    if ids.max(initial=0) >= config.vocabulary:
        raise ValueError(
            f"The tokenizer or eos_token_id gives the id {ids.max()}, but the model's vocab_size is "
            f"{config.vocabulary}. Use the tokenizer that the model was trained with."
        )
    return ids


def cut_into_rows(ids: np.ndarray, length: int, held_out: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Rows to train on, and the last ones to hold out. A row's last token is only a target, and begins the next row."""
    count, fewest = max(len(ids) - 1, 0) // length, (held_out or 1) + 1
    if count < fewest:
        options = "--seq-len" if held_out is None else "--seq-len or --held-out-rows"
        raise ValueError(
            f"--data has {len(ids):,} tokens, but one row of {length} to train on and {fewest - 1:,} to hold out need "
            f"{fewest * length + 1:,}. Give more text, or lower {options}."
        )
    rows = np.lib.stride_tricks.sliding_window_view(ids, length + 1)[::length]
    held_out = held_out or min(max(count // 5, 1), HELD_OUT_ROWS)
    return rows[:-held_out], rows[-held_out:]


def row_length(args: argparse.Namespace, config: LlamaConfig) -> int:
    if (length := args.seq_len or min(SEQ_LEN, config.positions)) > config.positions:
        raise ValueError(f"--seq-len {length} is more than the model's {config.positions} positions. Lower it.")
    return length


def tokens_to_add(args: argparse.Namespace, prompt: np.ndarray, config: LlamaConfig) -> int:
    if not len(prompt):
        raise ValueError("--prompt has no tokens. Give some text to continue.")
    room = config.positions - len(prompt)
    if (count := args.new_tokens or max(min(NEW_TOKENS, room), 1)) > room:
        raise ValueError(
            f"--prompt has {len(prompt)} tokens, and {count} more would pass the model's {config.positions} positions. "
            "Shorten it, or lower --new-tokens."
        )
    return count


def next_token(model: Llama, inputs: tuple[jax.Array, jax.Array, Cache]) -> tuple[jax.Array, Cache]:
    logits, cache = model.extend(*inputs)
    return logits.argmax(-1, keepdims=True), cache


def continue_greedily(
    trainer: ipujax.Trainer, config: LlamaConfig, prompt: np.ndarray, count: int, end_ids: Collection[int]
) -> list[int]:
    """Up to `count` more tokens. The pipeline compiles twice: for the prompt, and for one token."""
    ids, positions = prompt[None], np.arange(len(prompt), dtype=np.int32)[None]
    cache, added = empty_cache(config, 1, len(prompt) + count), []
    for _ in range(count):
        ids, cache = trainer.predict((ids, positions, cache), next_token)
        positions = positions[:, -1:] + 1
        added.append(ids.item())
        if added[-1] in end_ids:
            break
    return added


def perplexity(trainer: ipujax.Trainer, held_out: Batches) -> float:
    return float(np.exp(trainer.evaluate(held_out)["loss"]))


class SameRun(ipujax.callbacks.Callback):
    """Keeps a checksum of each input in the checkpoints, and refuses to go on from those of other inputs."""

    def __init__(self, directory: Path, config: LlamaConfig, weights: PretrainedWeights, rows: np.ndarray) -> None:
        self._directory = directory
        self._checksums = {
            "--model": hashlib.sha256(f"{config}{weights.checksum()}".encode()).hexdigest(),
            "--data, --seq-len or --held-out-rows": hashlib.sha256(rows.tobytes()).hexdigest(),
        }

    def get_state(self) -> dict[str, str]:
        return self._checksums

    def set_state(self, state: Mapping[str, str]) -> None:
        for options, checksum in self._checksums.items():
            if state.get(options) != checksum:
                raise ValueError(f"{self._directory} holds a run with another {options}. Use that, or another folder.")


def main(args: argparse.Namespace) -> dict[str, object]:
    if args.plan:
        refuse_with(args, "--plan", "out", "prompt")
    if args.new_tokens is not None and args.prompt is None:
        raise ValueError("--new-tokens has no effect without --prompt. Give a prompt, or leave it out.")
    if args.split is None and args.device_mapping is not None:
        args.split = len(args.device_mapping)
    layout = choose_layout(args, ipujax.Layout(schedule="1f1b"), stages=1)
    config = parse_config(read_json(fetch(args.model, (CONFIG,)) / CONFIG))  # before any large download
    trainer = make_trainer(args, config, layout)
    shape = jax.ShapeDtypeStruct((args.rows * args.micro_batches, row_length(args, config) + 1), np.int32)
    if args.plan:
        return show_plan(args, trainer.plan(shape))
    return finetune(args, config, trainer, shape)


def finetune(
    args: argparse.Namespace, config: LlamaConfig, trainer: ipujax.Trainer, shape: jax.ShapeDtypeStruct
) -> dict[str, object]:
    """Every input is checked before the first update."""
    folder = fetch(args.model)
    if args.out is not None:
        check_destination(args.out, folder)
    tokenizer, end_ids, weights = read_tokenizer(folder), read_end_ids(folder), PretrainedWeights(folder, config)
    if args.prompt is not None:
        prompt = encode(tokenizer, [args.prompt], [], config)
        count = tokens_to_add(args, prompt, config)
    batch_size, length = shape.shape[0], shape.shape[1] - 1
    ids = encode(tokenizer, [text for text in read_texts(args.data) if text.strip()], end_ids[:1], config)
    rows, held_out_rows = cut_into_rows(ids, length, args.held_out_rows)
    held_out = Batches(held_out_rows, batch_size)
    print(f"{len(rows):,} rows of {length} tokens for training, {batch_size} in an update; {held_out.rows:,} held out")

    plan = trainer.plan(shape)  # settles the stages, so that each array is loaded straight to its own
    trainer.load(weights)
    if args.lora:
        trainer.load(new_adapters(config, args.lora, args.seed))
    batches = Batches(rows, batch_size, shuffle=True, seed=args.seed, repeat=True)
    if args.profile and (results := show_profile(args, trainer, next(batches.epoch(0)), "out", "prompt")):
        return results
    before = perplexity(trainer, held_out)  # the base model's, since only `fit` resumes
    print(f"Held-out perplexity before: {before:.3f}")
    args.updates = args.updates or UPDATES
    history = trainer.fit(
        batches,
        updates_per_epoch=UPDATES_PER_EPOCH,
        checkpoint_dir=args.checkpoint_dir,
        checkpoint_frozen=args.checkpoint_dir is None,
        callbacks=[] if args.checkpoint_dir is None else [SameRun(args.checkpoint_dir, config, weights, rows)],
        **duration(args, UPDATES_PER_EPOCH),
    )
    after = perplexity(trainer, held_out)
    print(f"Held-out perplexity after {trainer.updates} update(s): {after:.3f}")
    results = figures(plan, history, perplexity_before=before, perplexity=after)

    if args.out is not None:
        write_model(trainer, folder, args.out)
        print(f"Wrote the model to {args.out}")
    if args.prompt is not None:
        added = continue_greedily(trainer, config, prompt, count, end_ids)
        # Decoded together, as a token's text can depend on the one before.
        text, start = tokenizer.decode([*prompt.tolist(), *added]), tokenizer.decode(prompt.tolist())
        print(text)
        results |= {"continuation": text.removeprefix(start), "continuation_ids": added}
    return results


if __name__ == "__main__":
    run(parser, main)
