"""The records that Python, the native runtime and kernels share. Every field is 8 bytes."""

ALIGNMENT = 64  # Of everything in the arena, the weights and scratch memory: a cache line, and the widest vector.

# The context of one call, which a kernel receives first.
PARALLEL_FOR, SCRATCH, THREAD_SCRATCH, THREAD_STRIDE, POOL = range(5)
CONTEXT_FIELDS = 5

# A kernel's argument is a base plus an offset. A size has the base NOTHING. Inputs and then outputs follow these.
NOTHING, ARENA, WEIGHTS, FIRST_PORT = range(4)

# What a kernel that stops reports: the limit plus one, and the index that is out of range. The first field starts at 0,
# and the thread that changes it writes the second. On the CPU they are the first bytes of scratch memory.
REPORT_BYTES = 16

POOL_BYTES = 768
POOL_BYTES_PER_THREAD = 128


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
