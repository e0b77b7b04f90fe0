"""PyTorch's layers and functions, exported: what is left has rules, and gives the eager values and gradients."""

import operator
from functools import cache

import jax
import jax.numpy as jnp
import pytest

from ipujax._adapters.aten.rules import RULES, apply_rule

torch = pytest.importorskip("torch")

from aten_cases import assert_close, shaped_like, to_jax  # noqa: E402

nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.slow


def classes(x):
    return (x[:, 0, 0] > 0).long() + 1


def rows(x):
    return x.flatten(0, 1)


def assigned(x):
    y = x.clone()
    y[:, 1:3] = x[:, :2] * 2
    y[y > 1] = 0.5
    y[0, [0, 2], 1] += 1
    y.diagonal(0, 1, 2).zero_()
    return y.index_fill(1, torch.tensor([1]), 2.0).index_copy(2, torch.tensor([3, 0]), x[..., :2])


def routed(x):
    """As a mixture of experts groups its tokens."""
    shares, experts = x[2].softmax(-1).topk(2)
    order = experts.flatten().sort(stable=True).indices
    counts = torch.histc(experts.float(), 6, 0, 5).cumsum(0)
    return shares.flatten()[order], counts, F.one_hot(experts, 6), torch.empty_like(order).scatter(0, order, order)


def square(x):
    return x[..., :4] + 4 * torch.eye(4)


