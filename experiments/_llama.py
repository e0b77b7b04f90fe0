"""A Llama-type language model in stock NNX, with scanned layers that are annotated for tensor parallelism.

Its modules have the names that they have in Hugging Face's files.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from experiments._llama_config import LlamaConfig

Axes = tuple[str | None, str | None]
# Megatron's pairing: a layer split by columns feeds one split by rows, so only the second needs a sum over devices.
BY_COLUMNS: Axes = (None, "model")
BY_ROWS: Axes = ("model", None)
# The axis that stacks the layers belongs to no axis of a mesh.
STACKED = {nnx.PARTITION_NAME: None}


class Cache(NamedTuple):
    """Of the tokens so far: [rows, layers, positions, key-value heads, head_dim], or one layer's part of that."""

    keys: jax.Array | np.ndarray
    values: jax.Array | np.ndarray


def empty_cache(config: LlamaConfig, rows: int, positions: int) -> Cache:
    shape = (rows, config.layers, positions, config.key_value_heads, config.head_dim)
    return Cache(np.zeros(shape, np.float32), np.zeros(shape, np.float32))


def _annotated(initializer: nnx.Initializer, *axes: str | None) -> nnx.Initializer:
    """The annotation is only recorded, so the model can be made where there is no mesh."""
    return nnx.with_partitioning(initializer, axes, eager_sharding=False)


def _linear(inputs: int, outputs: int, axes: Axes, bias: bool, lora_rank: int | None, rngs: nnx.Rngs) -> nnx.Linear:
    kernel_init = _annotated(nnx.initializers.lecun_normal(), *axes)
    bias_init = _annotated(nnx.initializers.zeros, axes[1])
    if lora_rank is None:
        return nnx.Linear(inputs, outputs, use_bias=bias, kernel_init=kernel_init, bias_init=bias_init, rngs=rngs)
    return nnx.LoRALinear(
        inputs,
        outputs,
        use_bias=bias,
        kernel_init=kernel_init,
        bias_init=bias_init,
        lora_rank=lora_rank,
        a_initializer=_annotated(nnx.initializers.lecun_uniform(), axes[0], None),
        b_initializer=_annotated(nnx.initializers.zeros, None, axes[1]),
        rngs=rngs,
    )


def _norm(config: LlamaConfig, rngs: nnx.Rngs) -> nnx.RMSNorm:
    scale_init = _annotated(nnx.initializers.ones, None)
    return nnx.RMSNorm(config.width, epsilon=config.norm_epsilon, scale_init=scale_init, rngs=rngs)


