"""A .pt2 file compiles, and nothing in it is unpickled or run."""

import json
import pickle
import sys
import zipfile

import pytest
import torch
from torch import nn

import tilewright as tw
from tests.frontends.torch_models import assert_same, normal

PROGRAM, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.offset = nn.Linear(3, 4), normal(4, dtype=torch.bfloat16)

    def forward(self, x, *, flip):
        y = nn.functional.glu(self.layer(x) + self.offset)
        return {"y": y.flip(0) if flip else y, "flat": y.reshape(x.shape[0] * 2)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    network, path = Network().eval(), tmp_path_factory.mktemp("programs") / "no suffix"
    shapes = {"x": {0: torch.export.Dim("n")}, "flip": None}
    with open(path, "wb") as file:
        torch.export.save(torch.export.export(network, (normal(2, 3),), {"flip": True}, dynamic_shapes=shapes), file)
    return network, path


@pytest.fixture(autouse=True)
def no_unpickling(monkeypatch):
    for module, name in ((torch, "load"), (pickle, "loads"), (pickle, "load")):
        monkeypatch.setattr(module, name, lambda *args, **kwargs: pytest.fail("something was unpickled"))


def edited(path, folder, entry, old, new):
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(folder / "edited.pt2", "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name.endswith(entry):
                assert old.encode() in data
                data = data.replace(old.encode(), new.encode())
            target.writestr(name, data)
    return folder / "edited.pt2"


def test_a_file_is_recognised_by_its_content(saved):
    network, path = saved
    assert_same(tw.compile(path, log=False)(normal(5, 3), flip=True), network(normal(5, 3), flip=True))


@pytest.mark.full
def test_the_command_line_takes_a_file(saved, tmp_path):
    from typer.testing import CliRunner

    from tilewright.cli import app

    result = CliRunner().invoke(app, ["compile", str(saved[1]), "--shape", "x=4x3", "-o", str(tmp_path / "m.twm")])
    assert result.exit_code == 0, result.output
    assert_same(tw.load(tmp_path / "m.twm")(normal(4, 3)), tuple(saved[0](normal(4, 3), flip=True).values()))


def test_an_output_class_that_is_not_imported_becomes_a_dict(saved, tmp_path):
    with zipfile.ZipFile(saved[1]) as file:
        program = json.loads(file.read(next(name for name in file.namelist() if name.endswith(PROGRAM))))
    tree = json.dumps(program["graph_module"]["module_call_graph"][0]["signature"]["out_spec"])
    path = edited(saved[1], tmp_path, PROGRAM, tree, tree.replace("builtins.dict", "library.Output"))
    assert [port.name for port in tw.compile(path).outputs] == ["y", "flat"]


@pytest.mark.parametrize(
    ("entry", "old", "new", "message"),
    [
        (WEIGHTS, '"use_pickle": false', '"use_pickle": true', "stored as a pickle"),
        (WEIGHTS, '{"as_int": 4}', '{"as_int": 400}', "cannot be read"),
        (PROGRAM, '"expr_str": "', '"expr_str": "print(1) + ', "not arithmetic on sizes"),
        (PROGRAM, '"expr_str": "', '"expr_str": "Max(\'s1 + 1\') + ', "not arithmetic on sizes"),
        (PROGRAM, "torch.ops.aten.glu.default", "torch.manual_seed", "not an operator"),
        (PROGRAM, "torch.ops.aten.glu.default", "torch.ops.absent.glu.default", "import the library"),
        (PROGRAM, '"name": "x"', '"name": "x=1"', "not a name"),
        (PROGRAM, '"layer.bias"', '"layer\\"bias"', "paste into code"),
        (PROGRAM, '"graph_module"', '"other"', "cannot be read"),
    ],
)
def test_a_file_that_needs_trust_or_is_damaged_is_refused(saved, tmp_path, entry, old, new, message):
    with pytest.raises(tw.TilewrightError, match=message):
        tw.compile(edited(saved[1], tmp_path, entry, old, new))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_is_answered_with_how_to_export_it(tmp_path, zipped):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "weights.pt2", _use_new_zipfile_serialization=zipped)
    with pytest.raises(tw.ModelError, match=r"(?s)never loaded.*torch\.export\.save"):
        tw.compile(tmp_path / "weights.pt2")


def test_a_truncated_file_is_refused(saved, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(saved[1].read_bytes()[:2000])
    with pytest.raises(tw.ModelError, match="damaged"):
        tw.compile(tmp_path / "cut.pt2")


def test_without_torch_the_message_says_how_to_install_it(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(tw.UnsupportedError, match=r"pip install 'torch>="):
        tw.compile(saved[1])
