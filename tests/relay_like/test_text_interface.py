"""Ranges, guards and state in the text form."""

from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.relay_like import from_text, to_text
from tilewright.runtime.sizing import Dimension

# Written by version 2. Every later release must read it: add files beside it, and never change this one.
TEXT = Path(__file__).with_name("version_2.twir").read_text(encoding="utf-8")


def test_version_2_prints_as_it_was_read():
    graph = from_text(TEXT)
    assert to_text(graph) == TEXT and graph.state_pairs == [(2, 1), (3, 2)]
    assert next(iter(graph.sizes.dimensions.values())) == Dimension("n", 2, 8, "batch")
    assert [slot.axis for slot in graph.state] == [1, 0]


def test_version_2_runs():
    model, x = tw.compile(from_text(TEXT), log=False), np.arange(8, dtype="float32").reshape(4, 2)
    assert [model(x, np.int64(at)).tolist() for at in (0, 3)] == [[[1.5, 3.5]], [[9, 12]]]
    np.testing.assert_array_equal(model.state["past"], np.concatenate([x, x]).T, strict=True)
    with pytest.raises(tw.InputError, match="the rows come in pairs"):
        model(x[:3], np.int64(0))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("graph 2", "graph 1", ":3: `range` needs the first line to be `tilewright-graph 2`"),
        ("[2, 8]", "[8, 2]", ":3: a range must rise"),
        ("[2, 8]", "[2]", ":3: expected two numbers"),
        ("role batch", "role time", "not one of batch, length, history"),
        ("size at", "size n~1", "two dimensions are called"),
        ("element [1, 0]", "element [0, 0]", "input 0 has no integer"),
        ("element [1, 0]", "element [1, 1]", "input 1 has no integer at position 1"),
        ("element [1, 0]", "element [9, 0]", "input 9 has no integer"),
        ("element [1, 0]", "", "either a dimension or an element"),
        (" as [n, 2]", "", "name one after `as`"),
        (" as [n, 2]", " as [n, 3]", "does not fit"),
        (" >= 0)", ")", "expected `>=`"),
        (" >= 0)", " >= 0, n >= 1)", "one comparison"),
        (" >= 0)", " >= filled)", "cannot read a size that values decide"),
        ("axis 1", "axis 2", "has no axis 2"),
        ("initial %4", "initial %x", "must be a constant"),
        ('%past = "present"', '%past = "y"', "must be the last inputs and the last outputs"),
        ("state %past", "state %x", "must be the last inputs and the last outputs"),
        ("at=0", "at=1", "has no integer at position 1"),
        ("defines=[filled]", "defines=[n]", "n is a dimension"),
    ],
)
def test_refusals(old, new, message):
    assert old in TEXT
    with pytest.raises(tw.ModelError, match=message):
        from_text(TEXT.replace(old, new, 1))
