"""The log in which a kernel that is being counted notes its accesses. It is one more parameter of each entry."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from tilewright.targets.cuda.emulation.support import expand

MAX_NOTES = 1 << 23


class Access(IntEnum):
    GLOBAL_LOAD = 0
    GLOBAL_STORE = 1
    SHARED_LOAD = 2
    SHARED_STORE = 3


# A site is a line of the kernel, and a run is straight code between two labels. The first note has the count.
NOTE = np.dtype(
    [("address", np.int64), *((name, np.int32) for name in ("thread", "bytes", "site", "run", "kind", "alignment"))]
)

# Only the first `%lanes` of a warp give an address.
ROUTINE = expand(f"""
define internal void @tw_note(ptr %thread, ptr %log, ptr %address, i32 %bytes, i64 %lanes, [4 x i32] %rest) nounwind {{
entry:
  %count = load i64, ptr %log
  %number = load i64, ptr %thread->number
  %lane = and i64 %number, 31
  %has.room = icmp ult i64 %count, {MAX_NOTES}
  %takes.part = icmp ult i64 %lane, %lanes
  %wanted = and i1 %has.room, %takes.part
  br i1 %wanted, label %note, label %done
note:
  %next = add i64 %count, 1
  store i64 %next, ptr %log
  %at = getelementptr {{ ptr, i32, i32, [4 x i32] }}, ptr %log, i64 %next
  %narrow = trunc i64 %number to i32
  %first = insertvalue {{ ptr, i32, i32, [4 x i32] }} poison, ptr %address, 0
  %second = insertvalue {{ ptr, i32, i32, [4 x i32] }} %first, i32 %narrow, 1
  %third = insertvalue {{ ptr, i32, i32, [4 x i32] }} %second, i32 %bytes, 2
  %whole = insertvalue {{ ptr, i32, i32, [4 x i32] }} %third, [4 x i32] %rest, 3
  store {{ ptr, i32, i32, [4 x i32] }} %whole, ptr %at
  br label %done
done:
  ret void
}}
""")
