"""Finds out what an architecture does by trying it on a few tokens, since no list of them would stay whole."""

import torch
from transformers import PreTrainedModel

_LENGTH = 4


def _texts(module: PreTrainedModel) -> torch.Tensor:
    """Three that differ in every token."""
    return torch.arange(5, 5 + 3 * _LENGTH).reshape(3, _LENGTH) % module.config.get_text_config().vocab_size


@torch.no_grad()
def _logits(module: PreTrainedModel, first: torch.Tensor, second: torch.Tensor, **more: torch.Tensor) -> torch.Tensor:
    """For each of two texts in one row."""
    logits = module(input_ids=torch.cat([first, second])[None], use_cache=False, return_dict=True, **more).logits
    return logits.float().reshape(2, _LENGTH, -1)


def _agree(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    return bool((first - second).abs().max() <= tolerance * first.abs().max())


def require_causal(module: PreTrainedModel) -> None:
    a, b, c = _texts(module)
    if not _agree(_logits(module, a, b)[0], _logits(module, a, c)[0], 100 * torch.finfo(module.dtype).eps):
        raise ValueError(
            f"In this {type(module).__name__} a token sees those after it, so it cannot learn to predict them. Give "
            "--model a causal language model."
        )


def can_pack(module: PreTrainedModel) -> bool:
    """Whether a text gives the same logits after any other as at the start of a row."""
    if getattr(module.config.get_text_config(), "attention_chunk_size", None):
        return False  # chunks count from the start of the row
    (a, b, c), positions = _texts(module), torch.arange(_LENGTH).repeat(1, 2)
    try:
        after_a, after_b = (_logits(module, first, c, position_ids=positions)[1] for first in (a, b))
        at_the_start = _logits(module, c, a, position_ids=positions)[0]
    except (TypeError, ValueError, RuntimeError):  # it takes no positions, or others
        return False
    # Moving a text changes the order of sums. Changing the other one must change next to nothing.
    return _agree(after_a, after_b, 2e-6) and _agree(
        after_a, at_the_start, max(1e-4, 8 * torch.finfo(module.dtype).eps)
    )


def ends_in_a_plain_head(module: PreTrainedModel) -> bool:
    """Whether the logits are a product with one matrix, with no bias, scale or cap."""
    head = module.get_output_embeddings()
    results: list[torch.Tensor] = []
    if type(head) is not torch.nn.Linear or head.bias is not None:
        return False
    with head.register_forward_hook(lambda _, __, result: results.append(result)), torch.no_grad():
        ids = _texts(module).to(module.device)
        try:
            logits = module(input_ids=ids, use_cache=False, return_dict=True).logits
        except (RuntimeError, NotImplementedError):  # without weights, code that looks at values cannot run
            return False
    return len(results) == 1 and (
        results[0] is logits or (not logits.is_meta and torch.equal(results[0].float(), logits.float()))
    )
