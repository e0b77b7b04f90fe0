"""Tiny language models on disk, and what `transformers` computes with them."""

import json
import string

import numpy as np
from safetensors.numpy import save_file

from experiments import finetune

WORDS = ["?", "<s>", "</s>", *(f"w{number}" for number in range(45))]
SPECIAL = ["<unk>", "<s>", "</s>", "<|start|>", "<|end|>"]
CHARACTERS = [*SPECIAL, *string.ascii_letters, *string.digits, *string.punctuation, *" \n\f\u2028é"]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
IDS = np.random.default_rng(0).integers(len(WORDS), size=(2, 24), dtype=np.int32)

_CHAT = (
    "{% for m in messages %}<|start|>{{ m.role }}{{ '\\n' }}{% if m.role == 'assistant' %}ANSWER"
    "{% else %}{{ m.content }}<|end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)


def template(answer="{{ m.content }}<|end|>"):
    return _CHAT.replace("ANSWER", answer)


MARKED = template("{% generation %}{{ m.content }}<|end|>{% endgeneration %}")


def main(*arguments):
    return finetune.main(finetune.parser.parse_args(map(str, arguments)))


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_config(folder, **options):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **SIZES, **options}))
    return folder


def save_words(folder):
    """A tokenizer with no settings."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def save_characters(folder, form="<s> $A", chat_template=None):
    """A tokenizer with one token for each character."""
    import tokenizers
    import transformers

    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(CHARACTERS)}, [], unk_token="<unk>"))
    inner.add_special_tokens(SPECIAL)
    inner.decoder = tokenizers.decoders.Fuse()
    inner.post_processor = tokenizers.processors.TemplateProcessing(form, special_tokens=[("<s>", 1), ("</s>", 2)])
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "chat_template": chat_template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **names).save_pretrained(folder)
    return folder


def save_plain_llama(folder, stored=np.float32, **options):
    """With no tokenizer. Neither PyTorch nor `transformers` makes it."""
    layer = {f"self_attn.{name}_proj": (32 if name in "qo" else 16, 32) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32), "mlp.down_proj": (32, 48)}
    layer |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    ends = (options.get("vocab_size", len(WORDS)), 32)
    shapes = {"model.embed_tokens": ends, "model.norm": (32,), "lm_head": ends}
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(4) for name, shape in layer.items()}
    random = np.random.RandomState(0)
    tensors = {f"{name}.weight": random.normal(len(shape) == 1, 0.15, shape) for name, shape in shapes.items()}
    tensors = {name: tensor.astype(stored) for name, tensor in tensors.items()}
    save_file(tensors, save_config(folder, **options) / "model.safetensors", metadata={"format": "pt"})
    return folder


def save_random(folder, kind="llama", dtype="float32", shard_size="1GB", sizes=SIZES, **options):
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes | options))
    for weight in model.parameters():  # as made, biases are zero, norms are one, and attention is nearly even
        weight.data += 0.15 * torch.randn_like(weight)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def save_chat_model(folder, kind="llama", **options):
    tokens = {"vocab_size": len(CHARACTERS), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    return save_characters(save_random(folder, kind, **tokens | options), chat_template=template())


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


def unpacked_loss(model, folder, chats):
    """Each chat alone, with the mask of a template that marks the turns. Every trained token counts equally."""
    import torch
    import transformers

    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(folder), []
    for messages in chats:
        encoded = tokenizer.apply_chat_template(messages, chat_template=MARKED, return_assistant_tokens_mask=True)
        ids, trained = torch.tensor(encoded["input_ids"]), torch.tensor(encoded["assistant_masks"]).bool()
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[trained[1:]])
    return torch.cat(losses).mean()


def torch_continuation(model, prompt, count):
    import torch

    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()