def rotate(x: jax.Array, positions: jax.Array, frequencies: tuple[float, ...]) -> jax.Array:
    """Turns each pair (i, i + head_dim / 2) of x[rows, tokens, heads, head_dim] by its position times frequency i."""
    # Not a matmul, which 16-bit compute would round: bfloat16 cannot tell position 257 from 256.
    angles = positions.astype(jnp.float32)[:, :, None, None] * jnp.array(frequencies, jnp.float32)[None, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention(nnx.Module):
    def __init__(self, config: LlamaConfig, lora_rank: int | None, rngs: nnx.Rngs) -> None:
        self.head_dim, self.frequencies = config.head_dim, config.rotary_frequencies
        queries, keys = config.heads * config.head_dim, config.key_value_heads * config.head_dim
        self.q_proj = _linear(config.width, queries, BY_COLUMNS, config.attention_bias, lora_rank, rngs)
        self.k_proj = _linear(config.width, keys, BY_COLUMNS, config.attention_bias, lora_rank, rngs)
        self.v_proj = _linear(config.width, keys, BY_COLUMNS, config.attention_bias, lora_rank, rngs)
        self.o_proj = _linear(queries, config.width, BY_ROWS, config.attention_bias, lora_rank, rngs)

    def __call__(self, x: jax.Array, positions: jax.Array, cache: Cache | None) -> tuple[jax.Array, Cache | None]:
        rows, tokens, _ = x.shape
        by_head = (rows, tokens, -1, self.head_dim)
        queries = rotate(self.q_proj(x).reshape(by_head), positions, self.frequencies)
        keys = rotate(self.k_proj(x).reshape(by_head), positions, self.frequencies)
        values = self.v_proj(x).reshape(by_head)
        if cache is not None:
            places = jnp.arange(rows)[:, None], positions
            keys, values = (
                jnp.asarray(cache.keys).at[places].set(keys),
                jnp.asarray(cache.values).at[places].set(values),
            )
            cache = Cache(keys, values)
        visible = jnp.arange(keys.shape[1])[None, None, None] <= positions[:, None, :, None]
        mixed = jax.nn.dot_product_attention(queries, keys, values, mask=visible)
        return self.o_proj(mixed.reshape(rows, tokens, -1)), cache


class SwiGLU(nnx.Module):
    def __init__(self, config: LlamaConfig, lora_rank: int | None, rngs: nnx.Rngs) -> None:
        self.gate_proj = _linear(config.width, config.mlp_width, BY_COLUMNS, config.mlp_bias, lora_rank, rngs)
        self.up_proj = _linear(config.width, config.mlp_width, BY_COLUMNS, config.mlp_bias, lora_rank, rngs)
        self.down_proj = _linear(config.mlp_width, config.width, BY_ROWS, config.mlp_bias, lora_rank, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(nnx.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    def __init__(self, config: LlamaConfig, lora_rank: int | None, rngs: nnx.Rngs) -> None:
        self.input_layernorm = _norm(config, rngs)
        self.self_attn = Attention(config, lora_rank, rngs)
        self.post_attention_layernorm = _norm(config, rngs)
        self.mlp = SwiGLU(config, lora_rank, rngs)

    def __call__(self, x: jax.Array, positions: jax.Array, cache: Cache | None) -> tuple[jax.Array, Cache | None]:
        attended, cache = self.self_attn(self.input_layernorm(x), positions, cache)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Llama(nnx.Module):
    """With a `lora_rank`, each of a block's seven projections has an adapter."""

    def __init__(self, config: LlamaConfig, lora_rank: int | None = None, *, rngs: nnx.Rngs) -> None:
        @nnx.vmap(transform_metadata=STACKED)
        def make_blocks(key: jax.Array) -> Block:
            return Block(config, lora_rank, nnx.Rngs(key))

        self.padding_id = config.padding_id
        embedding_init = _annotated(nnx.initializers.normal(0.02), *BY_ROWS)
        self.embed_tokens = nnx.Embed(config.vocabulary, config.width, embedding_init=embedding_init, rngs=rngs)
        self.blocks = make_blocks(jax.random.split(rngs.params(), config.layers))
        self.norm = _norm(config, rngs)
        self.lm_head = None if config.tied else _linear(config.width, config.vocabulary, BY_COLUMNS, False, None, rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        """The logits of the token after each of ids[rows, tokens]."""
        x, _ = self._through_blocks(self._embed(ids), jnp.arange(ids.shape[1])[None], None)
        return self._logits(x)

    def extend(self, ids: jax.Array, positions: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        """Adds ids[rows, tokens] to the cache at these positions, and gives the logits of the token after the last."""
        x, by_layer = self._through_blocks(self._embed(ids), positions, _swap_rows_and_layers(cache))
        assert by_layer is not None
        return self._logits(x[:, -1]), _swap_rows_and_layers(by_layer)

    def _embed(self, ids: jax.Array) -> jax.Array:
        x = self.embed_tokens(ids)
        if self.padding_id is None:
            return x
        # As in PyTorch, looking up the padding token does not train its row.
        return jnp.where(ids[..., None] == self.padding_id, jax.lax.stop_gradient(x), x)

    def _through_blocks(
        self, x: jax.Array, positions: jax.Array, cache: Cache | None
    ) -> tuple[jax.Array, Cache | None]:
        @nnx.scan(in_axes=(nnx.Carry, 0, 0), out_axes=(nnx.Carry, 0), transform_metadata=STACKED)
        def each_block(x: jax.Array, block: Block, own: Cache | None) -> tuple[jax.Array, Cache | None]:
            return block(x, positions, own)

        return each_block(x, self.blocks, cache)

    def _logits(self, x: jax.Array) -> jax.Array:
        x = self.norm(x)
        return self.embed_tokens.attend(x) if self.lm_head is None else self.lm_head(x)


def _swap_rows_and_layers(cache: Cache) -> Cache:
    return Cache(cache.keys.swapaxes(0, 1), cache.values.swapaxes(0, 1))
