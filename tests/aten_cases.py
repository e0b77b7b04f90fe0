"""Calls of every ATen operation that has a rule and draws nothing, with odd shapes, corners and unusual arguments."""

from math import inf, nan

import jax
import jax.numpy as jnp
import numpy as np
import torch

CASES = {}  # a name in RULES -> [(args, kwargs)]
LONGEST = torch.iinfo(torch.int64).max
TOLERANCES = {"float32": 2e-5, "complex64": 2e-5, "float16": 2**-10, "bfloat16": 2**-7}
_random = np.random.default_rng(0)


def jax_type(dtype):
    return jax.dtypes.canonicalize_dtype(jnp.dtype(str(dtype).removeprefix("torch.")))


def to_jax(value):
    if isinstance(value, torch.Tensor):
        plain = value.detach().float() if value.dtype == torch.bfloat16 else value.detach().resolve_conj().resolve_neg()
        return plain.numpy().astype(jax_type(value.dtype))
    if isinstance(value, torch.dtype):
        return jax_type(value)
    return None if isinstance(value, torch.device | torch.layout | torch.memory_format) else value


def shaped_like(results):
    if isinstance(results, list | tuple):
        return tuple(map(shaped_like, results))
    return None if results is None else jax.ShapeDtypeStruct(results.shape, jax_type(results.dtype))


def assert_close(found, expected, what):
    """To a share of the largest element, since sums cancel."""
    expected = to_jax(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), what
    tolerance = TOLERANCES.get(expected.dtype.name, 0)
    found, expected = (
        np.asarray(each).astype(np.result_type(each.dtype.kind == "c" and 1j, 1.0)) for each in (found, expected)
    )
    scale = min(np.abs(expected[np.isfinite(expected)]).max(initial=0), 1)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * scale, err_msg=what)


def case(names, *args, **kwargs):
    for name in names.split():
        name = name if "." in name else f"{name}.default"
        CASES.setdefault(name if name.count(".") == 2 else f"aten.{name}", []).append((args, kwargs))


def real(*shape):
    return torch.tensor(_random.normal(size=shape), dtype=torch.float32)


def between(low, high, *shape):
    return torch.tensor(_random.uniform(low, high, shape), dtype=torch.float32)


def whole(low, high, *shape):
    return torch.tensor(_random.integers(low, high, shape))


def tied(*shape):
    """Has equal elements and zeros."""
    return whole(-2, 3, *shape).float()


def mask(*shape):
    return whole(0, 2, *shape).bool()


def half(*shape):
    return real(*shape).bfloat16()


def waves(*shape):
    return torch.complex(real(*shape), real(*shape))


def fixed(tensor):
    """Marks a tensor that PyTorch gives no gradient."""
    tensor.is_fixed = True
    return tensor


T = torch.tensor
CORNERS = T([-100, -6, -3, -1, -0.5, 0, 0.5, 1, 1.5, 2.5, 3, 6, 19.5, 100])


