"""Tiny Llamas on disk, and what `transformers` computes with them."""

import json

import numpy as np
from flax import nnx
from safetensors.numpy import save_file

import ipujax
from experiments._hugging_face import read_json
from experiments._llama import Llama
from experiments._llama_config import parse_config
from experiments._llama_weights import PretrainedWeights, merged_tensors

WORDS = ["?", "<s>", "</s>", *(f"w{number}" for number in range(45))]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
OPTIONS = {"model_type": "llama", **SIZES}
IDS = np.random.default_rng(0).integers(len(WORDS), size=(2, 24), dtype=np.int32)


def save_random_llama(folder, dtype="float32", shard_size="1GB", **options):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | options))
    for weight in model.parameters():  # as made, biases are zero, norms are one, and attention is nearly even
        weight.data += 0.15 * torch.randn_like(weight)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def save_plain_llama(tmp_path):
    """A model's folder with no tokenizer, made without `transformers`."""
    (folder := tmp_path / "model").mkdir()
    config = parse_config(OPTIONS)
    shapes = nnx.to_flat_state(nnx.state(nnx.eval_shape(lambda: Llama(config, rngs=nnx.Rngs(0)))))
    random = np.random.default_rng(0)
    save_file({"/".join(path): random.random(each.shape, np.float32) for path, each in shapes}, tmp_path / "stacked")
    save_file(dict(merged_tensors(tmp_path / "stacked", config)), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(OPTIONS))
    return folder


def in_torch(folder, **options):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def torch_logits(model, ids):
    import torch

    return model(torch.tensor(ids).long()).logits.detach().numpy()


def torch_loss(model, rows):
    import torch

    return model(ids := torch.tensor(rows).long(), labels=ids).loss


def torch_continuation(model, prompt, count):
    import torch

    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


def loaded(folder):
    config = parse_config(read_json(folder / "config.json"))
    trainer = ipujax.Trainer(nnx.eval_shape(lambda: Llama(config, rngs=nnx.Rngs(0))))
    trainer.load(PretrainedWeights(folder, config))
    return trainer, config
