"""What becomes of the trained model: --out, --adapter-out and --prompt."""

import argparse
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ipujax
from experiments._finetune import hub, output
from experiments._finetune.encoder import Encoder
from experiments._finetune.model import LanguageModel
from experiments._finetune.options import NEW_TOKENS


class Prompt(NamedTuple):
    ids: np.ndarray
    new_tokens: int
    is_question: bool  # in the chat template


def read_prompt(args: argparse.Namespace, encoder: Encoder, positions: int) -> Prompt:
    """Once the encoder has read --data."""
    if not len(ids := encoder.encode_prompt(args.prompt, encoder.has_seen_chats)):
        raise ValueError("--prompt has no tokens. Give some text to continue.")
    room = positions - len(ids)
    if (count := args.new_tokens or max(min(NEW_TOKENS, room), 1)) > room:
        raise ValueError(
            f"--prompt has {len(ids)} tokens, and {count} more would pass the model's {positions} positions. "
            "Shorten it, or lower --new-tokens."
        )
    return Prompt(ids, count, encoder.has_seen_chats)


def continue_prompt(
    prompt: Prompt, trainer: ipujax.Trainer, model: LanguageModel, encoder: Encoder
) -> dict[str, object]:
    given, added = prompt.ids.tolist(), []
    for token in model.continuation(trainer, prompt.ids, prompt.new_tokens):
        added.append(token)
        if token in encoder.ends:
            break
    # Decoded together, as a token's text can depend on the one before.
    text, start = (encoder.tokenizer.decode(ids, skip_special_tokens=True) for ids in (given + added, given))
    print(text.removeprefix(start) if prompt.is_question else text)
    return {"continuation": text.removeprefix(start), "continuation_ids": added}


def check_folders(args: argparse.Namespace, source: Path) -> None:
    if args.out is not None:
        output.for_model(args.out).check(source)
    if args.adapter_out is not None:
        output.for_adapter(args.adapter_out).check(source)


def write_folders(args: argparse.Namespace, trainer: ipujax.Trainer, model: LanguageModel, encoder: Encoder) -> None:
    def write_tokens(folder: Path) -> None:
        """With the ends that were trained, so that `generate` stops at them."""
        encoder.tokenizer.save_pretrained(folder)
        generation = deepcopy(encoder.generation)
        generation.eos_token_id, generation._from_model_config = encoder.ends or None, False
        generation.to_json_file(folder / hub.GENERATION_CONFIG)

    def write_adapter(exported: Path, folder: Path) -> None:
        base = str(path.resolve()) if (path := Path(args.model).expanduser()).is_dir() else args.model
        model.write_adapter(exported, folder, base)
        write_tokens(folder)

    def write_model(exported: Path, folder: Path) -> None:
        model.write_model(exported, folder)
        write_tokens(folder)

    if args.adapter_out is not None:
        output.for_adapter(args.adapter_out).write(trainer, model.trainable, write_adapter)
        print(f"Wrote the adapters to {args.adapter_out}")
    if args.out is not None:
        output.for_model(args.out).write(trainer, model.trainable, write_model)
        print(f"Wrote the model to {args.out}")
