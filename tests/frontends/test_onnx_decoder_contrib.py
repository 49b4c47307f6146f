"""ONNX Runtime's own operators for decoders, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import numpy_helper

import tilewright as tw
from tests.driver.test_dynamic_shapes import assert_close, reference, saved
from tests.frontends.dynamic_models import agrees, one_build
from tests.frontends.onnx_models import assert_matches_reference, floats, parse
from tilewright.runtime.model import first_program

ANGLES = floats(20, 8)
CACHES = "float[n, 2, p, 16] pk, float[n, 2, p, 16] pv, int32[n] last, int64[n, all] mask"


def model_of(text, pairs=8):
    model = parse(text, '"": 21, "com.microsoft": 1')
    tables = {"cos": np.cos(ANGLES[:, :pairs]), "sin": np.sin(ANGLES[:, :pairs])}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in tables.items() if name in text)
    return model


def attention(inputs, operands, attributes=""):
    return model_of(
        f"""g ({inputs}, {CACHES}) => (float[?, ?, ?] y, float[?, ?, ?, ?] nk, float[?, ?, ?, ?] nv) {{
        wide = Shape<start = 1>(mask)
        total = Cast<to = 6>(wide)
        y, nk, nv = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2 {attributes}>(
            {operands}, pk, pv, last, total {", cos, sin" * ("rotary" in attributes)})
        }}"""
    )


def step(widths, tokens, past, lengths):
    batch = len(lengths)
    feeds = {name: floats(batch, tokens, width) * (n + 1) / 2 for n, (name, width) in enumerate(widths.items())}
    feeds |= {"pk": floats(batch, 2, past, 16), "pv": -floats(batch, 2, past, 16)}
    if max(lengths) > past:
        for name in ("pk", "pv"):
            feeds[name] *= np.arange(past)[:, None] < (np.array(lengths) - tokens)[:, None, None, None]
    return feeds | {"last": np.int32(lengths) - 1, "mask": np.ones((batch, max(lengths)), "int64")}


@pytest.mark.full
@pytest.mark.parametrize("attributes", [", do_rotary = 1", ", local_window_size = 3"])
def test_one_build_of_attention_serves_prompts_and_rows_of_different_lengths(attributes, tmp_path):
    model = attention("float[n, t, 64] q, float[n, t, 32] k, float[n, t, 32] v", "q, k, v", attributes)
    compiled = one_build(model, tmp_path)
    for tokens, past, lengths in [(5, 0, [5, 5]), (1, 0, [1]), (1, 6, [7, 3, 5]), (3, 4, [7])]:
        assert agrees(compiled, model, step({"q": 64, "k": 32, "v": 32}, tokens, past, lengths))
    with pytest.raises(tw.TilewrightError, match="out of"):
        compiled.run(step({"q": 64, "k": 32, "v": 32}, 1, 2, [3, 0]))


@pytest.mark.parametrize("opt_level", [pytest.param(0, marks=pytest.mark.full), 2])
def test_as_state_the_cache_grows_in_place_and_loses_the_padding_of_a_prompt(opt_level, tmp_path):
    source = attention("float[n, t, 128] q", "q, , ")
    model = saved(tw.compile(source, state={"pk": "nk", "pv": "nv"}, opt_level=opt_level, log=False), tmp_path)
    assert all(slot.in_place for slot in first_program(model).state)
    past = dict.fromkeys(("pk", "pv"), floats(2, 2, 0, 16))
    for tokens, lengths in [(5, [5, 2]), (1, [6, 3]), (1, [7, 4])]:
        feeds = step({"q": 128}, tokens, 0, lengths)
        feeds = {"q": feeds["q"] * max(lengths) / 5, "last": feeds["last"], "mask": feeds["mask"]}
        expected, past["pk"], past["pv"] = reference(source, feeds | past)
        feeds["q"][1, 2:] = np.nan
        [found] = model.run(feeds)
        for row, length in enumerate(lengths):
            assert_close([found[row, :length]], [expected[row, :length]])
    assert_close(model.state.values(), past.values())


@pytest.mark.parametrize(("target", "opt_level"), [("cpu", 0), ("cpu", 1), ("cpu", 2), ("cuda:sm_80,emulate=true", 2)])
@pytest.mark.parametrize("past", [4, pytest.param(7, marks=pytest.mark.full)])
def test_what_lies_behind_a_shorter_row_is_not_read(target, opt_level, past):
    model, feeds = attention("float[n, t, 128] q", "q, , "), step({"q": 128}, 1, past, [5, 2])
    expected = reference(model, feeds)
    for name in ("pk", "pv"):
        feeds[name][1, :, 1:], feeds[name][1, :, 3] = np.nan, np.inf
    shapes = {name: x.shape for name, x in feeds.items()}
    assert_close(tw.compile(model, target, shapes=shapes, opt_level=opt_level, log=False).run(feeds), expected)


@pytest.mark.parametrize("heads", [(2,), ()])
def test_the_standard_attention_reads_no_padding(heads):
    def port(length):
        return f"float{[2, *heads, length, 8 // (heads or (1,))[0]]}"

    counts = "" if heads else "<q_num_heads = 2, kv_num_heads = 2>"
    model = parse(
        f"""g ({port(1)} q, {port(5)} k, {port(5)} v, int64[2] lengths) => ({port(1)} y) {{
        y = Attention{counts}(q, k, v, , , , lengths) }}""",
        '"": 24',
    )
    shapes = {x.name: [dim.dim_value for dim in x.type.tensor_type.shape.dim] for x in model.graph.input[:3]}
    feeds = {name: floats(*shape) for name, shape in shapes.items()} | {"lengths": np.int64([5, 2])}
    expected = reference(model, feeds)
    feeds["k"][1, ..., 2:, :], feeds["v"][1, ..., 2:, :] = np.nan, np.inf
    assert_close(tw.compile(model, log=False).run(feeds), expected)


@pytest.mark.parametrize(
    "attributes", ["", ", do_rotary = 1, rotary_interleaved = 1, scale = 0.5, softcap = 2.0, local_window_size = 3"]
)
def test_packed_projections_and_a_cache_with_room_to_spare(attributes):
    model, feeds = attention("float[n, t, 128] q", "q, , ", attributes), step({"q": 128}, 1, 9, [4, 2])
    assert agrees(tw.compile(model, shapes={name: x.shape for name, x in feeds.items()}, log=False), model, feeds)


@pytest.mark.parametrize(
    ("shape", "positions", "attributes", "pairs"),
    [
        ((2, 3, 32), [[0, 5, 2], [7, 8, 9]], "interleaved = 0", 8),
        ((2, 2, 3, 16), [4], "interleaved = 1", 8),
        ((1, 3, 32), [2], "num_heads = 2, rotary_embedding_dim = 8", 4),
    ],
)
def test_rotary_embedding(shape, positions, attributes, pairs):
    at = np.int64(positions)
    model = model_of(
        f"""g (float{list(shape)} x, int64{list(at.shape)} at) => (float{list(shape)} y) {{
        y = com.microsoft.RotaryEmbedding<{attributes}>(x, at, cos, sin) }}""",
        pairs,
    )
    assert_matches_reference(model, {"x": floats(*shape), "at": at})


def test_the_norms():
    model = model_of(
        """g (float[2, 3, 8] x, float[8] gain, float[8] bias) => (float[2, 3, 8] y, float[2, 3, 8] sum) {
        normed = SimplifiedLayerNormalization<axis = -1, epsilon = 0.01>(x, gain)
        y, , , sum = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 0.1>(normed, x, gain, bias) }"""
    )
    assert_matches_reference(model, {"x": floats(2, 3, 8), "gain": floats(8), "bias": floats(9)[1:]})


@pytest.mark.parametrize(("past", "room"), [(0, 0), (3, 3), (3, 12)])
@pytest.mark.parametrize("opt_level", [pytest.param(0, marks=pytest.mark.full), 2])
def test_a_token_reaches_no_earlier_query(opt_level, past, room):
    model = attention("float[n, t, 64] q, float[n, t, 32] k, float[n, t, 32] v", "q, k, v")
    feeds = step({"q": 64, "k": 32, "v": 32}, 5, room, [past + 5])
    expected = reference(model, feeds)[0]
    feeds["k"][0, 4], feeds["v"][0, 3] = np.nan, np.nan
    expected[0, 3:] = np.nan
    shapes = {name: x.shape for name, x in feeds.items()} if room == 3 else None
    found = tw.compile(model, shapes=shapes, opt_level=opt_level, log=False).run(feeds)[0]
    np.testing.assert_allclose(found, expected, 1e-4, 1e-5, strict=True)


def test_nor_does_it_in_a_row_whose_past_is_shorter():
    model = attention("float[n, t, 64] q, float[n, t, 32] k, float[n, t, 32] v", "q, k, v")
    feeds = step({"q": 64, "k": 32, "v": 32}, 3, 4, [7, 5])
    feeds["v"][1, 2] = np.nan
    spoilt = np.isnan(tw.compile(model, log=False).run(feeds)[0]).any(axis=-1)
    assert spoilt.tolist() == [[False, False, False], [False, False, True]]


@pytest.mark.parametrize(("tokens", "past"), [(6, 0), (1, 5)])
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80,emulate=true"])
def test_a_token_reaches_only_the_queries_whose_window_holds_it(target, tokens, past):
    model = attention("float[n, t, 64] q, float[n, t, 32] k, float[n, t, 32] v", "q, k, v", ", local_window_size = 2")
    feeds = step({"q": 64, "k": 32, "v": 32}, tokens, past, [6])
    expected = reference(model, feeds)[0]
    strays = [np.nan, np.inf, -np.inf]
    if past:
        feeds["pk"][0, :, 1], feeds["pv"][0, :, 3, :3] = np.nan, strays
    else:
        feeds["k"][0, 0], feeds["v"][0, 3, :3] = np.nan, strays
        # The first two heads of the queries share the first head of the values.
        expected[0, :2], expected[0, 3:5, :3], expected[0, 3:5, 16:19] = np.nan, strays, strays
    found = tw.compile(model, target, shapes={name: x.shape for name, x in feeds.items()}, log=False).run(feeds)[0]
    np.testing.assert_allclose(found, expected, 1e-4, 1e-5, strict=True)
