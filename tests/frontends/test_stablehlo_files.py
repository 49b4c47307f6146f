"""The forms in which StableHLO arrives, its names and dynamic sizes, and what is said about a bad one."""

import io
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tilewright as tw
from tests.frontends.stablehlo_models import assert_same, check, compiled, export, module, normal
from tilewright.frontends.stablehlo.model import StablehloModel
from tilewright.frontends.stablehlo.table import CONVERTERS

X, F = normal(2), "tensor<2xf32>"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (path := tmp_path / "model.mlir").write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def bytecode(lowered):
    lowered.compiler_ir().operation.write_bytecode(stream := io.BytesIO())
    return stream.getvalue()


def layer(p, x, *, gain):
    return {"y": jnp.tanh(x * p["w"]) * gain, "same": [x]}


ARGUMENTS = ({"w": X, "unused": X}, -X), {"gain": np.float32(3)}


@pytest.mark.parametrize(
    "form", ["text", "utf-16", "bytecode", pytest.param("portable", marks=pytest.mark.full), "serialised"]
)
def test_every_form_has_the_names_that_jax_gave(saved, form):
    args, kwargs = ARGUMENTS
    exported = jax.export.export(jax.jit(layer))(*args, **kwargs)
    content = {
        "text": exported.mlir_module,
        "utf-16": lambda: exported.mlir_module().encode("utf-16"),
        "bytecode": lambda: bytecode(jax.jit(layer).lower(*args, **kwargs)),
        "portable": lambda: exported.mlir_module_serialized,
        "serialised": exported.serialize,
    }[form]()
    model = compiled(saved(content))
    assert [port.name for port in model.outputs] == ["result['same'][0]", "result['y']"]
    results = model.run({"p['w']": X, "x": -X, "gain": np.float32(3)})
    assert_same(results, jax.tree.leaves(layer(*args, **kwargs)))


def test_an_export_is_called_as_its_function():
    args, kwargs = ARGUMENTS
    model = compiled(jax.export.export(jax.jit(layer), platforms=["tpu", "cpu"])(*args, **kwargs))
    assert_same(model(args[0], jnp.asarray(X), gain=2), layer(args[0], X, gain=2))
    with pytest.raises(tw.InputError, match=r"exported for .*'gain'.* cannot take"):
        model(*args)


def test_an_export_for_several_platforms_computes_what_the_cpu_does():
    exported = export(lambda x: lax.platform_dependent(x, cpu=jnp.negative, tpu=jnp.abs), X, platforms=["tpu", "cpu"])
    assert_same(compiled(exported)(X), -X)


def test_dynamic_sizes():
    def function(x, y):
        flat = x.reshape(-1) + jnp.arange(x.size)
        image = lax.conv_general_dilated(x.T[None], normal(1, 3, 2), (2,), "SAME")
        image += lax.reduce_window(x.T[None, :1], -np.inf, lax.max, (1, 1, 3), (1, 1, 2), "SAME")
        rest = jnp.pad(x[1:], [(0, y.size), (0, 0)])
        return (
            flat,
            image,
            rest,
            jnp.cumsum(x, 0),
            lax.top_k(y, x.shape[0]),
            jax.nn.softmax(x @ normal(3, 3), 0),
            x.mean(0),
        )

    [n] = jax.export.symbolic_shape("n")
    model = compiled(export(function, *(jax.ShapeDtypeStruct(shape, "float32") for shape in ((n, 3), (2 * n,)))))
    assert [port.shape for port in model.inputs] == [("n", 3), ("2*n",)]
    assert not model.specialised
    for rows in (4, 5):
        assert_same(model(x := normal(rows, 3), y := normal(2 * rows)), jax.jit(function)(x, y))
    with pytest.raises(tw.InputError, match=r"2\*n"):
        model(normal(4, 3), normal(7))


def test_one_saved_model_serves_every_batch_and_length(tmp_path):
    def function(x):
        return jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", x, x)), x[:, -1, 1:] + jnp.arange(x.shape[0])[:, None]

    shape = jax.export.symbolic_shape("batch, length, 3")
    compiled(export(function, jax.ShapeDtypeStruct(shape, "float32"))).save(tmp_path / "m.twm")
    model = tw.load(tmp_path / "m.twm")
    for x in (normal(1, 1, 3), normal(2, 5, 3)):
        assert_same(model(x), jax.jit(function)(x))


def test_dynamic_sizes_that_must_agree_are_checked(saved):
    text = module("%r = stablehlo.add %x, %y : $x", {"r": F}, x=X, y=X).replace("<2x", "<?x")
    model = compiled(saved(text))
    assert [str(port) for port in model.inputs] == ["arg0: float32[arg0_0]", "arg1: float32[arg1_0]"]
    assert_same(model(X, X), X + X)
    with pytest.raises(tw.TilewrightError, match=r"shapes \[2\] and \[1\]|arg1"):
        model(X, X[:1])


def test_constants_keep_their_bits(saved):
    few, many = np.array([1.1, -np.inf, np.nan, 3e-39, -0.0], "bfloat16"), normal(200, dtype="bfloat16")
    check(
        lambda: (few, many, jnp.full(3, 0.3, "bfloat16"), np.array([True, False]), np.float16([0.1, 6e4])), tolerance=0
    )
    text = module(f"%r = stablehlo.constant dense_resource<w> : {F}", {"r": F})
    blob = f'{{-# dialect_resources: {{builtin: {{w: "0x04000000{X.tobytes().hex()}"}}}} #-}}'
    assert_same(compiled(saved(text + blob))(), X, tolerance=0)
    with pytest.raises(tw.ModelError, match=r"dense_resource<w>.* is not in the file"):
        StablehloModel.load(saved(text))


