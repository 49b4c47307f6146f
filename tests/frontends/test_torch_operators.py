"""ATen's operators mean here what they do in eager PyTorch, both as exported and as the core set."""

import math

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.frontends.torch_models import check, normal

both_forms = pytest.mark.parametrize("core", [False, pytest.param(True, marks=pytest.mark.full)])

EDGES = torch.tensor([-math.inf, -7.5, -2.5, -1, -0.3, -0.0, 1e-6, 0.5, 1, 2.5, 30, math.inf, math.nan])
INTEGERS = torch.tensor([-7, -6, -1, 0, 1, 5, 7, 9007199254740993])


@both_forms
def test_functions_of_one_operand(core):
    names = (
        "abs neg exp log log2 log10 log1p expm1 exp2 sqrt rsqrt reciprocal square erf erfc sin cos tan sinh cosh tanh"
    )
    names += " asin acos atan asinh acosh atanh sigmoid floor ceil round trunc sign relu"
    activations = "silu hardswish hardsigmoid relu6 elu selu softplus mish logsigmoid leaky_relu hardtanh gelu"

    def functions(x, finite):
        return (
            torch.stack([getattr(torch, name)(x) for name in names.split()]),
            torch.stack([getattr(F, name)(finite) for name in activations.split()]),
            torch.stack([F.gelu(finite, approximate="tanh"), F.softplus(finite, 2, 3), F.elu(finite, 0.5)]),
            torch.stack([x.clamp(-1, 2), x.clamp(min=0), x.clamp(max=x.flip(0)), x.round(decimals=1)]),
            torch.stack([x.isnan(), x.isinf(), x.logical_not(), x.bool()]),
        )

    check(functions, EDGES, EDGES[1:-2].clone(), core=core)


@both_forms
def test_type_promotion(core):
    def mixtures(n, small, unsigned, x, half, flags, zero_dim):
        return {
            "integers times a float": n * 0.5,
            "true division": n / small,
            "a Python integer keeps int8": small * 100 + 3,
            "signed meets unsigned": small + unsigned,
            "a double without axes": x * zero_dim,
            "a double without axes meets integers": small * zero_dim,
            "half and float": half + x,
            "half times more than it holds": half * 1e-3 * 70000.0,
            "bools": torch.stack([flags + flags.flip(0), flags * flags.flip(0), flags > flags.flip(0), ~flags ^ True]),
            "bools and numbers": (flags * 2, flags + 0.5, 1 - flags.int()),
            "sums": (small.sum(), flags.sum(), unsigned.prod(), small.cumsum(0), small.sum(dtype=torch.float32)),
            "comparisons": torch.stack([n > 0.5, small == unsigned, half == 0.1, n != 9007199254740992, x <= zero_dim]),
            "functions of integers": (small.abs().sqrt(), small**2, 2 ** unsigned.clamp(max=6), small.clamp(0.5, 2)),
            "alpha": (torch.add(n, small, alpha=3), torch.sub(x, n, alpha=0.5), torch.rsub(x, 2, alpha=3)),
            "where": (torch.where(flags, small, 2.5), torch.where(flags, 1, 0), n.masked_fill(flags, -3)),
            "joined": torch.cat([small, half]),
            "bits": torch.stack([n & 6, n | small, n ^ 5, ~n, n << 2, n >> 1]),
        }

    small = torch.tensor([2, -4, 3, 1, -1, 127, -2, 1], dtype=torch.int8)
    unsigned = torch.tensor([2, 252, 3, 1, 255, 1, 2, 1], dtype=torch.uint8)
    half = torch.tensor([0.1, 1, -2, 3, 0.5, 100, 7, 8], dtype=torch.float16)
    check(mixtures, INTEGERS, small, unsigned, normal(8), half, INTEGERS > 0, torch.tensor(0.3).double(), core=core)


