"""Public files, as they are, against LiteRT's reference kernels over successive calls."""

import numpy as np
import pytest

from tests.frontends.tflite_models import MLPERF, Net, follow

FIELD = MLPERF.parent / "field"
pytestmark = pytest.mark.skipif(not FIELD.is_dir(), reason="the models from the field are not in ../shared")


@pytest.mark.parametrize(
    "name",
    [
        "LiteRT/unidirectional_sequence_lstm",
        "tflite-micro/conv4",
        pytest.param("micro-wake-word-models/vad", marks=pytest.mark.full),
        pytest.param("tflite-micro/trained_lstm", marks=pytest.mark.full),
        pytest.param("tflite-micro/trained_lstm_int8", marks=pytest.mark.full),
        pytest.param("coral/traffic_model", marks=pytest.mark.full),
    ],
)
def test_a_saved_model_follows_litert(name, tmp_path):
    follow(FIELD / f"{name}.tflite", tmp_path, Net().random)


def test_a_loop(tmp_path):
    starts = iter(range(1, 6))
    follow(FIELD / "LiteRT/multi_subgraphs_while.tflite", tmp_path, lambda *_: np.array(next(starts), np.float32))
