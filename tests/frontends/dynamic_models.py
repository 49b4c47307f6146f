"""Opening the dimensions of ONNX models, and holding their one build to ONNX Runtime at other sizes."""

import numpy as np
import onnx
from onnx import numpy_helper

import tilewright as tw
from tests.frontends.onnx_models import run_reference
from tests.random_graphs import assert_same_results
from tilewright.runtime.sizing import UnmetRequirement


def opened(model, feeds, sizes):
    """The model with a name in place of each of these sizes, and its feeds. Short lists become constants."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph = result.graph
    lists = {name: x for name, x in list(feeds.items())[1:] if x.ndim < 2 and x.size <= 8 and x.size not in sizes}
    graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in lists.items())
    kept = [port for port in graph.input if port.name not in lists]
    for dim in (dim for port in kept for dim in port.type.tensor_type.shape.dim):
        if dim.dim_value in sizes:
            dim.dim_param = f"n{dim.dim_value}"
    del graph.input[:], graph.value_info[:]
    graph.input.extend(kept)
    for port in graph.output:
        port.type.tensor_type.ClearField("shape")
    result.ir_version = min(max(result.ir_version, 4), 10)
    return result, {name: x for name, x in feeds.items() if name not in lists}


def resized(feeds, changes):
    """Feeds with other sizes. Their elements repeat, so that whatever made them valid mostly still does."""
    return {name: np.resize(x, [changes.get(size, size) for size in x.shape]) for name, x in feeds.items()}


def one_build(source, folder, **options):
    """The model as it is loaded from a file, where nothing can be compiled for another shape. None if it has to be."""
    model = tw.compile(source, threads=2, log=False, **options)
    if model.specialised:
        return None
    model.save(folder / "model.twm")
    return tw.load(folder / "model.twm")


def agrees(compiled, model, feeds, tolerance=1e-4):
    """False if either refuses the feeds, and otherwise the results must be those of ONNX Runtime."""
    try:
        expected = run_reference(model, feeds)
        results = compiled.run(feeds)
    except Exception as error:
        if isinstance(error, UnmetRequirement) or type(error).__module__.startswith("onnxruntime"):
            return False
        raise
    for actual, wanted in zip(results, expected, strict=True):
        assert_same_results([actual], [wanted], tolerance if wanted.dtype.kind == "f" else 0)
    return True