@both_forms
def test_rounded_division_and_remainders(core):
    def divisions(*pairs):
        return [
            torch.stack([x // y, torch.div(x, y, rounding_mode="trunc"), x % y, torch.fmod(x, y), x // -2, x % -3])
            for x, y in zip(pairs[::2], pairs[1::2])
        ]

    floats = torch.tensor([1.0, -7.5, 7.5, 6, -6, 0, 1, -1]), torch.tensor([0.1, 2, -2, 3, 3, -1, 0, math.inf])
    check(divisions, INTEGERS, torch.tensor([2, 3, -2, 5, -3, -5, 2, 1]), *floats, core=core)


@both_forms
def test_views_and_pieces(core):
    def views(x):
        return {
            "shapes": (x.view(-1, 5).t(), x.flatten(1).unflatten(1, (2, -1)), x[:, :1].squeeze(), x[None].mT),
            "order": (x.permute(2, 0, -2).flip(0, 2), x.roll(2, 1), x.diagonal(-1, 2, 1), x.unfold(2, 3, 2)),
            "repeats": (x[:, :1].expand(2, -1, 3, -1), x.repeat(2, 1, 2, 1), x.repeat_interleave(2, 1)),
            "slices": (x[1, -3:9, ::2], x[:, 3:1], x.narrow(2, -3, 2), x.as_strided((3, 2), (7, 2), 1)),
            "splits": (x.split(3, 2)[1], x.chunk(3, 1)[1], x.split([1, 0, 3], 1)[2], x.unbind(1)[-1]),
            "pads": [F.pad(x, (2, -1, 1, 2), mode) for mode in ("constant", "reflect", "replicate")],
            "more pads": (F.pad(x, (2, 1), "circular"), F.pad(x, (0, 1, 0, 0, 1, 0), value=-math.inf)),
            "triangles": x.triu(1) + x.tril(-2),
            "made": (torch.arange(5) + x, torch.arange(1, 2, 0.3), torch.arange(9, 0, -4), torch.linspace(0, 1, 5)),
            "filled": (x.new_ones(2), torch.full_like(x, 3, dtype=torch.int32), torch.eye(2, 3), torch.tensor([1, 2])),
        }

    check(views, normal(2, 4, 5), core=core)


@both_forms
def test_reductions_and_sorting(core):
    def reductions(x, ties):
        return {
            "plain": (x.sum((0, -1)), x.mean(1, keepdim=True), x.prod(2), x.amax((0, 1)), x.min(), x.sum().sum(0)),
            "truth": ((x > 1).any(1), (x > -1).all(), ties.any(0, keepdim=True)),
            "positions": (*ties.max(1), ties.argmin(), x.argmax(-2, keepdim=True)),
            "spread": (x.var(1), x.std((0, 2), correction=0), *torch.var_mean(x + 1000, 2, keepdim=True)[1:]),
            "norms": (x.logsumexp(1), F.normalize(x, dim=-1), torch.linalg.vector_norm(x, 3, 0), x.norm(math.inf)),
            "distances": (torch.cdist(x, x[:, :2], 1), F.pdist(x[0])),
            "running": (x.cumsum(1), x.cumprod(-1)),
            "sorted": (*x.topk(2, 1, largest=False), *ties.sort(stable=True, descending=True), x.argsort(0)),
            "softmax": (x.softmax(1), x.log_softmax(-1)),
        }

    check(reductions, normal(2, 3, 4), torch.tensor([[1, 3, 3, 0], [0, math.nan, 2, math.nan]]), core=core)


@both_forms
def test_indexing_and_scattering(core):
    def indexing(x, i, j, where):
        written = x.clone()
        written[:, 1] = 5
        written[1, :, ::2] += x[0, :, :3]
        written[x > 1] = 0
        written.diagonal(-1, 2, 1).mul_(3)
        written[:, i, j] = x[:, 0, :3]
        rows = x[0]
        return {
            "subscripts": (x[:, i], x[:, i, j], x[i % 2, :, j], x[:, i[:, None], j]),
            "lookups": (
                F.embedding(where, rows),
                x.index_select(2, where[0]),
                rows.gather(1, where),
                F.one_hot(where, 4),
            ),
            "written": written,
            "accumulated": rows.index_put((where[0] * 0,), rows[1], accumulate=True),
            "scattered": (
                rows.scatter(1, where, 7.0),
                rows.scatter_add(0, where, x[1]),
                rows.index_add(0, where[0], x[1, :3]),
            ),
            "reduced": [rows.scatter_reduce(0, where, x[1], how, include_self=False) for how in ("amax", "mean")],
            "masked": x.masked_scatter(x > 0, -x.flatten()),
            "bags": F.embedding_bag(where.flatten(), rows, torch.tensor([0, 2, 2]), mode="mean"),
        }

    where = torch.tensor([[0, 3, 1], [2, 3, 0]])
    check(indexing, normal(2, 4, 5), torch.tensor([-1, 0, 2]), torch.tensor([4, -5, 1]), where, core=core)


@both_forms
def test_convolutions_and_pools(core):
    def windows(x, w, bias):
        return {
            "conv": (
                F.conv2d(x, w, bias, (2, 1), (1, 2), groups=2),
                F.conv1d(x[0, :, 0], w[:, :, 0], None, 1, "same", 2, 2),
            ),
            "transposed": F.conv_transpose2d(x, w, bias, 2, 1, 1, groups=2),
            "max": (*F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), F.max_pool1d(x[0], 2)),
            "average": (
                F.avg_pool2d(x, 3, 2, 1, True, False),
                F.avg_pool2d(x[0], (2, 3), 2, 1, True, divisor_override=5),
            ),
            "adaptive": [F.adaptive_avg_pool2d(x, size) for size in (1, (7, 3), (3, 8))],
            "adaptive max": F.adaptive_max_pool2d(x, (3, 4), return_indices=True),
            "patches": F.fold(F.unfold(x, 3, 1, 1, 2), (7, 6), 3, 1, 1, 2),
            "shuffled": F.pixel_shuffle(x, 2),
        }

    check(windows, normal(1, 4, 7, 6), normal(4, 2, 3, 3, seed=1), normal(4, seed=2), core=core)


@both_forms
def test_interpolation(core):
    def resized(x, long, grid):
        return {
            "nearest": (F.interpolate(x, scale_factor=2), F.interpolate(x, scale_factor=(1.7, 0.6))),
            "rounded in float32": (F.interpolate(long, 22), F.interpolate(long, 11, mode="nearest-exact")),
            "linear": [F.interpolate(x, (4, 9), mode="bilinear", align_corners=corners) for corners in (False, True)],
            "scaled": F.interpolate(x, scale_factor=(1.1, 1.5), mode="bilinear"),
            "cubic": F.interpolate(x, (8, 4), mode="bicubic"),
            "sampled": F.grid_sample(x, grid, padding_mode="border", align_corners=False),
        }

    check(resized, normal(1, 2, 5, 7), normal(1, 1, 26), normal(1, 3, 2, 2), core=core)


@both_forms
def test_norms_and_products(core):
    def layers(x, scale, bias, far):
        return {
            "layer": (F.layer_norm(x, (4,), scale, bias), F.layer_norm(x, (3, 4)), F.rms_norm(x, (4,), scale)),
            "cancellation": F.layer_norm(far, (4,)).round(decimals=2),
            "group": (F.group_norm(x, 2, scale, bias), F.instance_norm(x, weight=scale)),
            "batch": (F.batch_norm(x, bias, scale.abs(), scale), F.batch_norm(x, None, None, scale, bias, True)),
            "products": (x @ scale, F.linear(x, x[0, 0], bias[:3]), torch.einsum("abij,bk->kaj", x, x[0, :, 0])),
            "scaled": torch.baddbmm(bias[:3], x[0], x[1].mT, beta=0.5, alpha=2),
            "slopes": F.prelu(x, scale),
        }

    check(layers, normal(2, 4, 3, 4), normal(4, seed=1), normal(4, seed=2), 80000 + torch.arange(4.0), core=core)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.full)])