def elementwise():
    case("acos asin atanh erfinv", between(-0.9, 0.9, 3, 5))
    case("acosh digamma lgamma log log10 log2 reciprocal rsqrt sqrt", between(1.1, 4, 3, 5))
    case("asinh atan cos cosh erf erfc exp exp2 expm1 sin sinh tanh neg _neg_view", real(3, 5))
    case("i0 special_i0e special_i1 special_i1e special_log_ndtr", real(7))
    case("log1p special_ndtri tan", between(0.1, 0.9, 7))
    case("sqrt exp sigmoid reciprocal", whole(1, 5, 7))
    case("sqrt log", T([0.0, 1.0]))
    case("abs sign signbit ceil floor round trunc sigmoid angle sinc", CORNERS)
    case("abs sign neg ceil round bitwise_not logical_not isnan isinf", whole(-3, 4, 7))
    case("abs angle _conj _conj_physical exp", torch.cat([waves(5), T([0j])]))
    case("bitwise_not logical_not sign", mask(7))
    case("isinf isnan sign", T([nan, inf, -inf, 1]))
    case("round.decimals", real(7) * 10, decimals=1)
    case("polar complex", between(0.5, 2, 3, 5), real(5))

    case("add.Tensor sub.Tensor", real(3, 1, 5), whole(-3, 3, 2, 1), alpha=3)
    case("add.Scalar sub.Scalar", whole(-3, 3, 7), 2.5, 2)
    case("add.Tensor mul.Tensor maximum minimum", mask(7), mask(3, 7))
    case("add.Tensor mul.Tensor div.Tensor", half(7), fixed(T(1.25)))
    case("add.Tensor mul.Tensor", whole(100, 200, 7).byte(), 3)
    case("mul.Tensor div.Tensor", waves(3, 5), real(5))
    case("mul.Scalar mul.Tensor", (real(7) / 100).half(), 2.0**10 + 0.25)
    case("div.Scalar", (real(7) * 1000).half(), 1e5)
    case("div.Tensor", whole(-9, 9, 7), whole(1, 5, 7))
    for mode in (None, "floor", "trunc"):
        case("div.Tensor_mode", whole(-9, 9, 3, 4), T([-3, -2, 2, 4]), rounding_mode=mode)
        case("div.Tensor_mode", real(3, 5) * 5, real(5), rounding_mode=mode)
        case("div.Scalar_mode", whole(-9, 9, 7), -2, rounding_mode=mode)
    case("fmod.Tensor remainder.Tensor", real(3, 5) * 5, real(5))
    case("fmod.Scalar remainder.Scalar", whole(-9, 9, 7), -4)
    case("remainder.Scalar_Tensor", 7, whole(1, 5, 7))
    case("atan2 maximum minimum fmax fmin logaddexp copysign.Tensor", tied(5, 7), tied(7))
    case("maximum minimum fmax fmin", fixed(T([nan, 1, 2])), fixed(T([0, nan, 3])))
    case("copysign.Scalar", CORNERS, -0.0)
    case("ldexp.Tensor", real(7), whole(0, 5, 7))
    case("gcd lcm", whole(-20, 20, 7), whole(1, 9, 7))
    case("hypot", real(3, 5), real(5))
    case("xlogy.Tensor", T([0.0, 2, -1]), T([2, 3, 0.5]))
    case("xlogy.Tensor", T([0.0, 0, 2]), fixed(T([0.0, -1, 0])))
    for exponent in (0, 1, 2, 3, -2, 0.5, -0.5, 1.5, 2.0):
        case("pow.Tensor_Scalar", T([0.0, 0.5, 2]), exponent)
    case("pow.Tensor_Scalar", whole(-3, 4, 7), 3)
    case("pow.Tensor_Tensor", T([[0.0], [0.5], [2]]), T([0.0, 1, 2, 2.5]))
    case("pow.Tensor_Tensor", T([[-1], [1], [2], [-3]]), T([-3, -2, 0, 3]))
    case("pow.Scalar", 10000, between(0, 1, 7))
    case("pow.Scalar", 2, whole(0, 9, 7))
    for name in ("and", "or", "xor"):
        case(f"bitwise_{name}.Tensor logical_{name}", whole(-9, 9, 3, 5), whole(0, 3, 5))
        case(f"bitwise_{name}.Tensor logical_{name}", mask(3, 5), mask(5))
        case(f"bitwise_{name}.Scalar", whole(-9, 9, 7), 6)
    for name, operator in (("left", "l"), ("right", "r")):
        case(f"bitwise_{name}_shift.Tensor __{operator}shift__.Tensor", whole(-99, 99, 7), whole(0, 5, 7))
        case(f"bitwise_{name}_shift.Tensor_Scalar __{operator}shift__.Scalar", whole(-99, 99, 7), 2)
    for name in ("eq", "ge", "gt", "le", "lt", "ne"):
        case(f"{name}.Tensor", tied(3, 5), whole(-2, 3, 5))
        case(f"{name}.Tensor", T([0.1, 0.2]).bfloat16(), T(0.1))
        case(f"{name}.Scalar", whole(-2, 3, 7), 0.5)
        case(f"{name}.Scalar", whole(-2, 3, 7), LONGEST)
    for bounds in ((-1, 1), (None, 0), (0.5, None), (1, -1), (0, 0)):
        case("clamp", CORNERS, *bounds)
    case("clamp", whole(-5, 5, 7), -1.5, 2)
    case("clamp", whole(-5, 5, 7), 0, LONGEST)
    case("clamp", real(7).double(), torch.finfo(torch.float64).min)
    case("clamp.Tensor", tied(9, 7), tied(9, 1), tied(7))
    case("clamp.Tensor", tied(9, 7), None, tied(7))
    case("clamp.Tensor", tied(9, 7), tied(7))
    case("where.self", T([True, False, True]), T([1, nan, 2]), whole(0, 5, 2, 1))
    case("masked_fill.Scalar", real(3, 5), mask(5), -inf)
    case("masked_fill.Tensor", real(3, 5), mask(3, 1), T(2.0))


