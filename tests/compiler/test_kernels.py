"""Each kernel against the JAX code that defines it. CI also runs this file under AddressSanitizer."""

import platform
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ipujax._compiler.fusible import fusible, keeping_fusibles
from ipujax._compiler.kernels.dense import add_by_kernel, multiply_by_kernel
from ipujax._compiler.kernels.library import load_kernels
from ipujax._compiler.rewrites.cpu import running_on
from ipujax._compiler.tracing.equations import bind, read, run
from ipujax._compiler.tracing.flattening import trace
from ipujax._compiler.tracing.layer import Layer
from ipujax.nn import _passes

EXTREMES = [np.nan, np.inf, -np.inf]
CONVOLVE = partial(jax.lax.conv_general_dilated, padding="SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
FLUSHED = 4 * np.finfo("f4").tiny  # XLA flushes subnormal terms to zero, and a gradient may vanish that far


def by_kernels(function, operands, threads, calls, kind=""):
    leaves, tree = jax.tree.flatten(operands)
    with keeping_fusibles(True):
        flat = trace(lambda *leaves: jax.tree.leaves(function(tree.unflatten(leaves))), leaves, final=True)

    def rewritten(*leaves):
        values = flat.constants | dict(zip(flat.inputs, leaves, strict=True))
        run(flat.equations, values, running_on("cpu", bind))
        return read(values, flat.outputs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(load_kernels(), "threads", threads)
        # Also the shapes for which JAX would be chosen, as the quicker or smaller.
        patch.setattr("ipujax._compiler.kernels.convolution._is_worthwhile", lambda _: True)
        lowered = jax.jit(rewritten).lower(*leaves)
    assert len(re.findall(rf"custom_call @ipujax_[0-9a-f]+_{kind}", lowered.as_text())) >= calls
    return lowered.compile()(*leaves)


def check(function, operands, calls=1, tolerance=2e-5, kind=""):
    """The same bits on any number of threads, and JAX's values, with its NaNs and infinities in the same places."""
    expected = jax.jit(function)(operands)
    one, *more = (by_kernels(function, operands, threads, calls, kind) for threads in (1, 2, 3))
    for got, wanted, *others in zip(one, jax.tree.leaves(expected), *more, strict=True):
        assert got.dtype == wanted.dtype
        got, wanted = np.asarray(got, "f4"), np.asarray(wanted, "f4")
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest + FLUSHED, strict=True)
        for other in others:
            np.testing.assert_array_equal(np.asarray(other, "f4"), got)
    return one


def check_lstm(random, steps, rows, features, hidden, spoil=lambda given: given):
    def normal(*shape, scale=1.0):
        return (random.normal(size=shape) * scale).astype("f4")

    weights = [normal(size, 4 * hidden, scale=size**-0.5) for size in (features, hidden)]
    given = spoil(_passes.Given(*weights, normal(4 * hidden), normal(steps, rows, features), *normal(2, rows, hidden)))
    outputs, gates, d_outputs, of_steps, of_weights = (random.random(5) < 0.7).tolist()

    def all_passes(operands):
        given, made, incoming = operands
        kept = _passes.Kept(given.kernel, given.recurrent, given.steps, given.h, *made[2:])
        backward = partial(_passes.backward, of_steps=of_steps, of_weights=of_weights)
        return (
            fusible("lstm_forward", partial(_passes.forward, outputs=outputs, gates=gates), given),
            fusible("lstm_rebuild", _passes.rebuild, (given, made.outputs)),
            fusible("lstm_backward", backward, (kept, incoming)),
        )

    made = jax.jit(partial(_passes.forward, outputs=True, gates=True))(given)
    incoming = _passes.Incoming(*normal(2, rows, hidden), normal(steps, rows, hidden) if d_outputs else None)
    check(all_passes, (given, made, incoming), calls=3)


@pytest.mark.parametrize("seed", range(6))
def test_the_lstm_on_odd_shapes(seed):
    random = np.random.default_rng(seed)
    steps, rows = [(1, 1), (530, 1), (3, 600), (70, 19), (9, 7), (5, 33)][seed]  # one chunk, several, and uneven ones
    check_lstm(random, steps, rows, *random.choice([1, 3, 16, 37, 64, 135], 2).tolist())


@pytest.mark.parametrize("extreme", [*EXTREMES, 1e30, 1e-40, 30.0])
def test_the_lstm_on_extreme_inputs(extreme):
    def spoil(given):
        given.steps[2, 1, 3] = given.c[4, 0] = extreme
        return given

    check_lstm(np.random.default_rng(2), 4, 18, 5, 19, spoil)


def test_the_gates_are_accurate_at_every_scale():
    """With one step and no weights, a gate is the tanh or sigmoid of its bias."""
    x = np.geomspace(1e-30, 50, 2000, dtype="f4") * np.resize(np.float32([1, -1]), 2000)
    x = np.concatenate([x, np.linspace(-11, 11, 2000, dtype="f4")])
    zeros = partial(np.zeros, dtype="f4")
    for part in np.split(x, 8):
        size = len(part)
        given = _passes.Given(
            zeros((1, 4 * size)), zeros((size, 4 * size)), np.tile(part, 4), zeros((1, 1, 1)), *zeros((2, 1, size))
        )
        forward = partial(fusible, "lstm_forward", partial(_passes.forward, outputs=False, gates=True))
        sigmoid, _, tanh, _ = np.split(np.ravel(by_kernels(forward, given, 1, 1)[-1]), 4)
        np.testing.assert_allclose(tanh, np.tanh(part.astype(float)), rtol=4e-7)
        np.testing.assert_allclose(sigmoid, 1 / (1 + np.exp(-part.astype(float))), rtol=0, atol=1.2e-7)


def with_gradients(convolve):
    def all_three(operands):
        images, kernel, d_output = operands
        output, pullback = jax.vjp(convolve, images, kernel)
        return output, pullback(d_output)

    return all_three


def check_convolution(random, dtype="f4", tolerance=2e-5):
    def pair(*choices):
        return tuple(random.choice(choices, 2).tolist())

    channels, features = pair(1, 3, 8, 17, 32, 45, 70)
    image_axes, kernel_axes = [("NHWC", "HWIO"), ("NHWC", "HWIO"), ("NCHW", "OIHW"), ("CWHN", "IWOH")][
        random.integers(4)
    ]
    height, width = pair(1, 2, 5, 13, 30) if random.random() < 0.8 else (2, 150)
    images = {"N": random.choice([1, 2, 7]), "H": height, "W": width, "C": channels}
    kernel = dict(zip("HWIO", (*pair(1, 2, 3, 3, 5), channels, features), strict=True))
    convolve = partial(
        jax.lax.conv_general_dilated,
        window_strides=pair(1, 1, 2, 3),
        padding=[pair(-1, 0, 1, 1, 4) for _ in range(2)],
        lhs_dilation=pair(1, 1, 1, 2),
        rhs_dilation=pair(1, 1, 1, 2),
        dimension_numbers=(image_axes, kernel_axes, image_axes),
    )
    sizes = [images[axis] for axis in image_axes], [kernel[axis] for axis in kernel_axes]
    operands = [random.normal(size=size).astype(dtype) for size in sizes]
    if min(height, width) < 3 and -1 in np.ravel(convolve.keywords["padding"]):  # cropped to nothing
        return check_convolution(random, dtype, tolerance)
    if not np.any(output := np.asarray(convolve(*operands))):  # no window meets an input
        return check_convolution(random, dtype, tolerance)
    check(with_gradients(convolve), (*operands, random.normal(size=output.shape).astype(dtype)), 3, tolerance)


@pytest.mark.parametrize("seed", range(16))
def test_convolutions_and_their_gradients_on_odd_shapes(seed):
    check_convolution(np.random.default_rng(seed))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_16_bit_convolution_is_rounded_once(dtype):
    check_convolution(np.random.default_rng(0), dtype, float(jnp.finfo(dtype).eps))


def test_a_kernels_gradient_that_is_shared_out_by_taps():
    random = np.random.default_rng(0)
    operands = [random.normal(size=size).astype("f4") for size in ((2, 5, 4, 300), (3, 3, 300, 70), (2, 5, 4, 70))]
    check(with_gradients(partial(CONVOLVE, window_strides=(1, 1))), operands, calls=3)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("extreme", [*EXTREMES, 1e30])
def test_convolutions_on_extreme_inputs(extreme, stride):
    random = np.random.default_rng(0)
    convolve = partial(CONVOLVE, window_strides=(stride, stride))
    images, kernel, d_output = (
        random.normal(size=size).astype("f4") for size in ((3, 9, 7, 5), (3, 3, 5, 6), (3, 9, 7, 6))
    )
    images[1, 0, 3, 2] = d_output[2, 2, 2, 1] = kernel[1, 1, 0, 5] = extreme
    check(with_gradients(convolve), (images, kernel, d_output[:, : -(-9 // stride), : -(-7 // stride)]), calls=3)


SAME = partial(CONVOLVE, window_strides=(1, 1))


def convolution_operands(random, shape, features, convolve=SAME):
    images, kernel = (random.normal(size=size).astype("f4") for size in (shape, (3, 3, shape[-1], features)))
    return images, kernel, random.normal(size=jax.eval_shape(convolve, images, kernel).shape).astype("f4")


def check_winograd(random):
    channels, features = random.permutation([random.choice([16, 32]), random.choice([16, 32, 48, 80])]).tolist()
    height, width = random.choice([10, 11, 13, 16, 23], 2).tolist()
    convolve = partial(SAME, padding=random.choice([-1, 0, 1, 1, 2, 3], (2, 2)).tolist())
    operands = convolution_operands(random, (random.choice([17, 30]), height, width, channels), features, convolve)
    check(with_gradients(convolve), operands, calls=3, tolerance=5e-6, kind="winograd")


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(6))
def test_winograd_and_its_gradients_on_odd_shapes(seed):
    check_winograd(np.random.default_rng(seed))


@pytest.mark.thorough
@pytest.mark.parametrize("spoiled", range(3), ids=["images", "kernel", "gradient"])
def test_winograd_keeps_nan_and_infinities_where_they_belong(spoiled):
    for extreme in (*EXTREMES, 1e37):  # the last overflows only in Winograd's transforms
        operands = convolution_operands(np.random.default_rng(0), (4, 9, 11, 16), 16)
        operands[spoiled][1, 1, 2, 3] = extreme
        check(with_gradients(SAME), operands, calls=3, kind="winograd")


def test_winograd_gives_exact_zeros_for_a_window_of_zeros():
    """A blank background must not open a ReLU."""
    random = np.random.default_rng(0)
    images, kernel, d_output = convolution_operands(random, (4, 14, 13, 16), 32)
    images, d_output = (each * (random.random((4, 14, 13, 1)) < 0.1) for each in (images, d_output))
    output, d_images, _ = check(with_gradients(SAME), (images, kernel, d_output), calls=3, kind="winograd")
    for got, given in ((output, images), (d_images, d_output)):
        is_blank = SAME(np.abs(given), np.ones((3, 3, given.shape[-1], 1), "f4"))[..., 0] == 0
        assert 0.2 < is_blank.mean(dtype="f4") < 0.8
        np.testing.assert_array_equal(~np.any(got, -1), is_blank)


def test_a_masked_kernel_passes_on_nothing_of_the_pixels_under_its_zeros():
    images, kernel, _ = convolution_operands(np.random.default_rng(0), (4, 12, 12, 16), 16)
    kernel[2] = 0  # as in PixelCNN, no pixel sees the row below
    other = np.concatenate([images[:, :6], images[:, 6:] + 1], 1)
    first, second = (by_kernels(lambda pair: SAME(*pair), (x, kernel), 2, 1, "winograd")[0] for x in (images, other))
    np.testing.assert_array_equal(first[:, :6], second[:, :6])


def test_a_kernels_gradient_is_exactly_zero_where_no_input_meets_a_gradient():
    """Adam would take a whole step for any rounding error there."""
    random = np.random.default_rng(0)
    images, kernel, d_output = convolution_operands(random, (8, 8, 8, 16), 16)
    images, d_output = (each * (random.random(each.shape) < 0.03) for each in (images, d_output))
    *_, got = check(with_gradients(SAME), (images, kernel, d_output), calls=3, kind="winograd")
    _, (_, expected) = with_gradients(SAME)((images, kernel, d_output))
    assert 0.2 < (expected == 0).mean(dtype="f4") < 0.8
    np.testing.assert_array_equal(got == 0, expected == 0)


def test_the_highest_precision_keeps_an_outlier_from_its_neighbours():
    images, kernel, d_output = convolution_operands(np.random.default_rng(0), (4, 12, 12, 16), 16)
    images[0, 0, 0, 0] = 1e9
    exact = with_gradients(partial(SAME, precision="highest"))
    output, *_ = by_kernels(exact, (images, kernel, d_output), 2, 3, kind="(?:convolution|kernel_gradient)")
    np.testing.assert_allclose(output[0, 2:], SAME(images, kernel)[0, 2:], atol=1e-4)


def on_any_threads(function, *arrays):
    """Its result, which has the same bits on all."""
    results = []
    for threads in (1, 2, 3):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kernels := load_kernels(), "threads", threads)
            results.append(np.asarray(jax.jit(partial(function, kernels))(*arrays)))
        np.testing.assert_array_equal(results[-1], results[0])
    return results[0]


def product_of(left, right, axes):
    [equation] = jax.make_jaxpr(lambda x, y: jax.lax.dot_general(x, y, (axes, ((), ()))))(left, right).eqns
    return equation


def check_dense_gradient(random, rows, height, width, kept, added, extreme=None):
    left, right, totals = (
        random.normal(size=size).astype("f4") for size in ((rows, height), (rows, width), (2, 3, height, width))
    )
    if extreme is not None:
        left[0, 5] = right[-1, -1] = totals[1, 2, 7, 3] = extreme
    product = product_of(left, right, ((0,), (0,)))

    def add(kernels, operands, totals, numbers, *factors):
        return add_by_kernel(kernels, product, operands, Layer(totals, numbers), *factors).stack

    got = on_any_threads(add, [left, right], totals, (1, 2), np.float32(kept), np.float32(added))
    expected = totals.astype(float)
    with np.errstate(invalid="ignore"):
        expected[1, 2] = kept * expected[1, 2] + added * np.einsum("ki,kj", left.astype(float), right.astype(float))
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * rows**0.5)


@pytest.mark.parametrize(
    ("sizes", "kept", "added"),
    [
        ((1, 128, 128), 0, 1),
        ((7, 193, 769), 1, 1),
        ((257, 389, 131), 2 / 3, 1 / 3),
        ((600, 129, 1550), 1, 0.25),
        ((33, 1700, 10), 0.5, 0.5),
        ((33, 3, 5500), 0.5, 0.5),
    ],
)
def test_a_dense_gradient_on_odd_shapes(sizes, kept, added):
    check_dense_gradient(np.random.default_rng(0), *sizes, kept, added)


@pytest.mark.parametrize("extreme", EXTREMES)
def test_a_dense_gradient_on_extreme_inputs(extreme):
    check_dense_gradient(np.random.default_rng(1), 5, 131, 133, 0.5, 0.5, extreme)


def check_dense_product(random, rows, depth, width, is_transposed, extreme=None):
    x, stack = (random.normal(size=size).astype("f4") for size in ((rows, depth), (3, depth, width)))
    if extreme is not None:  # a row's first weight is read along with the end of the row before
        x[0, 5] = stack[2, 7, 0] = stack[1, -1, -1] = extreme
    with np.errstate(invalid="ignore"):
        expected = np.einsum("ik,kj", x.astype(float), stack[2].astype(float))
    stack = stack.swapaxes(1, 2) if is_transposed else stack
    product = product_of(x, stack[0], ((1,), (int(is_transposed),)))
    got = on_any_threads(lambda kernels, x, *at: multiply_by_kernel(kernels, product, x, Layer(*at)), x, stack, (2,))
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * depth**0.5)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("sizes", [(1, 128, 128), (7, 257, 769), (601, 131, 127), (33, 1703, 10), (13, 3, 5501)])
def test_a_product_with_one_layer_of_a_stack_on_odd_shapes(sizes, is_transposed):
    check_dense_product(np.random.default_rng(0), *sizes, is_transposed)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("extreme", EXTREMES)
def test_a_product_on_extreme_inputs(extreme, is_transposed):
    check_dense_product(np.random.default_rng(1), 5, 131, 133, is_transposed, extreme)


def test_a_thin_layer_goes_to_the_kernel():
    random = np.random.default_rng(0)
    operands = [random.normal(size=size).astype("f4") for size in ((2, 3, 2000), (2000, 10))]
    check(lambda pair: jnp.dot(*pair), operands, kind="dense_product")


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-mno-avx512f", "-mno-avx"] if platform.machine() == "x86_64" else ["-O1"])
def test_narrower_vectors(flags, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", flags)
    for seed in range(4):
        check_convolution(np.random.default_rng(seed))
    check_lstm(np.random.default_rng(0), 70, 19, 37, 21)
    check_dense_gradient(np.random.default_rng(0), 257, 389, 777, 0.5, 0.5)
    check_dense_product(np.random.default_rng(0), 33, 259, 131, True)
    check_winograd(np.random.default_rng(0))