# Each takes a tensor of shape [3, 4, 6], whose first row is zeros and whose second has corners and ties.
USES = {
    "activations": lambda: [
        *(nn.ReLU(), nn.ReLU6(), nn.SELU(), nn.CELU(), nn.GELU(), nn.SiLU(), nn.Mish(), nn.PReLU(4), nn.GLU()),
        *(nn.Softsign(), nn.Softshrink(), nn.Hardshrink(), nn.Tanhshrink(), nn.LogSigmoid(), nn.Hardswish()),
        *(nn.Softmin(1), nn.RReLU().eval(), nn.Softplus(), nn.Threshold(0.5, 2), nn.Hardsigmoid()),
    ],
    "layers": lambda: [
        *(nn.Linear(6, 3), nn.Conv1d(4, 2, 2, padding="same"), nn.Conv2d(3, 2, 3, padding=1, padding_mode="circular")),
        *(nn.ConvTranspose1d(4, 2, 3, 2), nn.LayerNorm(6), nn.RMSNorm(6), nn.GroupNorm(2, 4, 0.1), nn.BatchNorm1d(4)),
        *(nn.InstanceNorm1d(4, 0.1, affine=True), nn.LocalResponseNorm(2), nn.BatchNorm1d(4).eval()),
        nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 2, 3), dim=2),
        nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)).eval(),
    ],
    "sequences": lambda: [
        *(nn.LSTM(6, 3, 2, bidirectional=True), nn.GRU(6, 3), nn.RNN(6, 3)),
        nn.TransformerEncoderLayer(6, 2, 8, 0.0),
        *(nn.Sequential(nn.Flatten(0, 1), cell(6, 3)) for cell in (nn.LSTMCell, nn.GRUCell, nn.RNNCell)),
    ],
    "images": lambda: [
        *(nn.MaxPool1d(2), nn.MaxPool2d(2, return_indices=True), nn.AvgPool2d(3, 2, 1), nn.AdaptiveMaxPool1d(4)),
        *(nn.AdaptiveAvgPool2d(1), nn.Unfold(2), nn.Fold((3, 4), 2), nn.ReflectionPad1d(2), nn.ReplicationPad1d(2)),
        *(nn.Upsample(scale_factor=1.5, mode=mode) for mode in ("nearest", "nearest-exact", "linear", "area")),
        lambda x: F.interpolate(x[None], (3, 9), mode="bicubic", antialias=True),
        lambda x: F.pixel_unshuffle(F.pixel_shuffle(x[..., None], 2), 2),
        lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
        lambda x: F.grid_sample(x[None], F.affine_grid(x[2:, :2, :3], [1, 3, 2, 5], False), align_corners=False),
        lambda x: F.channel_shuffle(x, 2),
    ],
    "losses": lambda: [
        *(lambda x, loss=loss: loss(x[0], x[1]) for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)),
        lambda x: F.cross_entropy(x[:, 0], classes(x), label_smoothing=0.1),
        lambda x: F.nll_loss(x[:, 0], classes(x)),
        lambda x: F.binary_cross_entropy(x.sigmoid(), (x > 0).float()),
        lambda x: F.kl_div(x.log_softmax(-1), (x > 0) / 2, reduction="batchmean"),
        lambda x: F.soft_margin_loss(x, (x > 0) * 2.0 - 1),
        lambda x: F.multi_margin_loss(x[:, 0], classes(x)),
        lambda x: F.multilabel_soft_margin_loss(x[2], (x[1] > 0).float()),
        lambda x: F.hinge_embedding_loss(x, (x > 0) * 2.0 - 1),
        lambda x: F.margin_ranking_loss(x[0], x[1], torch.ones(4, 6)),
        lambda x: F.triplet_margin_loss(*x),
        lambda x: F.cosine_embedding_loss(x[1], x[2], torch.tensor([1, -1, 1, -1])),
        lambda x: F.poisson_nll_loss(x, x.abs()),
    ],
    "distances": lambda: [
        lambda x: F.normalize(x, dim=-1, eps=0.1),
        lambda x: F.cosine_similarity(x[0], x[1], eps=0.1),
        lambda x: (x.norm(dim=-1), x.norm(p=1), x.std(-1), x.var(), torch.linalg.norm(x, dim=(1, 2))),
        lambda x: (torch.cdist(x[0], x[1]), F.pdist(x[0]), F.pairwise_distance(x[0], x[1]), torch.dist(x[0], x[1])),
        lambda x: x.renorm(2, 0, 1.0),
    ],
    "elements": lambda: [
        lambda x: (x.clamp_min(0), x.clamp_max(1), x.clip(-1, 1), x.square(), x.sgn(), x.frac(), 1 - x, 2 / (x + 9)),
        lambda x: (x.long() // 2, 2**x, x.lerp(x[0], 0.3), x.addcmul(x, x), x.nan_to_num(), x.sinc(), x.deg2rad()),
        lambda x: (x.sigmoid().logit(1e-3), torch.special.ndtr(x), torch.special.log_ndtr(x), x.isfinite()),
        lambda x: (
            torch.where(x > 0, x, 0),
            torch.isclose(x, x[0]),
            torch.isin(x, x[1, 0]),
            x.long().heaviside(x.long()),
        ),
        lambda x: (
            torch.logaddexp2(x, x[0]),
            torch.special.xlog1py(x, x.abs()),
            x.copysign(-1),
            x.ldexp(classes(x)[0]),
        ),
    ],
    "reductions": lambda: [
        lambda x: (x.max(), *x.min(1), *x.long().aminmax(dim=1), x.nansum(), x.nanmean(1), x.count_nonzero(1)),
        lambda x: (x.argsort(stable=True), *x.median(1), x.cumprod(1), x.logsumexp(1), x.diff(), x[0].trace()),
        lambda x: (x[2].quantile(0.3, 1), torch.trapezoid(x), x[2].nanmedian()),
        routed,
    ],
    "shapes": lambda: [
        assigned,
        lambda x: (*x.chunk(2, 1), *x.tensor_split([1], 2), torch.stack(x.unbind(1)), x.T.contiguous(), x.rot90()),
        lambda x: (x.repeat_interleave(2, 1), x.tile(2), x.narrow(1, 1, 2), x.unfold(2, 3, 2), x.squeeze(), x.roll(1)),
        lambda x: (x.diag_embed(), torch.block_diag(*x), *torch.meshgrid(x[1, 0], x[2, 0], indexing="xy")),
        lambda x: (x.take(classes(x)), x.take_along_dim(x.argmax(1, True), 1), x.masked_scatter(x > 0, x)),
        lambda x: (torch.linspace(0, 1, 5), torch.logspace(0, 1, 5), x.new_ones(2), torch.tril_indices(3, 4)),
        lambda x: (F.embedding(classes(x), x[1], 1), F.embedding_bag(classes(x)[None], x[1])),
    ],
    "algebra": lambda: [
        lambda x: (torch.einsum("bij,bkj->ik", x, x), x[1, 0].outer(x[2, 0]), x[1, 0].dot(x[2, 0]), x[1].mv(x[2, 0])),
        lambda x: (torch.tensordot(x, x, ([0], [0])), x[1].kron(x[2]), torch.linalg.cross(x[..., :3], x[..., 3:])),
        lambda x: F.bilinear(x[1], x[2, :, :4], x.mT),
        lambda x: (square(x).inverse(), square(x).det(), square(x).logdet(), torch.linalg.solve(square(x), x)),
        lambda x: (torch.linalg.cholesky(square(x) @ square(x).mT), torch.linalg.pinv(square(x))),
        lambda x: (torch.fft.irfft2(torch.fft.rfft2(x) * 1j), torch.fft.fftshift(torch.fft.fft(x).conj().imag)),
        lambda x: torch.view_as_real(
            torch.view_as_complex(x.unflatten(2, (3, 2))) * torch.polar(x[2, 0, :3].abs(), x[1, 0, :3])
        ),
        lambda x: torch.stft(rows(x), 4, 2, window=torch.hann_window(4), return_complex=True).real,
    ],
}
DRAWS = [
    *(nn.Dropout(), nn.Dropout1d(), nn.AlphaDropout(), nn.FeatureAlphaDropout(), nn.RReLU(), F.gumbel_softmax),
    *(torch.rand_like, torch.randn_like, lambda x: torch.randint_like(x, 5), lambda x: torch.normal(x, 2.0)),
    lambda x: (torch.rand(3), torch.randn(3), torch.randint(2, 5, [3]), torch.randperm(3), x.sigmoid().bernoulli()),
    lambda x: (x.clone().uniform_(), x.clone().normal_(), x.clone().bernoulli_(0.3), x.clone().bernoulli_(x.sigmoid())),
    lambda x: (rows(x).softmax(-1).multinomial(2), x.clone().random_(3)),
    lambda x: torch.distributions.Normal(x, 1.0, validate_args=False).rsample(),
    lambda x: torch.distributions.Beta(x.exp(), 1.0, validate_args=False).sample(),
]


