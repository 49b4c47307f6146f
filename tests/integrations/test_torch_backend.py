"""torch.compile with our backend, against eager PyTorch. Any warning that a test does not expect fails it."""

import copy
import gc
import random
import warnings
import weakref
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import tilewright as tw
from tests.frontends.torch_models import mixture
from tilewright.driver.compile import Compiler
from tilewright.integrations.dynamo import streaming, weights
from tilewright.targets.programs.sharing import WeightPool

pytestmark = pytest.mark.filterwarnings("error:tilewright")


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def built(monkeypatch):
    """The report of each compilation."""
    reports, real = [], Compiler.model

    def model(*arguments):
        reports.append((result := real(*arguments)).report)
        return result

    monkeypatch.setattr(Compiler, "model", model)
    return reports


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="tilewright", dynamic=dynamic, options={"threads": 1, **options})


def agree(ours, eager, *inputs):
    torch.testing.assert_close(ours(*inputs), eager(*inputs), check_stride=True)


@contextmanager
def one_warning(*words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    [message] = [str(each.message) for each in caught if str(each.message).startswith("tilewright")]
    assert all(word in message for word in words), message


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(40, 48)
        self.register_buffer("shift", torch.randn(48))
        self.scale = torch.randn(48)

    def forward(self, x):
        return torch.relu(self.linear(x) + self.shift) * self.scale


@torch.library.custom_op("backend_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)
X = torch.randn(3, 40, generator=torch.Generator().manual_seed(1))


def step(net):
    net.linear.weight.grad = torch.ones(48, 40)
    torch.optim.SGD(net.parameters(), lr=0.1).step()


CHANGES = {
    "in place": lambda net: net.linear.weight.mul_(2),
    "optimizer": step,
    "load_state_dict": lambda net: net.load_state_dict(Net().state_dict()),
    "data assigned": lambda net: setattr(net.linear.weight, "data", torch.randn(48, 40)),
    "replaced": lambda net: setattr(net.linear, "weight", nn.Parameter(torch.randn(48, 40))),
    "through data": lambda net: net.linear.weight.data.mul_(-1),
    "through numpy": lambda net: net.linear.weight.detach().numpy()[5:6, 7:8].fill(9),
    "buffer": lambda net: net.shift.data.add_(1),
    "attribute": lambda net: net.scale.numpy().fill(3),
}


def test_weights_are_compiled_in_and_never_stale(built, monkeypatch):
    monkeypatch.setattr(weights, "SETTLED_CALLS", 2)
    ours = compiled(net := Net())
    agree(ours, net, X)
    for count, (name, change) in enumerate(CHANGES.items(), 1):
        agree(ours, net, X)
        assert len(built) == count and built[-1].weight_bytes >= net.linear.weight.nbytes, name
        change(net)
        agree(ours, net, X)


def test_instances_that_share_a_graph_keep_their_own_code(built):
    nets = [Net() for _ in range(4)]
    for net in nets * 2:
        agree(compiled(net), net, X)
    assert len(built) == 4
    gone = weakref.ref(nets.pop(1).linear.weight)
    gc.collect()
    assert gone() is None


def test_only_the_weights_that_keep_changing_become_inputs(built):
    ours = compiled(net := Net())
    with one_warning("keep changing"):
        for _ in range(8):
            net.shift = torch.randn(48)
            agree(ours, net, X)
    assert len(built) == weights.MAX_RECOMPILATIONS + 2 and built[-1].weight_bytes >= net.linear.weight.nbytes
    for change in [*CHANGES.values()] * 2:
        change(net)
        agree(ours, net, X)
    assert len(built) == weights.MAX_RECOMPILATIONS + 1 + weights.MAX_DEMOTIONS and built[-1].weight_bytes < 48


def test_without_the_checksum_versions_still_count():
    ours = compiled(net := Net(), check_weights=False)
    before = ours(X)
    CHANGES["through data"](net)
    assert torch.equal(ours(X), before)
    CHANGES["in place"](net)
    agree(ours, net, X)


def test_a_module_made_in_inference_mode(built):
    with torch.inference_mode():
        ours = compiled(net := Net())
        agree(ours, net, X)
        net.linear.weight.mul_(2)
        agree(ours, net, X)
    assert len(built) == 2


def test_gradients_are_left_to_pytorch_with_one_warning_for_all_graphs(built):
    net = Net()
    twin = copy.deepcopy(net)

    def broken(x):
        y = net(x)
        torch._dynamo.graph_break()
        return y.sum()

    ours = compiled(broken)
    with torch.enable_grad(), one_warning("torch.no_grad()", "inference_mode"):
        for _ in range(2):
            ours(X).backward()
            twin(X).sum().backward()
    torch.testing.assert_close(net.linear.weight.grad, twin.linear.weight.grad)
    assert not built
    agree(ours, broken, X)
    assert built


def test_a_graph_that_switches_gradients_itself(built):
    net = Net()
    with one_warning("gradients"):
        assert compiled(lambda x: torch.enable_grad()(net.forward)(x))(X).requires_grad
    with torch.enable_grad():
        assert not compiled(lambda x: torch.no_grad()(net.forward)(x))(X).requires_grad
        assert torch.is_grad_enabled() and len(built) == 1


def test_the_parts_around_an_unsupported_operator_are_compiled(built):
    net, last = Net(), nn.Linear(48, 5)

    def model(x):
        y = net(x).relu_()
        return last(twice(y) + y), y.max(dim=1).indices

    ours = compiled(model)
    with one_warning("backend_test.twice", "no converter"):
        agree(ours, model, X)
        agree(ours, model, X + 1)
    assert len(built) == 2 and all(report.weight_bytes for report in built)


def test_complex_numbers_are_compiled_unless_they_leave_the_graph(built):
    def magnitudes(x):
        return torch.fft.rfft(x.tanh()).abs() + 1

    def spectrum(x):
        return torch.fft.rfft(x.tanh())

    agree(compiled(magnitudes), magnitudes, X)
    assert len(built) == 1
    with one_warning("fft", "complex64"):
        torch.testing.assert_close(compiled(spectrum)(X), spectrum(X))


@pytest.mark.parametrize("used", [True, False])
def test_random_numbers_are_those_of_eager_mode(built, used):
    def model(x):
        if not used:
            torch.rand(3)
            return x.tanh()
        return (x.tanh() + torch.randn_like(x)) * torch.rand(40)

    ours, results = compiled(model), []
    with one_warning("random"):
        for function in (ours, ours, model):
            torch.manual_seed(5)
            results.append((function(X), function(X), torch.rand(1)))
    torch.testing.assert_close(results[:2], [results[2]] * 2)
    assert bool(built) == used


def test_a_module_changes_itself_as_in_eager_mode():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.n, self.h, self.calls = torch.zeros(1), torch.zeros(1), 0

        def forward(self, x):
            y = x * self.n + self.calls
            self.n.add_(1)
            self.h, self.calls = self.h + x, self.calls + 1
            return y + self.h

    model = compiled(module := Counting())
    assert [model(torch.ones(1)).item() for _ in range(3)] == [1, 4, 7]
    assert (module.n.item(), module.h.item(), module.calls) == (3, 3, 3)


def test_a_cache_in_a_buffer_is_written_and_nothing_is_compiled_again(built):
    def step(net, x, row):
        net.cache[row] = net(x)
        return net.cache.sum(0)

    net, ours = Net(), compiled(step)
    net.register_buffer("cache", torch.zeros(5, 48))
    twin = copy.deepcopy(net)
    for row in (3, 0, 3, 4):
        given = torch.randn(1, 40), torch.tensor([row])
        torch.testing.assert_close((ours(net, *given), net.cache), (step(twin, *given), twin.cache))
    assert len(built) == 1 and built[0].weight_bytes >= net.linear.weight.nbytes


def test_weights_can_be_swapped(built):
    ours = compiled(net := Net())
    agree(ours, net, X)
    torch.utils.swap_tensors(net.shift, torch.randn(48))
    torch.utils.swap_tensors(net.linear.weight, nn.Parameter(torch.randn(48, 40)))
    agree(ours, net, X)
    agree(ours, net.to(torch.float64), X.double())
    assert len(built) == 3


def agree_on_writes(model, make_inputs):
    ours, theirs = make_inputs(), make_inputs()
    results = compiled(model)(*ours)
    torch.testing.assert_close((results, ours), (model(*theirs), theirs), check_stride=True)
    return results, ours


def test_writes_to_inputs_happen(built):
    def model(x, y, z):
        old = x.clone()
        x[0].add_(y[1])
        torch._foreach_copy_([z], [old])
        return x.relu_()[1:], x * 2 + z

    (view, _), (x, _, _) = agree_on_writes(model, lambda: (X.clone(), X + 1, X.t().contiguous().t()))
    assert view.data_ptr() == x[1:].data_ptr()
    assert len(built) == 1


@pytest.mark.full
def test_a_graph_that_only_writes_is_compiled(built):
    agree_on_writes(lambda x: x.mul_(2).relu_(), lambda: (X.clone(),))
    assert len(built) == 1


@pytest.mark.full
def test_writes_to_inputs_happen_in_a_divided_graph():
    with one_warning("lgamma"):
        agree_on_writes(lambda x: x.copy_(x.abs_().add_(1).lgamma()) * 2, lambda: (X.clone(),))


@pytest.mark.parametrize(
    "views", [lambda x: (x[1:], x[:-1]), pytest.param(lambda x: (x[0].expand(2, -1), X[:2]), marks=pytest.mark.full)]
)
def test_a_write_to_shared_memory_stays_in_pytorch(views):
    def model(x, y):
        x[0].add_(1)
        return x + y

    with one_warning("in place", "share memory"):
        agree_on_writes(model, lambda: views(X.clone()))


@pytest.mark.full
def test_an_input_that_is_transposed_in_place_is_so_for_the_caller():
    with one_warning("strides of an input"):
        agree_on_writes(lambda x: x.to(torch.float32).relu_().t_() + 1, lambda: (X.clone(),))


@pytest.mark.full
def test_a_mixture_of_experts_is_compiled_whole(built):
    module = mixture("Mixtral")
    tokens = torch.randint(50, (1, 9))
    agree(compiled(lambda x: module(x).logits), lambda x: module(x).logits, tokens)
    assert len(built) == 1


def test_training_mode_updates_its_statistics(built):
    norm, twin = nn.BatchNorm1d(40), nn.BatchNorm1d(40)
    ours = compiled(lambda x: norm(x))
    with one_warning("training mode", ".eval()"):
        agree(ours, twin, X)
    torch.testing.assert_close(norm.state_dict(), twin.state_dict())
    norm.eval()
    agree(ours, twin.eval(), X)
    assert len(built) == 1


def test_other_devices_and_autocast():
    with one_warning('"meta"'):
        assert compiled(lambda x: x + 1)(X.to("meta")).is_meta
    with one_warning("autocast"), torch.autocast("cpu"):
        agree(compiled(net := Net()), net, X)


def test_dynamic_shapes_and_integers_are_compiled_once_and_floats_for_each_value(built):
    def model(x, scale, count):
        return x[:, :count] * scale + x.shape[0], x.shape[0] * 2

    ours = compiled(model, dynamic=True)
    for rows, scale, count in [(3, 0.5, 4), (5, 0.5, 4), (5, 1.5, 4), (5, 1.5, 6)] * 2:
        agree(ours, model, torch.randn(rows, 40), scale, count)
    assert len(built) == 2


def views(x, y, count):
    z = (x * 2).t()
    return z, z[1:, ::2], x[count:], torch.cat([y, x]).t().contiguous(), (x + 1).transpose(0, 1), x.shape[0] // 2


DYNAMIC = {
    "views": views,
    "counts": lambda x, y, count: (x.sum(0) * count + torch.arange(count).sum(), y[:count] + 1, count - 7),
    "branches": lambda x, y, count: x.reshape(-1, 2).exp() if x.shape[0] % 2 == 0 else x @ y.t(),
    "selections": lambda x, y, count: (x[x > 0] + 1, y.softmax(0)),
    "writes": lambda x, y, count: y.mul_(count).sum(0) + x,
    "padding": lambda x, y, count: nn.functional.pad(x, (0, 0, 0, -x.shape[0] % 4)).view(-1, 4, x.shape[1]).amax(1),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.full] * (x != "views")) for x in DYNAMIC])
