"""A SavedModel under verification. TensorFlow runs the signature itself, so the conversion is checked as well."""

from __future__ import annotations

from pathlib import Path

from tilewright.driver.sources import Source
from tilewright.dtypes import Array
from tilewright.frontends.tensorflow.child import call_in_child
from tilewright.runtime.arrays import to_native
from tilewright.tools.verify.search import Arrays, Reference


class TensorflowReference(Reference):
    def __init__(self, file: Path, source: Source, signature: str | None) -> None:
        self.source, self.framework, self._file, self._signature = source, "TensorFlow", file, signature

    def outputs(self, inputs: Arrays) -> list[Array]:
        arrays = {name: to_native(array) for name, array in inputs.items()}
        version, results = call_in_child("signatures", "run", self._file, self._signature, arrays)
        self.framework = f"TensorFlow {version}"
        return list(results)