def test_16_bit_floats_keep_their_dtype(dtype):
    def layers(x, w):
        heads = x[None, None]
        return (
            F.silu(F.linear(x, w)),
            F.layer_norm(x, (8,)),
            x.var(1),
            F.scaled_dot_product_attention(heads, heads, heads),
        )

    check(layers, normal(3, 8, dtype=dtype), normal(5, 8, seed=1, dtype=dtype))


@pytest.mark.full
def test_tensors_without_axes_or_elements_and_bools():
    def corners(one, none, flags):
        return {
            "no axes": (one.softmax(0), one.cumsum(0), *one.sort(), *one.max(0), one.t(), one.flip(0), one.repeat(2)),
            "empty": (none.sum(0), none.mean(0), none.t() @ none, none.chunk(2), none.any(), F.pad(none, (0, 0, 1, 0))),
            "bools": (*flags.max(1), *flags.sort(stable=True), F.pad(flags, (1, 0), value=True), flags.tril()),
        }

    check(corners, torch.tensor(1.5), torch.zeros(0, 3), normal(3, 4) > 0)


@pytest.mark.full
def test_masks_that_decide_shapes():
    def masked(x, mask):
        doubled = x.clone()
        doubled[:, mask] = x[:, mask] * 2
        return doubled, x.masked_select(mask), *torch.where(mask)

    check(masked, normal(2, 3, 4), normal(3, 4, seed=1) > 0)