def activations():
    case("relu silu mish gelu elu celu leaky_relu hardtanh hardsigmoid hardswish softplus log_sigmoid", CORNERS)
    case("silu gelu softplus leaky_relu", half(7))
    case("gelu", CORNERS, approximate="tanh")
    case("elu", CORNERS, 1.5, 2, 0.5)
    case("celu leaky_relu", CORNERS, 0.3)
    case("hardtanh", CORNERS, 0, 6)
    case("softplus", CORNERS, 2, 5)
    case("rrelu_with_noise_functional", CORNERS, fixed(torch.zeros_like(CORNERS)), 0.1, 0.4)
    case("threshold", CORNERS, 0.5, -2)
    case("_prelu_kernel", tied(3, 5), real(1, 5))
    case("_softmax _log_softmax", real(3, 5, 2) * 30, -2, False)
    case("softmax.int log_softmax.int _safe_softmax", half(3, 300), 1, torch.float32)
    case("softmax.int log_softmax.int", half(3, 300), -1)
    case("softmax.int log_softmax.int", real(), 0)
    case("softmax.int _safe_softmax", T([[-inf, -inf], [0, -inf], [1, 2]]), 1)


def reductions():
    case("sum mean prod max min amax amin any all median", tied(3, 5))
    case("sum.dim_IntList mean.dim amax amin logsumexp any.dims all.dims", tied(3, 5, 2), [0, -1], True)
    case("sum.dim_IntList mean.dim amax any.dims all.dims", tied(3, 5), [])
    case("sum.dim_IntList mean.dim amax logsumexp", real(), [0])
    case("sum mean", half(3000) + 1)
    case("sum _is_all_true _is_any_true", mask(300))
    case("sum", whole(100, 200, 7).byte())
    case("sum", fixed(real(7) * 5), dtype=torch.int64)
    case("mean.dim sum.dim_IntList", half(3, 5), [1], dtype=torch.float32)
    case("logsumexp", T([[1000, 1000.0], [-inf, 0]]), [1])
    case("prod.dim_int any.dim all.dim cumsum cumprod cummax cummin", tied(5, 7), -2)
    case("cummax cummin", mask(3, 5), 1)
    case("logcumsumexp", real(3, 7), 1)
    case("cumsum", mask(3, 5), 1)
    case("cumsum", fixed(half(600) + 1), 0, dtype=torch.float32)
    spreads = "var.correction std.correction var_mean.correction std_mean.correction"
    case(spreads, real(3, 5, 2), [0, 2], correction=0, keepdim=True)
    case(spreads, T([[0.5, 0.5, 0.5], [1, 2, 4]]), [1])
    case(spreads, real(3, 5))
    case("var.dim", real(3, 5), [0], False, True)
    for order in (2, 1, 0, 3, 0.5, -1, inf, -inf):
        case("linalg_vector_norm", T([[0, 0, 0], [1, -2, 2], [0.5, 3 if order < 0 else 0, 1]])[order < 0 :], order, [1])
    case("linalg_vector_norm", waves(3, 5))
    case("linalg_vector_norm", half(3, 5), 2, [0], True, dtype=torch.float32)


