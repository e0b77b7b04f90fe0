"""Tiny random models from `transformers`, each with a batch of four rows."""
# ruff: noqa: C408

import numpy as np
import torch
import transformers
from torch_loop import normal

WORDS = 50
TEXT = dict(vocab_size=WORDS, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24)
DECODER = TEXT | dict(num_key_value_heads=1, head_dim=8, pad_token_id=0, bos_token_id=1, eos_token_id=2)
TWO_SIDED = dict(
    vocab_size=WORDS,
    d_model=16,
    **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in [("layers", 1), ("attention_heads", 2)]},
    **dict(encoder_ffn_dim=24, decoder_ffn_dim=24, pad_token_id=0, bos_token_id=1, eos_token_id=2),
    decoder_start_token_id=1,
)
IMAGE = TEXT | dict(image_size=12, patch_size=4, num_labels=3)
SPEECH = TEXT | dict(
    conv_dim=(8, 8),
    conv_stride=(3, 2),
    conv_kernel=(5, 3),
    num_conv_pos_embeddings=4,
    num_conv_pos_embedding_groups=2,
    classifier_proj_size=8,
    apply_spec_augment=False,
    num_labels=3,
)


def _ids(length, seed=0):
    return np.random.default_rng(seed).integers(3, WORDS, (4, length))


def _mask(length):
    return (np.arange(length) < np.array([length, length - 2, length - 1, length - 3])[:, None]).astype(np.int64)


def tokens():
    ids, mask = _ids(7), _mask(7)
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": np.where(mask, _ids(7, 1), -100)}


def sentences():
    return tokens() | {"labels": np.array([0, 1, 1, 0])}


def pairs():
    return tokens() | {"labels": np.where(_mask(5), _ids(5, 1), -100)}


def images(size=12):
    return {"pixel_values": normal(4, 3, size, size), "labels": np.array([0, 2, 1, 0])}


def sounds():
    return {"input_values": normal(4, 61), "attention_mask": _mask(61), "labels": np.array([0, 2, 1, 0])}


def spectra():
    return {"input_features": normal(4, 5, 12), "labels": pairs()["labels"]}


FAMILIES = {
    "BertForMaskedLM": (TEXT, tokens),
    "RobertaForSequenceClassification": (TEXT, sentences),
    "DebertaForMaskedLM": (TEXT | dict(relative_attention=True, pos_att_type=["c2p", "p2c"]), tokens),
    "DebertaV2ForMaskedLM": (
        TEXT | dict(relative_attention=True, pos_att_type=["c2p", "p2c"], position_buckets=4, pooler_hidden_size=16),
        tokens,
    ),
    "DistilBertForSequenceClassification": (
        dict(vocab_size=WORDS, dim=16, n_layers=2, n_heads=2, hidden_dim=24),
        sentences,
    ),
    "GPT2LMHeadModel": (dict(vocab_size=WORDS, n_embd=16, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2), tokens),
    "BartForConditionalGeneration": (TWO_SIDED, pairs),
    "T5ForConditionalGeneration": (
        dict(vocab_size=WORDS, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, decoder_start_token_id=0),
        pairs,
    ),
    "ViTForImageClassification": (IMAGE, images),
    "ConvNextForImageClassification": (dict(hidden_sizes=[4, 8], depths=[1, 1], num_stages=2, num_labels=3), images),
    "Wav2Vec2ForSequenceClassification": (SPEECH, sounds),
    "HubertForSequenceClassification": (SPEECH, sounds),
    "WhisperForConditionalGeneration": (TWO_SIDED | dict(num_mel_bins=5, max_source_positions=6), spectra),
    "LlamaForCausalLM": (DECODER | dict(tie_word_embeddings=True), tokens),
    "Qwen3ForCausalLM": (DECODER, tokens),
    "MixtralForCausalLM": (DECODER | dict(num_local_experts=4, output_router_logits=True), tokens),
    "ResNetForImageClassification": (
        dict(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=3),
        lambda: images(24),
    ),
}


def make(name, settings):
    """In training mode but with no dropout, whose draws are not PyTorch's."""
    kind = getattr(transformers, name)
    config = kind.config_class(**settings)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    torch.manual_seed(0)
    return kind(config).train()
