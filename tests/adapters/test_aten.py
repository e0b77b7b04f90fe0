"""Each ATen rule against PyTorch's eager operation, in value and in gradient."""

import inspect
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ipujax._adapters.aten.rules import INEXPRESSIBLE, RULES, UnsupportedArguments, apply_rule
from ipujax._compiler.fusible import keeping_fusibles

torch = pytest.importorskip("torch")

from aten_cases import CASES, LONGEST, assert_close, mask, real, shaped_like, to_jax, whole  # noqa: E402

pytestmark = pytest.mark.slow

# Only these first results mean anything outside PyTorch's own backward pass.
MEANINGFUL = {"aten._embedding_bag.default": 1, "aten._embedding_bag_forward_only.default": 1}
# Their vectors' signs are arbitrary, so their results are squared.
UNSIGNED = {"aten.linalg_eigh.default", "aten.linalg_svd.default"}


def operation(name):
    if name == "aten.copy.default":  # only the form that it stands for has a gradient
        return lambda self, src: self.clone().copy_(src)
    if name.startswith("transformers."):
        pytest.importorskip("transformers.integrations.moe")
    return reduce(getattr, name.split("."), torch.ops)


def no_key():
    raise AssertionError("It asked for a key, with nothing to draw.")


class Comparison:
    """One call, which PyTorch runs at once. JAX runs it later with the operation's other calls, as one program."""

    def __init__(self, name, arguments):
        self.name = name
        self.leaves, self.tree = jax.tree.flatten(arguments)
        self.tensors = {at: leaf for at, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)}
        varied = {
            at: tensor.clone().requires_grad_()
            for at, tensor in self.tensors.items()
            if (tensor.is_floating_point() or tensor.is_complex()) and not hasattr(tensor, "is_fixed")
        }
        args, kwargs = self.tree.unflatten(varied.get(at, leaf) for at, leaf in enumerate(self.leaves))
        results = operation(name)(*args, **kwargs)
        self.like, self.results = shaped_like(results), self.compared(results)
        random = torch.Generator().manual_seed(0)
        self.cotangents = {
            at: torch.randn(each.shape, dtype=each.dtype, generator=random)
            for at, each in enumerate(self.results)
            if each.requires_grad
        }
        self.gradients = {}
        if self.cotangents:
            outputs = [self.results[at] for at in self.cotangents]
            self.gradients = torch.autograd.grad(outputs, varied, [*self.cotangents.values()], materialize_grads=True)

    def compared(self, results):
        results = jax.tree.leaves(results)[: MEANINGFUL.get(self.name)]
        return [each * each for each in results] if self.name in UNSIGNED else results

    def operands(self):
        return jax.tree.map(to_jax, (self.tensors, self.cotangents))

    def run(self, arrays, cotangents):
        def forward(varied):
            given = arrays | varied
            args, kwargs = self.tree.unflatten(
                given[at] if at in given else to_jax(leaf) for at, leaf in enumerate(self.leaves)
            )
            results = self.compared(apply_rule(self.name, args, kwargs, self.like, no_key))
            assert not any(each.weak_type for each in results)
            return {at: results[at] for at in cotangents}, results

        _, backward, results = jax.vjp(forward, {at: arrays[at] for at in self.gradients}, has_aux=True)
        # The two libraries' complex gradients are each other's conjugates.
        return results, jax.tree.map(jnp.conj, backward(jax.tree.map(jnp.conj, cotangents))[0])


@pytest.mark.parametrize("name", sorted(CASES))
def test_a_rule_has_pytorchs_values_and_gradients(name):
    calls = [Comparison(name, arguments) for arguments in CASES[name]]
    run_all = jax.jit(lambda operands: [call.run(*each) for call, each in zip(calls, operands, strict=True)])
    for number, (call, (results, gradients)) in enumerate(
        zip(calls, run_all([each.operands() for each in calls]), strict=True)
    ):
        for at, (found, expected) in enumerate(zip(results, call.results, strict=True)):
            assert_close(found, expected, f"case {number}, result {at}")
        for at, expected in call.gradients.items():
            assert_close(gradients[at], expected, f"case {number}, gradient {at}")


def result_of(name, *args, like, key=no_key, **kwargs):
    """A rule's result, for tensors and a result like the tensor or tensors in `like`."""
    args, kwargs = jax.tree.map(
        lambda each: jnp.asarray(to_jax(each)) if torch.is_tensor(each) else each, (args, kwargs)
    )
    return apply_rule(f"aten.{name}", args, kwargs, shaped_like(like), key)