def sorting():
    case("max.dim min.dim argmax argmin median.dim", tied(5, 6), 1, True)
    case("max.dim min.dim argmax argmin median.dim cummax cummin sort", T([[1, nan, 3, 0], [4, 2, inf, 3]]), -1)
    case("max.dim sort argmax", real(), 0)
    case("argmax argmin", tied(3, 5))
    case("sort", real(3, 5), 0, True)
    case("sort.stable", tied(5, 7), stable=True, dim=1, descending=True)
    case("topk", real(7, 3), 3, 0)
    case("topk", real(3, 7), 2, -1, False)
    case("topk", T([1, -nan, 3]), 2)
    case("nanmedian", T([1, nan, 3, 0, nan, 1]))
    case("nanmedian.dim", T([[1, nan, 3, 0], [4, 2, nan, nan]]), 1)
    case("kthvalue", real(3, 7), 3)
    case("searchsorted.Tensor", tied(3, 7).sort().values, tied(3, 4), right=True)
    case("searchsorted.Tensor", T([3.0, 1, 2]), tied(2, 5), side="left", sorter=T([1, 2, 0]), out_int32=True)
    case("searchsorted.Scalar", T([1, 3, 5]), 3.5)
    for right in (False, True):
        case("bucketize.Tensor", tied(3, 5), T([-1, 0, 2]), right=right)
    case("histc", fixed(whole(-1, 9, 50).float()), 7, 0, 6)
    case("histc", fixed(real(50)), 5)


def shapes():
    x = real(3, 5, 4)
    case("alias clone lift_fresh_copy tril triu", x)
    case("tril triu", mask(3, 5), -1)
    for dtype in (torch.int64, torch.bool, torch.bfloat16):
        case("_to_copy", x * 3, dtype=dtype, device=torch.device("cpu"))
    case("view _unsafe_view", x, [2, -1, 3])
    case("view.dtype", fixed(real(3, 2)), torch.int32)
    case("permute", x, [-1, 0, 1])
    case("transpose.int", x, -1, 0)
    case("expand", real(3, 1), [2, -1, 5])
    case("unsqueeze squeeze.dim", real(3, 1, 5), -2)
    case("squeeze.dims flip", real(1, 3, 5), [0, -1])
    for bounds in ((1, 1, LONGEST, 2), (-1, -3, -1), (0, 2, 1), (1, None, None), (2, -9, 9, 3)):
        case("slice.Tensor", x, *bounds)
        case("slice_scatter", x, real(*torch.ops.aten.slice(x, *bounds).shape), *bounds)
    case("select.int", x, -2, -1)
    case("select_scatter", x, real(3, 4), 1, -2)
    case("split.Tensor", x, 2, -2)
    case("split_with_sizes", x, [1, 0, 3], 2)
    case("unbind.int", x, 1)
    case("cat", [x, real(0), whole(0, 5, 3, 2, 4)], -2)
    case("copy", x, whole(0, 5, 4))
    case("copy", x, real(5, 1))
    case("repeat", real(3, 2), [2, 1, 3])
    case("roll", x, [1, -2], [0, 2])
    case("roll", x, [7])
    for where in ((1, 2, 0), (-2, 1, -1)):
        case("diagonal", x, *where)
        case("diagonal_scatter", x, real(*x.diagonal(*where).shape), *where)
    case("unfold", x, 1, 3, 2)
    case("as_strided", x, [4, 3], [2, 5], 3)
    case("view_as_complex", real(3, 2))
    case("view_as_real", waves(3))
    case("constant_pad_nd", x, [1, -2, 0, 3], 1.5)
    for rank, padding in ((1, [2, 3]), (1, [-1, 2]), (2, [1, 2, 3, 0]), (3, [1, 2, 0, 3, 2, 1])):
        case(f"reflection_pad{rank}d replication_pad{rank}d", real(2, *x.shape[-rank:]), padding)

    case("arange.start_step", 7, -5, -3)
    case("arange.start_step", 0, 5)
    case("arange.start_step", 0.5, 2, 0.1)
    case("arange.start_step", 0, 600, dtype=torch.bfloat16)
    case("full", [3, 2], 2.7, dtype=torch.int64)
    case("full_like fill.Scalar", fixed(real(3, 2)), -inf)
    case("fill.Tensor", x, T(2.0))
    case("tril_indices triu_indices", 3, 5, 1)
    case("scalar_tensor", 3, dtype=torch.float16)
    case("empty.memory_format", [0, 2])
    case("new_empty_strided", fixed(real(3)), [2, 0], [1, 1])
    case("empty_like", fixed(real(0, 2)))
    case("empty_strided empty_permuted", [2, 0], [1, 0])