def test_dynamic_graphs_on_random_sizes_and_strides(built, name):
    ours, rng = compiled(DYNAMIC[name], dynamic=True), random.Random(0)

    def called(function, seed, rows, columns, is_transposed, count):
        torch.manual_seed(seed)
        x, y = torch.randn(columns, rows[0]).t(), torch.randn(rows[1], columns)
        return function(x if is_transposed else x.contiguous(), y, count), y

    with torch._dynamo.config.patch(recompile_limit=100):
        for seed in range(40):
            case = seed, rng.sample(range(4, 60), 2), rng.randrange(2, 9), seed % 3 == 0, rng.randrange(2, 4)
            torch.testing.assert_close(called(ours, *case), called(DYNAMIC[name], *case), check_stride=True)
        assert 0 < len(built) <= 8
        for case in [(0, (1, 3), 4, False, 1), (0, (5, 5), 5, True, 0), (0, (2, 6), 3, False, 9)]:
            torch.testing.assert_close(called(ours, *case), called(DYNAMIC[name], *case))


def test_a_number_that_keeps_changing(built, monkeypatch):
    monkeypatch.setattr("tilewright.integrations.torch_backend.MAX_NUMBERS", 2)
    ours = compiled(lambda x, count: x + count, dynamic=True)
    with one_warning("keeps changing"):
        for count in range(2, 8):
            torch.testing.assert_close(ours(X, count / 3), X + count / 3)
    assert len(built) == 2