def test_the_entry_is_chosen_by_name(saved):
    def function(name, op):
        return module(f"%r = stablehlo.{op} %x : $x", {"r": F}, x=X).replace("main", name)

    path = saved(function("first", "abs") + function("second", "negate"))
    assert_same(compiled(path, entry="second")(X), -X)
    for entry in (None, "third"):
        with pytest.raises(tw.OptionError, match=f"no function '{entry or 'main'}'; it has 'first', 'second'"):
            compiled(path, entry=entry)
    assert StablehloModel.load(saved(function("only", "abs"))).outputs[0].name == "result0"


def test_a_composite_means_its_decomposition(saved):
    body = (
        '%r = stablehlo.composite "acme.twice" %x {decomposition = @twice, composite_attributes = {k = 1}} : ($x) -> $x'
    )
    twice = module("%r = stablehlo.add %x, %x : $x", {"r": F}, x=X).replace("@main", "private @twice")
    assert_same(compiled(saved(module(body, {"r": F}, x=X) + twice))(X), 2 * X)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%r = stablehlo.addd %x, %x : $x", "line 2: custom op 'stablehlo.addd' is unknown"),
        ("\n%r = stablehlo.add %x, %z : $x", "line 3: use of undeclared SSA value"),
        ('\n\n%r = stablehlo.transpose %x, dims = [1] : ($x) -> $x loc("jit(f)/t")', "line 4: .*permutation"),
        ("%r = stablehlo.constant dense<" + "[" * 100_000, "nested more than 200 deep"),
    ],
    ids=["operator", "value", "verifier", "nesting"],
)
def test_malformed_text_is_reported_with_its_line(saved, line, message):
    with pytest.raises(tw.ModelError, match=rf"model\.mlir: .*{message}"):
        compiled(saved(module(line, {"r": F}, x=X)))


def test_files_that_are_cut_short(saved):
    exported = export(jnp.sin, X)
    for content in (exported.mlir_module_serialized, exported.serialize()):
        with pytest.raises(tw.ModelError, match=r"model\.mlir: "):
            StablehloModel.load(saved(content[:-40]))
    with pytest.raises(tw.ModelError, match="has no functions"):
        StablehloModel.load(saved(""))


@pytest.mark.full
def test_damaged_bytecode_never_ends_the_process(saved):
    """MLIR's reader aborts on some of these, or runs away."""
    content, rng, refused = export(jax.nn.softmax, X).mlir_module_serialized, np.random.default_rng(0), 0
    for at in rng.integers(20, len(content) // 2, 40):
        try:
            StablehloModel.load(saved(content[:at] + bytes([content[at] ^ rng.integers(1, 256)]) + content[at + 1 :]))
        except tw.TilewrightError:
            refused += 1
    assert refused > 10


def test_everything_that_is_refused_is_listed_at_once(saved):
    body = """%a = stablehlo.custom_call @acme_warp(%x) : ($x) -> $x
    %b = stablehlo.custom_call @acme_warp(%a) : ($x) -> $x
    %c = stablehlo.convert %b : ($x) -> tensor<2xf8E4M3FN>
    %d = stablehlo.abs %x {novel = 3} : $x
    %e = "stablehlo.sort"(%x) ({ ^bb0(%p: tensor<f32>, %q: tensor<f32>):
        %n = stablehlo.negate %q : tensor<f32>
        %t = stablehlo.compare LT, %p, %n : (tensor<f32>, tensor<f32>) -> tensor<i1>
        stablehlo.return %t : tensor<i1> }) : ($x) -> $x
    %r = func.call @main(%x) : ($x) -> $x"""
    with pytest.raises(tw.UnsupportedError) as caught:
        compiled(saved(module(body, {"r": F}, x=X)))
    assert [" ".join(line.split()) for line in str(caught.value).splitlines()[1:]] == [
        '@acme_warp 2 nodes, first "@acme_warp at line 2": a custom call',
        'convert "convert at line 4": the type tensor<2xf8E4M3FN> is not supported',
        'abs "abs at line 5": the attribute novel = 3 is not supported',
        'sort "sort at line 6": its comparator does not compare keys of the two elements with < or >',
        'call "call at line 10": the function @main calls itself',
    ]


def test_jaxs_own_custom_calls_are_named():
    with pytest.raises(tw.UnsupportedError, match=r"@lapack_spotrf\w* +\"cholesky.*\": a custom call"):
        compiled(export(jnp.linalg.cholesky, np.eye(2, dtype="f")))


@pytest.mark.parametrize(("levels", "calls", "message"), [(40, 2, "exceeds 200000 operations"), (500, 1, "64")])
def test_calls_that_multiply_or_nest_without_bounds(saved, levels, calls, message):
    def function(level):
        lines = [f"%r{n} = func.call @f{level + 1}(%x) : ($x) -> $x" for n in range(calls * (level < levels))]
        return module("\n".join(lines), {"x": F}, x=X).replace("main", f"f{level}")

    with pytest.raises(tw.UnsupportedError, match=message):
        compiled(saved("".join(map(function, range(levels + 1)))), entry="f0")


def test_the_manual_lists_every_operator():
    manual = (Path(__file__).parents[2] / "docs/reference/stablehlo.md").read_text()
    listed = set(re.findall(r"`([@\w.]+)`", manual))
    assert {kind.split()[0] for kind in CONVERTERS} <= listed