def indexing():
    x = real(5, 4, 3)
    case("index.Tensor", x, [whole(-5, 5, 2, 1), None, whole(-3, 3, 6)])
    case("index.Tensor", x, [None, whole(0, 4, 7), T(1)])
    case("index_select", x, -2, whole(0, 4, 7))
    case("index_select", x, 0, T(2))
    case("gather", x, 1, whole(0, 4, 3, 7, 2))
    case("gather", real(), 0, T([0, 0]))
    case("embedding", real(5, 3), whole(0, 5, 2, 7))
    case("embedding", real(5, 3), whole(0, 5, 2, 7), 2, True)
    case("embedding_dense_backward", fixed(real(2, 7, 3)), whole(0, 5, 2, 7), 5, 2, True)
    case("nonzero_static", mask(3, 5), size=14)
    case("repeat_interleave.Tensor", T([2, 0, 3]), output_size=5)
    for mode in range(3):
        case("_embedding_bag", tied(5, 3), whole(0, 5, 11), T([0, 3, 3, 7]), False, mode, False, None, False, 1)
        case(
            "_embedding_bag_forward_only",
            fixed(real(5, 3)),
            whole(0, 5, 7),
            T([0, 3, 7]),
            False,
            mode,
            False,
            None,
            True,
        )
    case("_embedding_bag", real(5, 3), whole(0, 5, 7), T([0, 3]), False, 0, False, real(7))

    index = whole(0, 4, 3, 7, 2)
    case("scatter.src scatter_add", x, 1, index, real(3, 7, 2))
    case("scatter_add", fixed(real(5, 4, 3)), -2, index, fixed(real(4, 8, 3)))
    case("scatter.value", x, 1, index, 2.5)
    case("scatter.value", mask(5, 4, 3), 1, index, 1)
    for reduce in ("add", "multiply"):
        case("scatter.reduce", fixed(real(5, 4, 3)), 1, index, fixed(real(3, 7, 2)), reduce=reduce)
        case("scatter.value_reduce", fixed(real(5, 4, 3)), 1, index, 1.5, reduce=reduce)
    for include in (False, True):
        for reduce in ("sum", "prod", "mean", "amax", "amin"):
            case("scatter_reduce.two", tied(5, 4, 3), 1, index, tied(3, 7, 2), reduce, include_self=include)
            case(
                "scatter_reduce.two", whole(-5, 5, 4), 0, whole(0, 3, 7), whole(-5, 5, 7), reduce, include_self=include
            )
        case("index_reduce", x, 1, whole(0, 3, 7), real(5, 7, 3), "amax", include_self=include)
    case("index_add", x, -2, whole(0, 4, 7), real(5, 7, 3), alpha=2)
    for accumulate in (False, True):
        case("index_put", x, [T([0, -1, 0, 2])], real(4, 4, 3), accumulate)
        case("index_put", x, [whole(0, 5, 2, 1), None, T([0, 2])], real(4), accumulate)
        case("index_put", x, [mask(5, 4)], real(3), accumulate)
        case("index_put", x, [None, T([True, False, True, True])], real(3, 1), accumulate)
        case("index_put", x, [mask(5, 4, 3)], T(2.0), accumulate)
    case("masked_scatter", x, mask(4, 1), real(9, 7))


