"""What any release has stored opens in this one, and gives the answers that it gave then."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import RUNNABLE_TARGETS, assert_equal
from tests.released import samples
from tests.targets.test_uneven_tiles import assert_right_by_its_own_window
from tilewright.runtime.format import twm
from tilewright.tuning_logs import TuningLog

pytestmark = pytest.mark.skipif(samples.CPU not in RUNNABLE_TARGETS, reason="the samples hold code for AVX2")


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name)
def folder(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path, filter="data")
    return tmp_path


def test_the_models_are_of_both_versions(folder):
    versions = [struct.unpack_from("<I", (folder / name).read_bytes(), len(twm.MAGIC))[0] for name in samples.CALLS]
    assert set(versions) == {1, 2}


@pytest.mark.parametrize("name", samples.CALLS)
def test_a_model_gives_the_same_answers(folder, name):
    with np.load(folder / "answers.npz") as stored:
        for key, answer in samples.answers(folder / name).items():
            assert_equal(answer, stored[key])


@pytest.mark.parametrize("name", ["fixed.twm", "open.twm", "cuda.twm"])
def test_a_model_still_stops_at_an_index_out_of_range(folder, name):
    with pytest.raises(tw.ExecutionError, match="out of range"):
        tw.load(folder / name)(np.int64([1, 10, 7]))


def test_a_graph_compiles_to_the_same_answers(folder):
    with np.load(folder / "answers.npz") as stored:
        [result] = tw.compile(folder / "network.twir", log=False).run(samples.IDS[0])
        np.testing.assert_allclose(result, stored["fixed.twm 0"], rtol=1e-5, strict=True)


def test_records_still_match_and_are_as_exact_as_new_ones(folder):
    with TuningLog.open(folder / "tuning.db", write=False) as log:
        assert any('["winograd"' in winner.trace for winner in log.standing_winners())
    options = {"threads": samples.THREADS, "log": folder / "tuning.db", "require_tuned": True}
    model = tw.compile(samples.tuned_network(), samples.CPU, **options)
    image, frame = samples.numbers(1, 32, 24, 24), np.full((200_000, 3), 0.7, "float32")
    image[0, 5, 9, 9], image[0, :, 15:19, 2:6] = 1e20, 0
    features, mean = model(image, frame)
    assert_right_by_its_own_window(features, image, samples.numbers(32, 32, 3, 3))
    np.testing.assert_allclose(mean, frame[0], rtol=1e-5)
