"""Reading a model: its ports, its order, its weights and their files."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
from tests.frontends.onnx_models import (
    assert_close,
    floats,
    make_model,
    node,
    one_node,
    parse,
    run_model,
    run_reference,
)
from tilewright import dtypes
from tilewright.errors import ModelError, OptionError
from tilewright.frontends.onnx import OnnxModel, storage
from tilewright.runtime.ports import Port

X, WEIGHTS = floats(3), floats(2, 3)


def test_ports():
    model = make_model([node("Add", "a.b a:b", "s"), node("Add", "s w")], {}, {"w": floats(1)})
    model.graph.input.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in [("a.b", ["dim0", None, -1, 3]), ("a:b", None), ("w", [1])]
    )
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, ["dim0", "?", 1, 3]))
    loaded = OnnxModel.load(model)
    assert loaded.inputs == (Port("a.b", ("dim0", "dim1", "dim2", 3), "float32"), Port("a:b", None, "float32"))
    assert loaded.outputs == (Port("y", ("dim0", "dim3", 1, 3), "float32"),)
    graph = loaded.to_graph({"a.b": (2, 5, 1, 3), "a:b": ()})
    assert [value.name for value in graph.inputs] == ["a.b", "a:b"]
    assert (graph.output_names, graph.outputs[0].shape) == (("y",), (2, 5, 1, 3))
    with pytest.raises(OptionError, match="needs a shape for its input a:b"):
        loaded.to_graph({"a.b": (2, 5, 1, 3)})


def test_any_value_may_be_an_output_and_more_than_once():
    model = make_model([node("Neg", "x")], {"x": X}, {"w": WEIGHTS})
    model.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xwy")
    for result, expected in zip(run_model(model, {"x": X}), [-X, X, WEIGHTS, -X], strict=True):
        assert_close(result, expected)


def test_the_proto_is_untouched_and_graphs_share_read_only_weights():
    proto, _ = one_node("Add", X, WEIGHTS)
    before = proto.SerializeToString()
    model = OnnxModel.load(proto)
    [first], [second] = (model.to_graph({}).constants for _ in range(2))
    assert first.data is second.data and not first.data.flags.writeable
    assert proto.SerializeToString() == before


def test_a_long_reversed_chain_of_unnamed_nodes():
    nodes = [node("Neg", f"v{n}", f"v{n + 1}") for n in reversed(range(3000))]
    model = make_model(nodes, {"v0": X}, outputs="v3000")
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    graph = OnnxModel.load(model).to_graph({})
    assert [each.sources for each in graph.nodes] == [(f"Neg_{n}",) for n in reversed(range(3000))]


def test_what_no_output_needs_may_be_unsupported():
    nodes = [node("ImageDecoder", "x", "unused"), node("MaxPool", "x", "y indices", kernel_shape=[1])]
    feeds = {"x": floats(1, 1, 3)}
    assert_close(run_model(make_model(nodes, feeds), feeds)[0], feeds["x"])


@pytest.mark.parametrize("dtype", dtypes.BITS)
@pytest.mark.parametrize("raw", [False, True])
def test_weights_keep_their_bits(dtype, raw):
    values = [1.23456789, -np.inf] if dtypes.is_float(dtype) else dtypes.integer_range(dtype)
    array = np.array(values, dtypes.to_numpy(dtype))
    element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = numpy_helper.from_array(array) if raw else helper.make_tensor("", element_type, [2], array)
    [result] = run_model(make_model([node("Constant", "", value=tensor)], {}), {})
    assert (result.dtype, result.tobytes()) == (array.dtype, array.tobytes())


def save_with_external_data(folder, location="data.bin", **entries):
    """A model that adds WEIGHTS, which lie 8 bytes into `data.bin`."""
    model, _ = one_node("Add", X, WEIGHTS)
    [tensor] = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": 8, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "data.bin").write_bytes(bytes(8) + WEIGHTS.tobytes())
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data(tmp_path):
    path = save_with_external_data(tmp_path / "my модель", "./data.bin", length=24)
    assert_close(run_model(str(path), {"x": X})[0], X + WEIGHTS)
    with pytest.raises(ModelError, match="pass the model's path"):
        OnnxModel.load(onnx.load(path, load_external_data=False))


def test_external_data_in_a_hugging_face_cache(tmp_path):
    save_with_external_data(tmp_path / "blobs", "model.onnx_data")
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/model.onnx")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/data.bin")
    assert_close(run_model(snapshot / "model.onnx", {"x": X})[0], X + WEIGHTS)


@pytest.mark.parametrize("location", ["{outside}/data.bin", "../outside/data.bin", "file_link", "folder_link/data.bin"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    outside = save_with_external_data(tmp_path / "outside").parent
    path = save_with_external_data(tmp_path / "model", location.format(outside=outside))
    (path.parent / "file_link").symlink_to(outside / "data.bin")
    (path.parent / "folder_link").symlink_to(outside)
    with pytest.raises(ModelError, match="outside the model's folder"):
        OnnxModel.load(path)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "gone.bin"}, "no such file"),
        ({"location": "pipe"}, "not a regular file"),
        ({"location": ""}, "no valid location"),
        ({"offset": 9}, "ends at byte 33 .* only 32"),
        ({"offset": -1}, "not a number of bytes"),
        ({"length": 20}, "20 bytes long, and its shape needs 24"),
    ],
)
def test_damaged_external_data(tmp_path, entries, cause):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ModelError, match=f'the initialiser "c0": .*{cause}'):
        OnnxModel.load(save_with_external_data(tmp_path, **entries))


def with_table(folder, rows, columns):
    """A model that looks rows up in a table of float32, which lies 4 bytes into a sparse file of zeros."""
    model = parse(f"g (int64[n] i) => (float[n, {columns}] y) {{ y = Gather(table, i) }}")
    table = model.graph.initializer.add(name="table", data_type=TensorProto.FLOAT, dims=[rows, columns])
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="веса 权重.bin")
    table.external_data.add(key="offset", value="4")
    (folder / "模型 1.onnx").write_bytes(model.SerializeToString())
    with open(folder / "веса 权重.bin", "wb") as file:
        file.seek(4 + (rows - 1) * columns * 4)
        file.write(floats(columns).tobytes())
    return folder / "模型 1.onnx", folder / "веса 权重.bin"


def test_mapped_weights_may_be_deleted_but_not_overwritten(tmp_path):
    def compiled_later():
        """An input of no known rank leaves the compiling to the first call."""
        path, data = with_table(tmp_path, 1024, 512)
        model = onnx.load(path, load_external_data=False)
        model.graph.input[0].type.tensor_type.ClearField("shape")
        path.write_bytes(model.SerializeToString())
        return tw.compile(path, log=False), data

    built = tw.compile(with_table(tmp_path, 1024, 512)[0], log=False)
    overwritten, data = compiled_later()
    data.write_bytes(b"")
    assert_close(built(np.int64([-1]))[0], floats(512))
    with pytest.raises(ModelError, match="overwritten"):
        overwritten(np.int64([-1]))
    deleted, data = compiled_later()
    data.unlink()
    assert_close(deleted(np.int64([-1]))[0], floats(512))


def test_a_file_for_each_weight_does_not_use_up_the_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "SMALLEST_MAPPED", 1)
    monkeypatch.setattr(storage, "MAX_MAPPED_FILES", 2)
    weights = {f"w{n}": X * n for n in range(5)}
    model = make_model([node("Sum", "x " + " ".join(weights))], {"x": X}, weights)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    assert len(OnnxModel.load(tmp_path / "m.onnx")._files._mapped) == 2
    assert_close(run_model(tmp_path / "m.onnx", {"x": X})[0], 11 * X)


@pytest.mark.full
def test_a_model_over_2_gb(tmp_path):
    rows, columns = 600_000, 1024
    path, _ = with_table(tmp_path, rows, columns)
    tracemalloc.start()
    try:
        model = tw.compile(path, shapes={"i": (2,)}, log=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # Neither the file nor the compiled model's block of weights is on the heap, where any other copy would be.
    assert peak < 200e6 and model.report.weight_bytes == rows * columns * 4
    assert_close(model(np.int64([rows - 1, 5])), np.stack([floats(columns), np.zeros(columns, "float32")]))


def with_sparse_weight(indices):
    model = make_model([node("Add", "x w")], {"x": X})
    values, indices = numpy_helper.from_array(np.float32([5, 7]), "w"), numpy_helper.from_array(np.int64(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 3]))
    return model


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initialiser(indices):
    assert_close(run_model(with_sparse_weight(indices), {"x": X})[0], X + np.float32([[0, 5, 0], [0, 0, 7]]))


def test_a_sparse_constant():
    [sparse] = with_sparse_weight([0, 4]).graph.sparse_initializer
    assert run_model(make_model([node("Constant", "", sparse_value=sparse)], {}), {})[0].tolist() == [
        [5, 0, 0],
        [0, 7, 0],
    ]


@pytest.mark.parametrize("indices", [[1, 6], [-1, 2], [[0, 3], [1, 2]], [1, 2, 3]])
def test_a_sparse_initialiser_with_bad_indices(indices):
    with pytest.raises(ModelError, match=r'the initialiser "w": .*indices'):
        OnnxModel.load(with_sparse_weight(indices))


def test_an_initialiser_that_is_listed_as_an_input_is_a_weight():
    model = make_model([node("Add", "x w")], {"w": WEIGHTS, "x": X}, {"w": WEIGHTS})
    assert_close(tw.compile(model, log=False)(X), X + WEIGHTS)


def test_a_float16_model():
    nodes = [
        node("Conv", "x w", "c", pads=[1] * 4),
        node("Relu", "c", "r"),
        node("GlobalAveragePool", "r", "p"),
        node("Flatten", "p", "f"),
        node("Gemm", "f v", "g"),
        node("Softmax", "g"),
    ]
    arrays = {"x": floats(1, 3, 9, 9), "w": floats(8, 3, 3, 3) / 5, "v": floats(8, 5) / 3}

    def case(dtype):
        typed = {name: x.astype("float16").astype(dtype) for name, x in arrays.items()}
        feeds = {"x": typed.pop("x")}
        return make_model(nodes, feeds, typed), feeds

    assert_close(*run_model(*case("float16")), run_reference(*case("float32"))[0].astype("float16"), rtol=2**-8)


def test_an_old_opset_imports_where_it_means_the_same():
    assert_close(run_model(*one_node("Neg", X, opset=6))[0], -X)