def products():
    case("linear", real(2, 3, 5), real(7, 5), real(7))
    case("bilinear", real(2, 3, 5), real(2, 3, 4), real(7, 5, 4), real(7))
    case("dist", real(3, 5), real(5), 3)
    case("linear matmul", real(3, 5), real(5))
    case("mm", whole(-5, 5, 3, 5), whole(-5, 5, 5, 2))
    case("mm matmul", real(3, 5), real(5, 2))
    case("bmm", real(2, 3, 5), real(2, 5, 7))
    case("matmul", real(2, 1, 3, 5), real(3, 5, 7))
    case("matmul", real(5), real(3, 5, 7))
    case("addmm", real(2), real(3, 5), real(5, 2), beta=0.5, alpha=2)
    case("addmm", fixed(T([nan])), real(3, 5), real(5, 2), beta=0)
    case("addmv", real(3), real(3, 5), real(5), beta=0.5, alpha=2)
    case("baddbmm addbmm", real(3, 1), real(2, 3, 5), real(2, 5, 7), beta=2, alpha=0.5)
    case("_grouped_mm", fixed(half(16, 8)), fixed(half(3, 8, 16)), T([8, 8, 16]).int())
    case("transformers.grouped_mm_fallback.default", real(9, 5), real(4, 5, 3), T([2, 2, 7, 8]).int())
    for p in (2.0, 1.0, 3.0):
        case("_cdist_forward cdist", tied(2, 5, 2), tied(1, 7, 2), p, None)
        case("_pdist_forward", tied(7, 2), p)
    case("_cdist_forward cdist", real(5, 3), real(4, 3), inf, 2)

    square = real(2, 4, 4) + 3 * torch.eye(4)
    positive = square @ square.mT / 8 + torch.eye(4) + real(2, 4, 4) / 20
    case("linalg_det linalg_slogdet linalg_inv linalg_svdvals linalg_qr", square)
    case("linalg_qr linalg_svdvals linalg_pinv.atol_rtol_tensor", real(5, 3))
    case("linalg_pinv.atol_rtol_tensor", fixed(positive.clone()), rtol=fixed(T(0.5)), hermitian=True)
    case("linalg_matrix_exp", real(2, 3, 3) / 2)
    case("linalg_solve", square, real(2, 4))
    case("linalg_solve", square, real(3, 4), left=False)
    case("linalg_svd", real(5, 3), False)
    for upper in (False, True):
        case("linalg_cholesky linalg_cholesky_ex", positive, upper=upper)
        case("cholesky_solve", real(2, 4, 3), square.triu() if upper else square.tril(), upper)
        case("linalg_eigh linalg_eigvalsh", positive, "U" if upper else "L")
        case("linalg_solve_triangular", square, real(4, 4), upper=upper, left=upper, unitriangular=upper)
    for normalization in range(3):
        case("_fft_r2c", real(3, 5, 6), [0, 2], normalization, normalization != 1)
        case("_fft_c2c", waves(3, 5, 2), [1, 0], normalization, normalization == 1)
        case("_fft_c2r", waves(3, 4), [0, 1], normalization, 6 + normalization % 2)


