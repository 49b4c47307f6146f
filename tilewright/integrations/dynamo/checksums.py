"""Noticing that memory has changed, at the speed of reading it once and without keeping a copy."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tilewright import te
from tilewright.dtypes import Array
from tilewright.runtime import abi, forks
from tilewright.runtime.cuda.queueing import current_stream, on_stream
from tilewright.runtime.program import CPU, Step
from tilewright.runtime.vm.frames import Code, Frame
from tilewright.runtime.vm.kernels import Kernels
from tilewright.runtime.vm.translation import translate_calls
from tilewright.schedule import create_schedule, lower
from tilewright.targets import Target
from tilewright.targets.programs.code_cache import support_code
from tilewright.te.loops import Function

PAGE = 4096  # Bytes that share one sum.
_WORD_BYTES = 8
_WORDS = PAGE // _WORD_BYTES
_KEYS = np.random.default_rng(0).integers(0, 1 << 64, _WORDS, np.uint64)


class Checksums:
    """Of runs of memory, given as (address, bytes). The caller must know that they still exist whenever it asks.

    A whole page is summed as in the NH hash: each word is offset by a random key, and its two halves are multiplied.
    Whatever changes, it goes unseen with a chance of at most 2**-31. A plain sum would miss a permutation,
    or an even number of flipped signs. The bytes before the first aligned word and after the last page are copied.
    """

    def __init__(self, runs: Sequence[tuple[int, int]], target: Target) -> None:
        """The memory is that of the target's device."""
        sources = [target.generate(function(target)) for function in (_sum_pages, _copy_bytes)]
        sum_pages, copy_bytes = (source.symbol for source in sources)
        steps: list[Step] = []
        self._ends, used = [0], 0
        for start, nbytes in runs:
            skipped = start % (unit := max(_WORD_BYTES, target.alignment))  # A kernel is given aligned pointers.
            head = min(-skipped % unit, nbytes)
            pages, tail = divmod(nbytes - head, PAGE)
            for kernel, at, keys, sizes, written in (
                (copy_bytes, start - skipped, [], (skipped, head), head),
                (sum_pages, start + head, [(abi.FIRST_PORT + 1, 0)], (pages,), pages * _WORD_BYTES),
                (copy_bytes, start + nbytes - tail, [], (0, tail), tail),
            ):
                if written:
                    arguments = (abi.NOTHING, at), *keys, (abi.FIRST_PORT, used), *((abi.NOTHING, n) for n in sizes)
                    steps.append(Step(kernel, arguments, kernel, (), device=target.device))
                    used += abi.aligned(written)
            self._ends.append(used)
        code = {source.symbol: target.compile(source) for source in sources}
        self._kernels = Kernels(steps, code, target.device, support_code(target), target.threads)
        self._frame = Frame(Code(translate_calls(steps, [used, _KEYS.nbytes], [0]), self._kernels))
        self._frame.perform("size")
        self._lock = forks.Lock()
        self._first, self._latest = (np.zeros(used // _WORD_BYTES, np.uint64) for _ in range(2))
        self._measure(self._first)

    def changed(self) -> list[int]:
        """The positions of the runs that do not hold what they held at first."""
        with self._lock:
            self._measure(self._latest)
            if not (differs := self._first != self._latest).any():
                return []
        spans = pairwise(end // _WORD_BYTES for end in self._ends)
        return [position for position, (start, end) in enumerate(spans) if differs[start:end].any()]

    def _measure(self, sums: Array) -> None:
        self._frame.bind([sums, _KEYS])
        segments = self._kernels.segments.values()
        with on_stream(segments, current_stream() if segments else None):
            self._frame.run()


def _sum_pages(target: Target) -> Function:
    pages, k = te.var("pages"), te.reduce_axis((0, _WORDS), name="k")
    words, keys = te.placeholder((pages, _WORDS), "uint64", "words"), te.placeholder((_WORDS,), "uint64", "keys")

    def product_of_halves(word: te.Expr) -> te.Expr:
        return word.astype("uint32").astype("uint64") * (word >> 32)

    sums = te.compute((pages,), lambda page: te.sum(product_of_halves(words[page, k] + keys[k]), axis=k), "sums")
    s = create_schedule(sums.op)
    if target.device == CPU:  # Its rules would take several pages at a time, which reads memory more slowly.
        s[sums].parallel(s[sums].split(sums.op.axis[0], 16)[0])
        s[sums].vectorize(s[sums].split(k, 16)[1])
    else:
        target.schedule(s)
    return lower(s, [words, keys, sums], "sum_pages")


def _copy_bytes(target: Target) -> Function:
    skipped, count = te.var("skipped"), te.var("count")
    source = te.placeholder((skipped + count,), "uint8", "source")
    copy = te.compute((count,), lambda at: source[skipped + at], "copy")
    s = create_schedule(copy.op)
    target.schedule(s)
    return lower(s, [skipped, count, source, copy], "copy_bytes")
