"""Chooses how a model is run, and says how long its rows may be."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from experiments._common import needing
from experiments._finetune import hub
from experiments._finetune.llama_config import as_own_llama
from experiments._finetune.model import LONG_ROW, LanguageModel, Lora, Tuning
from experiments._finetune.options import SEQ_LEN
from experiments._finetune.own_model import OwnModel

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def open_model(args: argparse.Namespace, folder: Path, config: "PreTrainedConfig") -> LanguageModel:
    """Our own Llama where that can stand for the model, and otherwise the model of `transformers`."""
    tuning = Tuning(
        lora=args.lora and Lora(args.lora, args.lora_alpha or args.lora),
        keeps_16_bits=bool(args.lora) and args.compute == "bfloat16",
        blockwise=row_length(args, config) > LONG_ROW and args.stage_mesh is None,  # a mesh splits the vocabulary
        has_weights=not args.plan,
        seed=args.seed,
    )
    if (llama := as_own_llama(config)) is not None:
        if not args.plan:
            hub.fetch_weights(args.model)
        if args.plan or hub.has_any(folder, hub.SAFETENSORS):
            return OwnModel(folder, config, llama, tuning)
    what = "A Llama with these options or files" if config.model_type == "llama" else f"A {config.model_type} model"
    with needing("finetune-torch", what):
        from experiments._finetune.torch_model import TorchModel
    if not args.plan:
        hub.fetch_weights(args.model)
    return TorchModel(folder, config, tuning)


def most_positions(config: "PreTrainedConfig") -> int:
    if (llama := as_own_llama(config)) is not None:
        return llama.positions
    limits = (getattr(config.get_text_config(), name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if limit and limit > 0), sys.maxsize)


def row_length(args: argparse.Namespace, config: "PreTrainedConfig") -> int:
    most = most_positions(config)
    if (length := args.seq_len or min(SEQ_LEN, most)) > most:
        raise ValueError(f"--seq-len {length} is more than the model's {most} positions. Lower it.")
    return length
