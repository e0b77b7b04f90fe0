"""`nn.attention` against JAX's own, and `nn.linear_cross_entropy` against Optax's."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import assert_close, promoting
from zoo import STOCK_COMPILER, run_python

from ipujax import nn


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("ipujax.nn._attention.QUERIES_IN_BLOCK", 4)


def normal(*shapes, dtype="f4"):
    random = np.random.default_rng(0)
    return [jnp.asarray(random.normal(size=shape), dtype) for shape in shapes]


def value_and_gradients(function, *arrays):
    def both(*arrays):
        value, pullback = jax.vjp(function, *arrays)
        return value, pullback(jnp.cos(jnp.arange(value.size, dtype="f4")).reshape(value.shape).astype(value.dtype))

    return jax.jit(both)(*arrays)


def some(*shape):
    return np.random.default_rng(1).random(shape) < 0.3  # which leaves some queries without keys


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "options"),
    [
        (3, 3, 2, {"is_causal": True}),
        (23, 23, 1, {"is_causal": True, "scale": 0.3}),
        (8, 5, 4, {}),
        (13, 6, 2, {"is_causal": True}),
        (9, 14, 2, {"is_causal": True, "mask": some(2, 4, 9, 14)}),
        (10, 7, 2, {"mask": some(2, 1, 1, 7)}),
        (10, 7, 4, {"mask": some(10, 7)}),
    ],
)
def test_attention_is_jaxs(queries, keys, heads, options):
    arrays = normal((2, queries, 4, 3), (2, keys, heads, 3), (2, keys, heads, 3))
    with promoting():
        expected = value_and_gradients(lambda *own: jax.nn.dot_product_attention(*own, **options), *arrays)
    assert_close(value_and_gradients(lambda *own: nn.attention(*own, **options), *arrays), expected)


@pytest.mark.parametrize("is_causal", [False, True])
def test_segments_attend_apart_also_without_an_axis_for_rows(is_causal):
    arrays = normal(*[(11, 2, 3)] * 3)

    def apart(*arrays):
        parts = zip(*(jnp.split(each, [2, 9]) for each in arrays), strict=True)
        return jnp.concatenate([jax.nn.dot_product_attention(*own, is_causal=is_causal) for own in parts])

    with promoting():
        expected = value_and_gradients(apart, *arrays)
    options = {"is_causal": is_causal, "segments": np.repeat([5, 0, 7], [2, 7, 2])}
    assert_close(value_and_gradients(lambda *own: nn.attention(*own, **options), *arrays), expected)


def test_sixteen_bits_stay_sixteen_bits_but_for_the_losses():
    arrays = normal(*[(1, 9, 2, 4)] * 3, dtype="bfloat16")
    with promoting():
        expected = jax.nn.dot_product_attention(*arrays)
    found = nn.attention(*arrays)
    assert found.dtype == jnp.bfloat16
    assert_close(found, expected, atol=2**-7)
    hidden, kernel = normal((5, 3), (3, 9), dtype="bfloat16")
    losses, gradients = value_and_gradients(lambda *own: nn.linear_cross_entropy(*own, jnp.arange(5)), hidden, kernel)
    assert [each.dtype for each in (losses, *gradients)] == ["float32", "bfloat16", "bfloat16"]
    logits = hidden.astype("f4") @ kernel.astype("f4")
    assert_close(losses, optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(5)))


@pytest.mark.parametrize(("classes", "size"), [(1, 1), (11, 1), (5000, 1), (12, 40)])
def test_linear_cross_entropy_is_optaxs(classes, size):
    hidden, kernel = normal((2, 4, 3), (3, classes))
    labels = jnp.array([[0, classes - 1, -100, classes // 2], [-1, classes // 4, 0, classes - 1]])

    def plain(hidden, kernel):
        losses = optax.softmax_cross_entropy_with_integer_labels(hidden @ kernel, jnp.maximum(labels, 0))
        return jnp.where(labels < 0, 0, losses)

    found = value_and_gradients(lambda *own: nn.linear_cross_entropy(*own, labels), size * hidden, kernel)
    assert_close(found, value_and_gradients(plain, size * hidden, kernel), atol=2e-6 * size * 4)
    assert jnp.isnan(nn.linear_cross_entropy(hidden[0, 0], kernel, classes))


def test_linear_cross_entropy_inside_shard_map_and_attention_without_rows():
    (hidden, kernel), labels = normal((4, 3), (3, 9)), jnp.arange(4)
    specs = {"in_specs": (jax.P("d"), jax.P(), jax.P("d")), "out_specs": jax.P("d")}
    apart = jax.shard_map(nn.linear_cross_entropy, mesh=jax.sharding.Mesh(jax.devices()[:2], "d"), **specs)
    expected = value_and_gradients(lambda *own: nn.linear_cross_entropy(*own, labels), hidden, kernel)
    assert_close(value_and_gradients(lambda *own: apart(*own, labels), hidden, kernel), expected)
    assert nn.attention(*normal(*[(0, 9, 2, 3)] * 3)).shape == (0, 9, 2, 3)


def test_their_memory_grows_with_the_length_and_not_with_the_vocabulary(monkeypatch):
    monkeypatch.undo()

    def scratch(function, *shapes):
        gradient = jax.jit(jax.grad(lambda *arrays: function(*arrays).sum(), range(len(shapes))))
        lowered = gradient.lower(*(jax.ShapeDtypeStruct(shape, "f4") for shape in shapes))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    short, long = (scratch(lambda x: nn.attention(x, x, x, is_causal=True), (1, n, 2, 8)) for n in (4096, 16384))
    assert long < 4.5 * short < 2 * 16384**2
    labels = jnp.zeros(512, int)
    few, many = (scratch(lambda *own: nn.linear_cross_entropy(*own, labels), (512, 8), (8, n)) for n in (8192, 65536))
    assert many < 2 * few < 512 * 65536


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: nn.attention(x[0, 0], x[0, 0], x[0, 0]), ValueError, r"needs a query of shape \[rows"),
        (
            lambda x: nn.attention(x, x[:, :, :3], x[:, :, :3]),
            ValueError,
            "4 heads cannot be shared out among the key's 3",
        ),
        (lambda x: nn.attention(x, x.astype("f2"), x), TypeError, "one floating-point type"),
        (lambda x: nn.attention(x, x, x, mask=np.zeros((5, 5))), TypeError, "mask must be True where"),
        (lambda x: nn.attention(x, x, x, mask=np.ones((2, 5), bool)), ValueError, r"pass is_token\[:, None, None, :\]"),
        (
            lambda x: nn.attention(x, x, x, segments=np.ones((2, 4), int)),
            ValueError,
            r"in shape \(2, 5\); got \(2, 4\)",
        ),
        (lambda x: nn.attention(x[:, :4], x, x, segments=np.ones((2, 4), int)), ValueError, "4 queries and 5 keys"),
        (lambda x: nn.linear_cross_entropy(x[0, 0], x[0, 0], np.ones(4, int)), ValueError, "pass its transpose"),
        (lambda x: nn.linear_cross_entropy(x[0, 0], x[0, 0].T, np.ones(4)), TypeError, "Pass integers"),
    ],
)
def test_bad_arguments_are_refused(call, error, words):
    with pytest.raises(error, match=words):
        call(jnp.ones((2, 5, 4, 3)))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_an_update_on_16384_tokens_takes_under_two_gibibytes():
    lines = run_python("-m", "benchmarks.long_sequence", env=STOCK_COMPILER).splitlines()
    loss, process, planned, four_times_as_long = (float(line.split()[-1]) for line in lines)
    assert 10.8 < loss < 15  # a little over the log of the vocabulary's size
    assert planned < process < 2048
    assert four_times_as_long < 5 * planned