def test_results_have_eager_dtypes_strides_and_shared_memory(built):
    def model(x):
        y = x.t() * 2
        return y, y[1:, 2], y[:1].expand(4, 3), x[1:].t(), (x + 1).t(), x > 0, x.bfloat16(), x.long() * 0.5

    def used(function):
        x = torch.cat([X, X])[2:5]
        results = function(x)
        results[0].t().view(-1).add_(1)
        results[3].zero_()
        return x, results

    torch.testing.assert_close(used(compiled(model)), used(model), check_stride=True)
    assert len(built) == 1


def test_integer_division_by_zero_and_a_failed_assertion_raise():
    def function(x, y):
        torch._assert_async(x.sum() > 0, "the sum is positive")
        return x // y

    compiled, x = torch.compile(function, backend="tilewright", fullgraph=True), torch.tensor([7, 8])
    assert compiled(x, x - 5).tolist() == [3, 2]
    for arguments, text in [((x, x - 7), "integer division by zero"), ((-x, x - 5), "the sum is positive")]:
        with pytest.raises(RuntimeError):
            function(*arguments)
        with pytest.raises(tw.ExecutionError, match=text):
            compiled(*arguments)


def test_an_index_out_of_range_raises():
    with pytest.raises(tw.ExecutionError, match="out of range"):
        compiled(lambda x, at: nn.functional.embedding(at, x))(X, torch.tensor([3]))


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"options": {"thread": 2}}, tw.OptionError, "no option 'thread'; it has target, threads"),
        ({"options": {"opt_level": 5}}, tw.OptionError, "0, 1 or 2"),
        ({"options": {"check_weights": "no"}}, tw.OptionError, "True or False"),
        ({"options": {"target": "gpu"}}, tw.TargetError, "unknown target"),
        ({"options": {"log": False, "require_tuned": True}}, tw.LogError, "switched off"),
        ({"mode": "max-autotune"}, tw.OptionError, "tw.tune"),
    ],
)
def test_bad_options(arguments, error, cause):
    with pytest.raises(error, match=cause):
        torch.compile(lambda x: x + 1, backend="tilewright", **arguments)(X)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
        self.norm, self.heads = nn.LayerNorm(16), nn.Linear(16, 48)

    def forward(self, x):
        tokens = self.norm(self.stem(x).flatten(2).transpose(1, 2))
        return nn.functional.scaled_dot_product_attention(*self.heads(tokens).chunk(3, dim=-1))


