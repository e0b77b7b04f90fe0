"""Matmuls and convolutions under Precision, and their rewrites for a CPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import PlainLoop, assert_close
from zoo import executor_of, mse, pairs

import ipujax
from experiments import fashion_cnn
from ipujax import Layout, Precision, Trainer
from ipujax._compiler.tracing.equations import is_product, nested

SGD = optax.sgd(0.1)
HALF_PARTIALS = Precision(compute="float16", partials="float16")


def operand_types(trainer, batch):
    codes = executor_of(trainer, batch).program.phases.values()
    equations = [e for code in codes for outer in code.equations for e in (outer, *nested(outer))]
    return [atom.aval.dtype.name for e in equations if is_product(e) for atom in e.invars]


class Stock(nnx.Module):
    """Everything after which cast weights alone would fall back to float32."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(4, 4, (2,), rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.rnn = nnx.RNN(nnx.GRUCell(4, 4, rngs=rngs), rngs=rngs)
        self.lstm = ipujax.nn.LSTM(4, 4, checkpoints=1, rngs=rngs)
        self.head = nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x):
        x = self.norm(self.conv(x.reshape(-1, 3, 4))) + np.sin(np.arange(12, dtype="f4")).reshape(3, 4)
        x, kernel = self.lstm(self.rnn(x)), self.head.kernel[...]
        x = jax.lax.cond(x.sum() > 0, lambda: x @ kernel, lambda: -x @ kernel.T)
        return self.head(jax.checkpoint(jax.jit(lambda x: jnp.tanh(x @ kernel)))(x))


@pytest.mark.promotes
@pytest.mark.parametrize(("compute", "epsilon"), [("float16", 2**-11), ("bfloat16", 2**-8)])
def test_every_product_of_a_stock_model_is_narrow(compute, epsilon):
    batch, layout = pairs(8, 12, out=4), Layout(split=["rnn"])
    trainer = Trainer(Stock(), mse, SGD, micro_batches=2, precision=Precision(compute=compute), layout=layout)
    assert set(operand_types(trainer, batch)) == {compute}
    exact, rounded = PlainLoop(Stock(), mse, SGD, 2).gradients(batch)[0], trainer.gradients(batch)
    error = optax.tree.norm(optax.tree.sub(rounded, exact)) / optax.tree.norm(exact)
    assert epsilon / 20 < error < 20 * epsilon
    assert {leaf.dtype.name for leaf in jax.tree.leaves(rounded)} == {"float32"}


@pytest.mark.parametrize("compute", ["float16", "bfloat16"])
def test_operands_and_results_are_rounded_in_both_passes(compute):
    x, w = pairs(8, 8)

    def narrow(array):
        return np.asarray(array).astype(jnp.dtype(compute)).astype("f4")

    trainer = Trainer(w, lambda w, x: ((x @ w) ** 2).sum() / 3, SGD, precision=Precision(compute=compute))
    y = narrow(narrow(x) @ narrow(w))
    assert_close(trainer.gradients(x), narrow(narrow(x).T @ narrow(y * np.float32(2 / 3))), rtol=1e-6)


@pytest.mark.parametrize(("mode", "dtype"), [("mixed", "f16"), ("float32", "f32")])
def test_the_cnn_program_takes_the_types_it_says(mode, dtype, monkeypatch):
    monkeypatch.setenv("IPUJAX_KERNELS", "0")  # so that the convolutions show
    trainer = fashion_cnn.make_trainer(fashion_cnn.parser.parse_args([mode]))
    executor = executor_of(trainer, (np.zeros((2, 28, 28), "u1"), np.zeros(2, int)))
    text = executor.trace_update().traced.lower().as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)", text)
    assert len(products) >= 8
    assert set(products) == {(dtype, dtype)}


@pytest.mark.parametrize("operation", ["matmul", "convolution"])
def test_float16_partials_round_the_running_sums_forward_and_backward(operation):
    def product(x, w):
        if operation == "matmul":
            return x @ w
        return jax.lax.conv(x[:, :, None], w.T[:, :, None], [1], "VALID")[..., 0]

    # 2048 + 16 * (1 / 32) is 2048 in float16, however often it is added.
    x = np.full((256, 256), 1 / 32, "f4")
    x[:16], x[:, :16] = 128, 128
    for precision, expected in ((Precision(compute="float16"), 2056), (HALF_PARTIALS, 2048)):
        trainer = Trainer(np.ones((256, 1), "f4"), lambda w, x: product(x, w).sum(), SGD, precision=precision)
        assert trainer.predict(x, lambda w, x: product(x, w), batch_size=256)[-1] == expected
        assert trainer.gradients(x)[-1] == expected