class Uses(nn.Module):
    def __init__(self, uses):
        super().__init__()
        self.uses, self.layers = uses, nn.ModuleList(use for use in uses if isinstance(use, nn.Module))

    def forward(self, *copies):
        return [jax.tree.leaves(use(x)) for use, x in zip(self.uses, copies, strict=True)]


@cache
def decompositions():
    return {op: each for op, each in torch.export.default_decompositions().items() if str(op) not in RULES}


def exported(module, copies):
    """The module as a JAX function of its inputs."""
    program = torch.export.export(module, copies).run_decompositions(decompositions())
    state, signature = {**program.state_dict, **program.constants}, program.graph_signature
    held = [to_jax(state[spec.target]) for spec in signature.input_specs if spec.target]
    names = {str(node.target) for node in program.graph.nodes if isinstance(node.target, torch._ops.OpOverload)}
    assert {name for name in names - set(RULES) if not name.startswith("aten._assert")} == set()

    def run(copies):
        values, inputs = {}, iter([*map(jnp.asarray, held), *copies])
        for node in program.graph.nodes:
            args, kwargs = torch.fx.node.map_aggregate(
                (node.args, node.kwargs), lambda each: values[each] if isinstance(each, torch.fx.Node) else to_jax(each)
            )
            if node.op == "placeholder":
                values[node] = next(inputs)
            elif node.op == "output":
                return program.call_spec.out_spec.unflatten(args[0][-len(signature.user_outputs) :])
            elif node.target is operator.getitem:
                values[node] = args[0][args[1]]
            elif str(node.target) in RULES:
                result = shaped_like(node.meta["val"])
                values[node] = apply_rule(str(node.target), args, kwargs, result, lambda: jax.random.key(0))

    return run


def copies_of_input(count):
    x = torch.randn(3, 4, 6)
    x[0, 0], x[1, 0] = 0, torch.tensor([-1, -0.5, 0, 0.5, 1, 1])
    return tuple(x.clone().requires_grad_() for _ in range(count))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", USES)
def test_an_export_has_the_eager_values_and_gradients(kind):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = Uses(USES[kind]())
        copies = copies_of_input(len(module.uses))
        run = exported(module, copies)
        expected = module(*copies)
        weights = [torch.randn(each.shape) * each.requires_grad for each in jax.tree.leaves(expected)]

    def total(results, weights):
        return sum((each * weight).sum() for each, weight in zip(jax.tree.leaves(results), weights, strict=True))

    def loss(copies):
        results = run(copies)
        return total(jax.tree.map(jnp.float32, results), map(to_jax, weights)), results

    gradients, found = jax.jit(jax.grad(loss, has_aux=True))([*map(to_jax, copies)])
    expected_gradients = torch.autograd.grad(total(expected, weights), copies, materialize_grads=True)
    for use in range(len(copies)):
        for at, pair in enumerate(zip(found[use], expected[use], strict=True)):
            assert_close(*pair, f"use {use}, result {at}")
        assert_close(gradients[use], expected_gradients[use], f"use {use}, gradient")


def test_random_layers_and_functions_have_rules():
    copies = copies_of_input(len(DRAWS))
    jax.eval_shape(exported(Uses(DRAWS), copies), [*map(to_jax, copies)])