def images():
    for x, weight, bias, *settings in (
        (real(2, 4, 11), real(6, 2, 3), real(6), [2], [3], [2], False, [0], 2),
        (real(2, 3, 7, 6), real(5, 3, 3, 2), None, [2, 1], [1], [1], False, [0], 1),
        (real(2, 4, 5, 3), real(4, 3, 3, 2), real(6), [3, 2], [3, 0], [1, 2], True, [2, 1], 2),
        (real(1, 2, 5, 4, 3), real(2, 1, 2, 3, 1), real(2), [1, 2, 1], [0, 1, 1], [2, 1, 1], False, [0, 0, 0], 2),
    ):
        case("convolution", x, weight, bias, *settings)
        gradient = real(*torch.convolution(x, weight, bias, *settings).shape)
        wanted = [True, True, bias is not None]
        case("convolution_backward", gradient, x, weight, [gradient.shape[1]], *settings, wanted)
    case("im2col", real(2, 3, 7, 6), [3, 2], [1, 2], [2, 1], [2, 3])
    case("col2im", real(2, 18, 10), [7, 6], [3, 2], [1, 2], [2, 1], [2, 3])

    x = tied(2, 3, 7, 8)
    for settings in (([2], [], [0], [1], False), ([3, 2], [2, 3], [1, 1], [1], True), ([3, 2], [2], [1, 0], [2], True)):
        case("max_pool2d max_pool2d_with_indices", x, *settings)
        pooled, indices = torch.ops.aten.max_pool2d_with_indices(x, *settings)
        case("max_pool2d_with_indices_backward", real(*pooled.shape), fixed(x.clone()), *settings, indices)
    case("max_pool1d", tied(3, 10), [3], [2], [1], [1], True)
    case("max_pool3d max_pool3d_with_indices", tied(2, 5, 4, 7), [2, 3, 2], [2, 1, 3], [1, 1, 0], [1], True)
    for settings in (
        ([2], [], [0], False, True, None),
        ([3, 3], [2, 2], [1, 1], True, True, None),
        ([3, 2], [2, 3], [1, 1], True, False, None),
        ([3, 2], [1, 2], [0, 1], False, True, 5),
    ):
        case("avg_pool2d", x, *settings)
        case("avg_pool2d_backward", real(*torch.ops.aten.avg_pool2d(x, *settings).shape), fixed(x.clone()), *settings)
    case("avg_pool1d", real(3, 10), [3], [2], [1], True, False)
    case("avg_pool3d", real(2, 5, 4, 7), [2, 3, 2], [2, 1, 3], [1, 1, 0], True)
    for size in ([1, 1], [3, 4], [9, 5]):
        case("_adaptive_avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d", x, size)
    case("_adaptive_avg_pool2d_backward", real(2, 3, 3, 5), fixed(x.clone()))
    case("adaptive_avg_pool1d", real(3, 10), [4])
    case("_adaptive_avg_pool3d adaptive_avg_pool3d adaptive_max_pool3d", tied(2, 5, 4, 7), [2, 2, 3])

    for rank, smooth in (
        (1, "upsample_linear1d.vec"),
        (2, "upsample_bilinear2d.vec upsample_bicubic2d.vec _upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec"),
        (3, "upsample_trilinear3d.vec"),
    ):
        x = real(1, 2, *[7, 10, 3][:rank])
        for size, factors, aligned in (
            ([11, 4, 1], None, True),
            ([3, 20, 3], None, False),
            (None, [1.7, 0.45, 2], False),
        ):
            size, factors = size and size[:rank], factors and factors[:rank]
            case(smooth, x, size, aligned, factors)
            case(f"upsample_nearest{rank}d.vec _upsample_nearest_exact{rank}d.vec", x, size, factors)
    for mode in range(3):
        for padding in range(3):
            case("grid_sampler_2d", real(2, 3, 5, 4), real(2, 3, 7, 2) * 1.5, mode, padding, (mode + padding) % 2 == 0)
    case("grid_sampler_2d", real(1, 1, 3, 3), T([[[[-1.0, 1], [0, 0]]]]), 0, 1, True)
    case("grid_sampler_3d", real(2, 2, 3, 5, 4), real(2, 3, 2, 2, 3), 0, 0, False)


def norms():
    x, weight, bias = real(4, 6, 5) + 2, real(6), real(6)
    case("layer_norm native_layer_norm", x, [6, 5], real(6, 5), real(6, 5), 1e-3)
    case("layer_norm native_layer_norm", x, [5], None, None, 1e-5)
    case("layer_norm rms_norm", half(3, 300) + 4, [300])
    case("rms_norm", x, [5], real(5), 0.1)
    case("rms_norm", x / 1e4, [6, 5])
    case("rms_norm", half(3, 5) / 1e2, [5])
    case("native_group_norm", x, weight, bias, 4, 6, 5, 2, 1e-3)
    case("native_group_norm", x, None, None, 4, 6, 5, 3, 1e-3)
    case("_native_batch_norm_legit.no_stats", x, weight, None, True, 0.1, 1e-3)
    running = fixed(real(6)), fixed(between(0.5, 2, 6))
    case("_native_batch_norm_legit_no_training", x, weight, bias, *running, 0.1, 1e-3)
    for training in (False, True):
        case("_native_batch_norm_legit_functional", x, weight, bias, *running, training, 0.3, 1e-3)
    case("_weight_norm_interface", x, real(4, 1, 1), 0)
    case("_weight_norm_interface", x, real(1, 1, 5), 2)

    gradient, x, weight, scale = (fixed(real(*shape)) for shape in ((4, 6, 5), (4, 6, 5), (6,), (5,)))
    statistics = map(fixed, torch.native_layer_norm(x, [5], None, None, 1e-3)[1:])
    case("native_layer_norm_backward", gradient, x, [5], *statistics, scale, scale, [True, True, True])
    statistics = map(fixed, torch.native_group_norm(x, None, None, 4, 6, 5, 2, 1e-3)[1:])
    case("native_group_norm_backward", gradient, x, *statistics, weight, 4, 6, 5, 2, [True, True, True])