CONVOLUTIONS = {
    "strided": (lambda r: nnx.Conv(4, 6, (3, 2), strides=(2, 1), rngs=r), (5, 6, 4)),
    "dilated": (lambda r: nnx.Conv(4, 6, (2, 3), kernel_dilation=2, padding="VALID", rngs=r), (6, 7, 4)),
    "grouped": (lambda r: nnx.Conv(4, 6, (3, 3), feature_group_count=2, rngs=r), (4, 5, 4)),
    "transposed": (lambda r: nnx.ConvTranspose(4, 3, (3, 3), strides=(2, 2), rngs=r), (3, 4, 4)),
    "1-d": (lambda r: nnx.Conv(4, 19, (3,), padding="CAUSAL", rngs=r), (7, 4)),
    "plain": (lambda r: nnx.Conv(4, 5, (3, 2), padding=((2, 0), (1, 3)), rngs=r), (5, 4, 4)),
    # With no more taps than features, these become a matmul of patches where no kernel takes them.
    "patches": (lambda r: nnx.Conv(4, 24, (3, 2), (2, 1), padding=((2, 0), (1, 3)), rngs=r), (6, 5, 4)),
    "dilated patches": (lambda r: nnx.Conv(4, 16, (2, 2), (1, 2), kernel_dilation=(3, 2), rngs=r), (5, 7, 4)),
    "transposed patches": (lambda r: nnx.ConvTranspose(4, 12, (3,), strides=2, rngs=r), (5, 4)),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize(
    ("half", "kernels"), [(False, "1"), (False, "0"), pytest.param(True, "1", marks=pytest.mark.slow)]
)
def test_stock_convolutions_are_right_in_a_pipeline(name, half, kernels, monkeypatch):
    monkeypatch.setenv("IPUJAX_KERNELS", kernels)
    make, shape = CONVOLUTIONS[name]
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), make(nnx.Rngs(1)), jnp.sin)
    x = np.random.default_rng(0).normal(size=(6, *shape)).astype("f4")
    loss_fn = lambda model, x: (model(x) ** 2).mean()  # noqa: E731
    precision = HALF_PARTIALS if half else Precision()
    trainer = Trainer(model, loss_fn, SGD, micro_batches=3, layout=Layout(split=2), precision=precision)
    assert_close(trainer.gradients(x), nnx.jit(nnx.grad(loss_fn))(model, x), atol=5e-4 if half else 2e-6)


def test_a_window_longer_than_its_input_gives_an_empty_result():
    model, x = nnx.Conv(1, 16, (3,), padding="VALID", rngs=nnx.Rngs(0)), np.ones((4, 2, 1), "f4")
    assert Trainer(model, lambda model, x: model(x).sum(), SGD).predict(x).shape == model(x).shape


@pytest.mark.parametrize("rows", [(6,), (2, 3)], ids=str)
def test_wide_weight_gradients_over_any_leading_axes(rows):
    random = np.random.default_rng(0)
    w, x = random.normal(size=(128, 2, 80)).astype("f4"), random.normal(size=(*rows, 128)).astype("f4")
    loss_fn = lambda w, x: jnp.sin(jnp.tensordot(x, w, 1) / 8).sum(-1).mean()  # noqa: E731
    assert_close(Trainer(w, loss_fn, SGD, micro_batches=2).gradients(x), jax.grad(loss_fn)(w, x))


def test_batched_matmuls_with_float16_partials():
    x, w = np.random.default_rng(0).normal(size=(2, 3, 5, 7, 4)).astype("f4")
    loss_fn = lambda w, x: jnp.sin(jnp.einsum("abcd,ebcd->bea", x, w) / 4).mean()  # noqa: E731
    assert_close(Trainer(w, loss_fn, SGD, precision=HALF_PARTIALS).gradients(x), jax.grad(loss_fn)(w, x), atol=1e-4)