def test_every_core_operation_has_a_rule_or_a_reason():
    # `dir(torch.ops.aten)` lists only those that have been used.
    names = (name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    overloads = (operation(name if name.count(".") == 2 else f"{name}.default") for name in names)
    core = {str(each) for each in overloads if torch.Tag.core in getattr(each, "tags", ())}
    assert len(core) > 180
    assert core <= {*RULES, *INEXPRESSIBLE}
    assert not {*RULES} & {*INEXPRESSIBLE}
    assert all(str(operation(name)) == name for name in INEXPRESSIBLE)


def test_every_rule_is_tested():
    assert {*CASES, *(f"aten.{name}" for name, *_ in DRAWS)} == {*RULES}


def test_a_rule_takes_every_argument_of_its_schema_by_name_and_has_its_default():
    placement = {"dtype", "device", "layout", "memory_format", "non_blocking", "pin_memory", "generator"}
    for name in sorted(RULES.keys() - {"transformers.grouped_mm_fallback.default", "aten.copy.default"}):
        parameters = inspect.signature(RULES[name]).parameters
        for position, argument in enumerate(operation(name)._schema.arguments, 1):
            if argument.kwarg_only and argument.name in placement:
                continue
            parameter = parameters["from_" if argument.name == "from" else argument.name]
            assert argument.kwarg_only or list(parameters).index(parameter.name) == position, (name, argument.name)
            if argument.has_default_value():
                defaults = (set(np.ravel(each)) for each in (parameter.default, argument.default_value))
                assert next(defaults) == (next(defaults) or {None} & set(np.ravel(parameter.default))), (
                    name,
                    argument.name,
                )


def full(value, dtype=torch.float32):
    return torch.full([20_000], value, dtype=dtype)


DRAWS = [
    ("_sample_dirichlet.default", torch.tensor([[0.5, 2]]).repeat(10_000, 1)),
    ("_standard_gamma.default", full(2.5)),
    ("bernoulli.Tensor", full(0), full(0.2)),
    ("bernoulli.default", full(0.7)),
    ("bernoulli.p", full(0, torch.bfloat16), 0.1),
    ("cauchy.default", full(0), 1.0, 3.0),
    ("exponential.default", full(0), 3.0),
    ("geometric.default", full(0), 0.3),
    ("log_normal.default", full(0), 0.5, 0.3),
    ("multinomial.default", torch.tensor([[1.0, 0, 5, 2], [0, 0, 1, 1]]), 10_000, True),
    ("multinomial.default", torch.tensor([[1.0, 0, 5, 2]]).repeat(10_000, 1), 2),
    ("native_dropout.default", full(2), 0.25, True),
    ("native_dropout.default", full(2), 1.0, None),
    ("native_dropout.default", full(2), 0.25, False),
    ("normal.Tensor_Tensor", full(1), full(3)),
    ("normal.Tensor_float", full(1), 3.0),
    ("normal.float_Tensor", 1.0, full(3)),
    ("normal.float_float", 1.0, 3.0, [20_000]),
    ("normal_functional.default", full(0), 1.0, 3.0),
    ("poisson.default", full(2.5)),
    ("rand.default", [20_000]),
    ("rand_like.default", full(3)),
    ("randint.default", 5, [20_000]),
    ("randint.low", -2, 5, [20_000]),
    ("randint_like.default", full(0), 5),
    ("randint_like.low_dtype", full(0), -2, 5),
    ("randn.default", [20_000]),
    ("randn_like.default", full(3)),
    ("random.to", full(0), 5),
    ("randperm.default", 1000),
    ("rrelu_with_noise_functional.default", full(-2), full(0), 0.1, 0.4, True),
    ("uniform.default", full(0), -1.0, 3.0),
]


def keys():
    return iter(jax.random.split(jax.random.key(0), 4)).__next__


def assert_distributed_alike(found, expected):
    """Kolmogorov and Smirnov's test, which two samples of 20,000 from one distribution fail once in 100,000 times."""
    found, expected = (np.sort(np.asarray(each, np.float32).round(4), None) for each in (found, to_jax(expected)))
    both = np.concatenate([found, expected])
    assert np.abs(found.searchsorted(both, "right") - expected.searchsorted(both, "right")).max() < 0.025 * len(found)


@pytest.mark.parametrize("draw", DRAWS, ids=lambda draw: draw[0])
def test_a_draw_has_pytorchs_distribution(draw):
    name, *args = draw
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = operation(f"aten.{name}")(*args)
    found = jax.jit(lambda: result_of(name, *args, like=expected, key=keys()))()
    for pair in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_distributed_alike(*pair)


def test_attention_drops_and_rescales_its_weights():
    query, value = torch.zeros(1, 5000, 2), torch.eye(4)[None]
    result = result_of(
        "scaled_dot_product_attention.default", query, query[:, :4], value, None, 0.2, like=real(1, 5000, 4), key=keys()
    )
    assert_distributed_alike(result, (torch.arange(20_000) % 5 > 0) / 4 / 0.8)
    assert (result[0, :256] != result[0, 256:512]).any()  # each block of queries draws for itself


def test_long_attention_holds_no_score_for_every_pair():
    def total(x):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return apply_rule("aten.scaled_dot_product_attention.default", (x, x, x), {}, like, no_key).sum()

    compiled = jax.jit(jax.grad(total)).lower(jax.ShapeDtypeStruct((1, 1, 8192, 4), "f4")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8192**2


def test_recurrent_layers_drop_between_layers_and_not_after_the_last():
    ones, passes_on = torch.ones(100, 100, 2), [torch.eye(2), torch.zeros(2, 2)]
    start, settings = torch.zeros(3, 100, 2), (False, 3, 0.5, True, False, False)
    outputs, _ = result_of("rnn_relu.input", ones, start, passes_on * 3, *settings, like=(ones, start), key=keys())
    assert_distributed_alike(outputs, (torch.arange(20_000) % 4 == 0) * 4.0)


def test_an_lstm_can_run_in_the_kernels():
    call = Comparison("aten.lstm.input", CASES["aten.lstm.input"][0])
    with keeping_fusibles(True):
        text = str(jax.make_jaxpr(call.run)(*call.operands()))
    assert text.count("kernel=lstm_forward") == text.count("kernel=lstm_backward") == 4


def test_a_linear_layer_is_one_product_with_the_weight_as_it_lies():
    result = shaped_like(real(2, 3, 7))
    jaxpr = jax.make_jaxpr(lambda *args: apply_rule("aten.linear.default", args, {}, result, no_key))
    assert [each.primitive.name for each in jaxpr(jnp.ones((2, 3, 5)), jnp.ones((7, 5))).eqns] == ["dot_general"]


@pytest.mark.parametrize("index", [-6, -1, 5])
def test_an_index_that_pytorch_refuses_gives_nan(index):
    x, indices = real(5, 5), torch.tensor([0, index, 1, 2, 3])
    calls = [
        ("embedding.default", x, indices),
        ("index_select.default", x, 0, indices),
        ("gather.default", x, 0, indices.expand(5, 5)),
        ("scatter.value", x, 0, indices[None], 1.0),
        ("scatter_add.default", x, 0, indices[None], x),
        ("index_add.default", x, 0, indices, x),
        *([("index.Tensor", x, [indices]), ("index_put.default", x, [indices], x)] if index != -1 else []),
    ]
    for name, *args in calls:
        assert np.isnan(result_of(name, *args, like=x)).any(), name

    def loss(logits):
        return result_of("cross_entropy_loss.default", logits, indices, like=real())

    value, gradient = jax.value_and_grad(loss)(jnp.ones((5, 5)))
    assert np.isnan(value)
    assert np.isnan(gradient).any()


def test_too_few_values_for_a_mask_give_nan():
    x, chosen = real(5), torch.tensor([True, False, True, True, False])
    assert np.isnan(result_of("masked_scatter.default", x, chosen, real(2), like=x)).any()
    assert np.isnan(result_of("index_put.default", x, [chosen], real(2), like=x)).any()


def test_the_extremes_of_64_bits_become_those_of_32():
    assert result_of("full.default", [], LONGEST, like=whole(0, 1)) == 2**31 - 1
    assert result_of("full.default", [], np.finfo(np.float64).min, like=real()) == np.finfo(np.float32).min


def test_64_bits_are_kept_where_jax_has_them():
    with jax.enable_x64():
        x = whole(1, 9, 3)
        assert_close(result_of("mul.Tensor", x, 2**40, like=x), x * 2**40, "integers")
        y = real(3).double()
        np.testing.assert_allclose(result_of("softmax.int", y, 0, like=y), y.softmax(0), rtol=1e-14)


@pytest.mark.parametrize(
    ("message", "name", "args", "kwargs", "result"),
    [
        ("does not fit JAX's 32-bit", "mul.Tensor", (whole(0, 5, 3), 2**40), {}, whole(0, 5, 3)),
        ("does not fit JAX's 32-bit", "arange.start_step", (0, 2**32, 2**31), {}, whole(0, 5, 2)),
        ("see its bytes", "view.dtype", (whole(0, 5, 3), np.dtype("uint8")), {}, real(24).byte()),
        ("depends on the mask's values", "index.Tensor", (real(3), [mask(3)]), {}, real(3)),
        ("Make one mask", "index_put.default", (real(3, 3), [mask(3), mask(3)], real()), {}, real(3, 3)),
        ("reach outside", "as_strided.default", (real(3), [2], [3]), {}, real(2)),
        ("seed the trainer", "bernoulli.default", (real(3),), {"generator": torch.Generator()}, real(3)),
        (
            "scale_grad_by_freq",
            "_embedding_bag.default",
            (real(3, 2), whole(0, 3, 2), whole(0, 1, 1), True),
            {},
            real(),
        ),
        ("one matrix for each group", "_grouped_mm.default", (real(3, 2), real(2, 3), whole(0, 1, 1)), {}, real()),
        ("image of integers", "upsample_linear1d.vec", (real(1, 1, 2).byte(), [3], False, None), {}, real(1, 1, 3)),
        ("full_matrices=False", "linalg_svd.default", (real(3, 2),), {}, real()),
        ("Give `rtol`", "linalg_pinv.atol_rtol_tensor", (real(3, 2),), {"atol": real()}, real(2, 3)),
        (r"gives shape \(3,\), where PyTorch gives \(4,\)", "neg.default", (real(3),), {}, real(4)),
    ],
)
def test_arguments_that_cannot_be_honoured_are_refused(message, name, args, kwargs, result):
    with pytest.raises(UnsupportedArguments, match=message):
        result_of(name, *args, like=result, **kwargs)