def test_the_kernels_are_those_of_tw_compile(monkeypatch):
    from tilewright.autotune.records import Records

    keys, real = [], Records.choose
    monkeypatch.setattr(Records, "choose", lambda self, task: keys.append(task.key) or real(self, task))
    net, image = Mixed().eval(), torch.randn(1, 3, 8, 8)
    tw.compile(net, example_inputs=(image,), threads=1)
    direct = keys.copy()
    agree(compiled(net), net, image)
    assert len(direct) > 2 and keys == direct * 2


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({}, {"src_key_padding_mask": torch.arange(5) > torch.tensor([[2], [4]])}),
        ({"norm_first": True, "activation": "gelu"}, {"src_mask": nn.Transformer.generate_square_subsequent_mask(5)}),
    ],
)
def test_the_fused_paths_of_transformer_layers_are_compiled(built, options, masks):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options).eval()
    for parameter in layer.parameters():
        parameter.normal_(std=0.3)

    def model(x):
        y = layer(x, **masks)
        return y, layer.self_attn(y, y, y), layer.linear2.bias.data + 1

    agree(compiled(model), model, torch.randn(2, 5, 8))
    assert len(built) == 1


def test_a_tuned_module_finds_its_records(built, tmp_path):
    net, log = Net(), tmp_path / "tuning.db"
    result = tw.tune(net, example_inputs=(X,), trials=4, threads=1, log=log, defaults=False, progress=False)
    agree(compiled(net, log=log, require_tuned=True), net, X)
    assert built[-1].tuned == result.model.report.kernels > 0


