"""The simulator as the child process of an exported library, whose side of the pipes is `export/ir/npu.ll`.

A message is three 64-bit numbers, a kind and two operands, and then any bytes. The library has the memory.

    LOAD, bytes, 0; a program      Keep it under the next number, counting from 0.
    LAUNCH, number, regions; the address and the bytes of each
    QUIT, 0, 0

The child answers the first two, and its own start, with any number of the next two and then one of the last two.

    READ, address, bytes           The library sends these.
    WRITE, address, bytes; them
    DONE, cycles, 0
    FAILED, 0, bytes; a message that ends with a zero
"""

from __future__ import annotations

import signal
import struct
import sys
from typing import BinaryIO

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import TilewrightError
from tilewright.runtime.npu.simulator import Simulator

LOAD, LAUNCH, QUIT, READ, WRITE, DONE, FAILED = range(7)
MAX_MESSAGE_BYTES = 1024
_HEADER = struct.Struct("=3q")


class _Server:
    def __init__(self, source: BinaryIO, sink: BinaryIO) -> None:
        self._source, self._sink = source, sink
        self._simulators: list[Simulator] = []
        self._constants: dict[tuple[int, int], Array] = {}

    def serve(self) -> None:
        self._send(DONE, 0, 0)
        while (header := _HEADER.unpack(self._take(_HEADER.size)))[0] != QUIT:
            kind, first, second = header
            try:
                if kind == LOAD:
                    self._simulators.append(Simulator(self._take(first)))
                    self._send(DONE, 0, 0)
                else:
                    regions = list(struct.iter_unpack("=2q", self._take(16 * second)))
                    self._send(DONE, self._launch(self._simulators[first], regions), 0)
            except TilewrightError as error:
                text = str(error).encode(errors="replace")[: MAX_MESSAGE_BYTES - 1] + b"\0"
                self._send(FAILED, 0, len(text), text)

    def _launch(self, simulator: Simulator, regions: list[tuple[int, int]]) -> int:
        read, written = (simulator.bytes_used(written=each) for each in (False, True))
        arrays = []
        for number, (address, nbytes) in enumerate(regions):
            if number in simulator.program.constant_regions:
                if (address, nbytes) not in self._constants:
                    self._constants[address, nbytes] = self._read(address, nbytes)
                arrays.append(self._constants[address, nbytes])
            else:
                # What lies between the written bytes goes back with them, and so must come along.
                arrays.append(array := np.zeros(nbytes, np.uint8))
                used = min(max(read.get(number, 0), written.get(number, 0)), nbytes)
                array[:used] = self._read(address, used)
        simulator.run(arrays)
        for number, nbytes in written.items():
            self._send(WRITE, regions[number][0], nbytes, arrays[number][:nbytes].tobytes())
        return simulator.timing.cycles

    def _read(self, address: int, nbytes: int) -> Array:
        self._send(READ, address, nbytes)
        return np.frombuffer(self._take(nbytes), np.uint8)

    def _take(self, nbytes: int) -> bytes:
        if len(data := self._source.read(nbytes)) < nbytes:
            sys.exit()  # The library's process has ended.
        return data

    def _send(self, kind: int, first: int, second: int, data: bytes = b"") -> None:
        self._sink.writelines([_HEADER.pack(kind, first, second), data])
        self._sink.flush()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # What Ctrl-C means is for the library's program to decide.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    _Server(sys.stdin.buffer, sys.stdout.buffer).serve()