def losses():
    weight, target = fixed(between(0.5, 2, 5)), T([[0, -100, 4], [2, 2, -100]])
    for reduction in range(3):
        case("cross_entropy_loss nll_loss_nd", real(2, 5, 3), target, weight, reduction)
        case("cross_entropy_loss", real(2, 5, 3), target, weight, reduction, -100, 0.2)
        case("cross_entropy_loss", real(2, 5, 3), between(0, 1, 2, 5, 3), weight, reduction, -100, 0.2)
        case("cross_entropy_loss nll_loss", real(7, 5), whole(0, 5, 7), None, reduction, 2)
        case("binary_cross_entropy", between(0.1, 0.9, 3, 5), between(0, 1, 3, 5), weight, reduction)
        case("binary_cross_entropy_with_logits", tied(3, 5), between(0, 1, 3, 5), weight, weight, reduction)
    case("cross_entropy_loss nll_loss", real(5), T(3))
    case("cross_entropy_loss", real(2, 5), T([-100, -100]))
    case("cross_entropy_loss", T([[0, -inf, 200.0]]), T([0]))
    case("binary_cross_entropy", T([0.0, 0, 1, 1]), fixed(T([0.0, 1, 0, 1])), None, 0)
    case("binary_cross_entropy_with_logits", CORNERS, between(0, 1, len(CORNERS)), None, None, 0)


def sequences():
    name = "scaled_dot_product_attention"
    query, key, value = real(2, 4, 3, 6), real(2, 4, 5, 6), real(2, 4, 5, 6)
    visible = mask(2, 1, 3, 5)
    visible[0, 0, 1] = False
    case(name, query, key, value)
    case(name, query, key, value, visible, scale=0.7)
    case(name, query, key, value, real(2, 1, 3, 5).masked_fill(~visible, -inf))
    case(name, query, key, value, fixed(torch.zeros(3, 5).masked_fill(~visible[1, 0], torch.finfo().min)))
    case(name, query, key, value, None, 0.0, True)
    case(name, key, query, real(2, 4, 3, 7), is_causal=True)
    case(name, query, real(2, 2, 5, 6), real(2, 2, 5, 3), mask(4, 3, 5), enable_gqa=True)
    case(name, query, real(1, 1, 5, 6), real(5, 2))
    long, visible = real(1, 2, 530, 2), mask(1, 1, 530, 530)  # two blocks of queries and a rest
    visible[0, 0, 300] = False
    case(name, long, real(1, 1, 520, 2), real(1, 1, 520, 3), is_causal=True, enable_gqa=True)
    case(name, long, real(1, 2, 530, 2), real(1, 2, 530, 2), visible)
    case(name, long, real(1, 2, 7, 2), real(1, 2, 7, 2), real(1, 7))

    for name, layer, options in (
        ("lstm", torch.nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        ("lstm", torch.nn.LSTM, {"bias": False}),
        ("lstm", torch.nn.LSTM, {"num_layers": 2, "proj_size": 2}),
        ("lstm", torch.nn.LSTM, {"bias": False, "proj_size": 2}),
        ("gru", torch.nn.GRU, {"num_layers": 2, "bidirectional": True}),
        ("rnn_tanh", torch.nn.RNN, {"batch_first": True}),
        ("rnn_relu", torch.nn.RNN, {"bias": False, "bidirectional": True}),
    ):
        layer = layer(3, 5, device="meta", **options)
        count, batch = layer.num_layers * (1 + layer.bidirectional), 4 if layer.batch_first else 6
        h = real(count, batch, layer.proj_size or 5)
        weights = [real(*each.shape) / 2 for each in layer.parameters()]
        settings = layer.bias, layer.num_layers, 0.5, False, layer.bidirectional, layer.batch_first
        case(f"{name}.input", real(4, 6, 3), [h, real(count, batch, 5)] if name == "lstm" else h, weights, *settings)


for kind in (
    elementwise,
    activations,
    reductions,
    sorting,
    shapes,
    indexing,
    products,
    images,
    norms,
    losses,
    sequences,
):
    kind()