@pytest.mark.full
def test_windows_in_three_dimensions():
    def volumes(x):
        return {
            "conv": F.conv3d(x, x[:, :, :2, :2, :2], padding="same"),
            "pools": (
                *F.max_pool3d(x, 2, return_indices=True),
                F.avg_pool3d(x, 2),
                F.adaptive_avg_pool3d(x, (2, 2, 3)),
            ),
            "resized": F.interpolate(x, scale_factor=1.5, mode="trilinear"),
            "antialiased": F.interpolate(x[0], (2, 3), mode="bilinear", antialias=True),
        }

    check(volumes, normal(1, 2, 3, 4, 5))


def test_signs_lengths_and_bits():
    def functions(x, y):
        return x.hypot(y), (x * 1e30).hypot(y), x.copysign(y), x.copysign(-1), x.signbit(), x.view(torch.int32)

    check(functions, EDGES[:, None].clone(), EDGES)


@pytest.mark.parametrize(("dtype", "end", "tolerance"), [(torch.float32, 9, 1e-5), (torch.float64, 26, 1e-12)])
def test_erfc_keeps_its_precision_in_the_tail(dtype, end, tolerance):
    x = torch.linspace(-3, end, 500, dtype=dtype)
    torch.testing.assert_close(check(torch.erfc, x)(x), torch.erfc(x), rtol=tolerance, atol=0)


def test_searches_and_ranks():
    def ranks(x, table, edges):
        holes = x.masked_fill(x > 1.2, math.nan)
        return {
            "rows": [torch.searchsorted(table, table.roll(1, 1) + step, side="right") for step in (0, 0.3)],
            "buckets": [torch.bucketize(edges, edges[2:n], right=right) for n in (2, 3, 10) for right in (False, True)],
            "mixed": (torch.bucketize(x, torch.arange(-1, 2), out_int32=True), torch.searchsorted(table[0], 0.1)),
            "medians": (x.median(), x.median(0), holes.median(1, keepdim=True), x[0, 0].median(0)),
            "kth": (x.kthvalue(2), x.kthvalue(1, 0, keepdim=True)),
            "histograms": (x.histc(5, -1, 1), edges.histc(4, -1, 1)),
            "triangles": (torch.tril_indices(3, 4, -1), torch.triu_indices(4, 3, 1, dtype=torch.int32)),
        }

    check(ranks, normal(3, 6), normal(3, 7, seed=1).sort().values, EDGES)


def test_counts_that_decide_shapes():
    def counts(x, n):
        found = torch.unique(n.view(2, 3), return_inverse=True, return_counts=True)
        return x.repeat_interleave(n, dim=0), found, n.unique(), n.bincount(), n.bincount(x[:, 0], minlength=7)

    check(counts, normal(6, 2), torch.tensor([2, 0, 4, 0, 1, 2]))


def test_repeats_must_add_up_to_their_stated_total():
    x = normal(3)
    model = check(lambda x, n: x.repeat_interleave(n, output_size=4), x, torch.tensor([1, 0, 3]))
    for counts in ([1, 1, 3], [3, -1, 2]):
        with pytest.raises(tw.ExecutionError, match="repeat_interleave"):
            model(x, torch.tensor(counts))


def test_a_bilinear_layer():
    layer = torch.nn.Bilinear(3, 4, 5)
    check(lambda x, y: layer(x, y), normal(2, 6, 3), normal(2, 6, 4), layers=[layer])


@pytest.mark.parametrize("size", [10, 70])
def test_nearest_scales_that_barely_change_the_size(size):
    scales = [1 + 0.5 / size, 2 + 0.5 / size, (1 + 0.5 / size, 1.7)]
    check(lambda x: [F.interpolate(x, scale_factor=scale) for scale in scales], normal(1, 2, size, size))


def test_comparisons_in_place_keep_the_dtype():
    check(lambda x: ((x * 2).gt_(0), (x * 3).logical_not_()), normal(5))


def test_a_write_through_an_einsum_reaches_its_operand():
    def written(x):
        y = x * 2
        torch.einsum("ii->i", y).add_(1)
        return y

    check(written, normal(3, 3))


def test_the_last_token_of_a_single_sequence():
    check(lambda x, mask: x[torch.arange(1), mask.sum(1) - 1], normal(1, 6), torch.tensor([[1, 1, 1, 1, 0, 0]]))