def test_builds_for_other_shapes_share_their_weights(monkeypatch):
    programs, share = [], WeightPool.share
    monkeypatch.setattr(WeightPool, "share", lambda *given: programs.append(share(*given)) or programs[-1])
    module = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128))
    ours = compiled(module)
    for rows in (12, 30, 7):
        agree(ours, module, torch.randn(rows, 128))
    assert [program.weights.nbytes >> 17 for program in programs] == [2, 0]


def test_weights_that_are_read_once_are_read_where_they_lie(built, monkeypatch):
    """This one is misaligned, as in a checkpoint that is mapped."""
    monkeypatch.setattr(streaming, "MIN_BYTES", 1 << 20)
    module, x = nn.Linear(512, 520), torch.randn(1, 512)
    mapped = torch.frombuffer(bytearray(b"\0" + module.weight.numpy().tobytes()), dtype=torch.float32, offset=1)
    module.weight.data = mapped.view(520, 512)
    ours = compiled(module)
    for _ in range(2):
        agree(ours, module, x)
        module.weight.numpy()[7] *= 2
    assert [report.weight_bytes < 4096 for report in built] == [True]


@pytest.mark.full
def test_a_result_that_names_an_integer_which_decomposing_fixes():
    def function(x, n):
        return x[n:] + n // 2, x.shape[0] - n, x.roll(n)[::2]

    ours = compiled(function)
    for size, n in [(9, 2), (8, 3), (7, 5), (4, 6), (5, -2), (3, 3)]:
        agree(ours, function, torch.arange(float(size)), n)
