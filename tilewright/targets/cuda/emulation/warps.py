"""The operations that the lanes of a warp do together: shuffles, `ldmatrix` and `mma`.

Each lane puts its operands into the warp's exchange area, waits for the others, and works out its own results from
what is there. Two areas take turns, so a lane that runs ahead cannot overwrite what another has yet to read.

The PTX manual gives fragment layouts by a lane's `group`, which is lane / 4, and by its `member`, which is lane % 4.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from tilewright.targets.cuda.emulation.support import SCHEDULER_DECLARATIONS, expand, shared_declarations

_LOAD_MATRIX = re.compile(r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.b16\.p3")
_BYTE_PAIRS = {"s8": ("s8", "s8"), "u8": ("u8", "u8"), "s8.u8": ("s8", "u8"), "u8.s8": ("u8", "s8")}
# Rows, depth, and the element types of A and B. There are always 8 columns.
_PRODUCTS = {
    "mma.m16n8k8.row.col.f32.f32": (16, 8, "f16", "f16"),
    "mma.m16n8k16.row.col.f32.f32": (16, 16, "f16", "f16"),
    "mma.m16n8k16.row.col.bf16": (16, 16, "bf16", "bf16"),
    "mma.m16n8k8.row.col.tf32": (16, 8, "tf32", "tf32"),
    **{f"mma.m16n8k32.row.col.{name}": (16, 32, *pair) for name, pair in _BYTE_PAIRS.items()},
    **{f"mma.m8n8k16.row.col.{name}": (8, 16, *pair) for name, pair in _BYTE_PAIRS.items()},
}
_ELEMENT_BYTES = {"s8": 1, "u8": 1, "f16": 2, "bf16": 2, "tf32": 4}

_ENTER = """
  %block = load ptr, ptr %thread->block
  %number = load i64, ptr %thread->number
  %lane = and i64 %number, 31
  %group = lshr i64 %lane, 2
  %member = and i64 %lane, 3
  %leader = sub i64 %number, %lane
  %count = load i64, ptr %block->thread_count
  %lanes = sub i64 %count, %leader
  %previous = load i64, ptr %thread->exchange
  %current = xor i64 %previous, $EXCHANGE_BYTES
  store i64 %current, ptr %thread->exchange
  %area = inttoptr i64 %current to ptr"""
_NEEDS_ALL_LANES = """
  %partial = icmp ult i64 %lanes, 32
  stop if %partial: $PARTIAL_WARP, %line"""
_WAIT = "  call void @tw_wait(ptr %thread, i64 $IN_WARP, i64 %line)"

# What a lane receives from one that does not exist is undefined, so it is poison.
_SHUFFLE = f"""
  %own = getelementptr i32, ptr %area, i64 %lane
  store i32 %value, ptr %own
{_WAIT}
  %wide = zext i32 %distance to i64
  %flipped = xor i64 %lane, %wide
  %source = and i64 %flipped, 31
  %theirs = getelementptr i32, ptr %area, i64 %source
  %found = load i32, ptr %theirs
  %exists = icmp ult i64 %source, %lanes
  %result = select i1 %exists, i32 %found, i32 -1
  ret i32 %result"""

# Lane 8m + r gives the address of row r of matrix m. On sm_75 the other lanes' addresses must be valid too.
_FETCH_ROW = """
  %architecture = load i64, ptr %block->architecture
  %strict = icmp ule i64 %architecture, 75
  %used = icmp ult i64 %lane, {rows}
  %needed = or i1 %used, %strict
  br i1 %needed, label %fetch, label %meet
fetch:
  call void @tw_read_shared_together_16(ptr %thread, ptr %pointer)
  %row = load i128, ptr %pointer
  %own = getelementptr i128, ptr %area, i64 %lane
  store i128 %row, ptr %own
  br label %meet
meet:"""


def is_warp_operation(intrinsic: str) -> bool:
    return intrinsic == "shfl.sync.bfly.i32" or intrinsic in _PRODUCTS or bool(_LOAD_MATRIX.fullmatch(intrinsic))


def warp_module(intrinsic: str) -> str:
    """Defines `@tw.<intrinsic>`, which takes the thread and the line of the call before the intrinsic's operands."""
    if found := _LOAD_MATRIX.fullmatch(intrinsic):
        result, parameters, body = _load_matrix(int(found[1]), transposed=bool(found[2]))
    elif intrinsic in _PRODUCTS:
        result, parameters, body = _product(*_PRODUCTS[intrinsic])
    else:
        result, parameters, body = "i32", ["i32 %mask", "i32 %value", "i32 %distance", "i32 %clamp"], [_SHUFFLE]
    header = f"define {result} @tw.{intrinsic}(ptr %thread, i64 %line, {', '.join(parameters)}) nounwind {{"
    return SCHEDULER_DECLARATIONS + shared_declarations(16) + expand("\n".join([header, _ENTER, *body, "}"]))


def _load_matrix(matrices: int, *, transposed: bool) -> tuple[str, list[str], list[str]]:
    """Of each 8x8 matrix, or of its transpose, a lane gets row `group` at columns 2 * `member` and the next."""
    row, column = (2, 16) if transposed else (16, 2)
    body = [_NEEDS_ALL_LANES, _FETCH_ROW.format(rows=8 * matrices), _WAIT]
    for m in range(matrices):
        for half in (0, 1):
            body += _place(f"%at{m}.{half}", 128 * m + half * column, group=row, member=2 * column)
            body.append(f"  %half{m}.{half} = load i16, ptr %at{m}.{half}")
        body += [
            f"  %low{m} = insertelement <2 x i16> poison, i16 %half{m}.0, i32 0",
            f"  %both{m} = insertelement <2 x i16> %low{m}, i16 %half{m}.1, i32 1",
            f"  %d{m} = bitcast <2 x i16> %both{m} to i32",
        ]
    if matrices == 1:
        return "i32", ["ptr %pointer"], [*body, "  ret i32 %d0"]
    result, ending = _return_all("i32", matrices)
    return result, ["ptr %pointer"], body + ending


def _product(rows: int, depth: int, a_type: str, b_type: str) -> tuple[str, list[str], list[str]]:
    """D = A B + C. The exchange area holds the rows of A and then the columns of B, each as 4 or 8 words.

    Whatever the element type, a register is word `member` of a row of A or a column of B, or four words further on.
    A's registers go down by 8 rows before they go along. C and D have two neighbouring columns in each row.
    """
    stride = depth * _ELEMENT_BYTES[a_type]
    downs, alongs = range(rows // 8), range(stride // 16)
    a = [8 * down * stride + 16 * along for along in alongs for down in downs]
    b = [rows * stride + 16 * along for along in alongs]
    register = "<2 x half>" if a_type == "f16" else "i32"
    total = "i32" if _ELEMENT_BYTES[a_type] == 1 else "float"
    vector = f"<{depth} x {total}>"

    parameters, body = [], [_NEEDS_ALL_LANES]
    for n, offset in enumerate(a + b):
        parameters.append(f"{register} %operand{n}")
        body += _place(f"%at{n}", offset, group=stride, member=4)
        body.append(f"  store {register} %operand{n}, ptr %at{n}")
    body.append(_WAIT)
    for down in downs:
        body += _place(f"%row{down}.at", 8 * down * stride, group=stride)
        body += _load_widened(f"%row{down}", a_type, depth)
    for side in (0, 1):
        body += _place(f"%column{side}.at", (rows + side) * stride, member=2 * stride)
        body += _load_widened(f"%column{side}", b_type, depth)
    for n in range(2 * len(downs)):
        parameters.append(f"{total} %c{n}")
        body.append(f"  %terms{n} = {'mul' if total == 'i32' else 'fmul'} {vector} %row{n // 2}, %column{n % 2}")
        if total == "i32":
            body.append(f"  %sum{n} = call i32 @llvm.vector.reduce.add.v{depth}i32({vector} %terms{n})")
            body.append(f"  %d{n} = add i32 %c{n}, %sum{n}")
        else:  # The manual leaves the order of the additions open.
            reduce = f"@llvm.vector.reduce.fadd.v{depth}f32"
            body.append(f"  %d{n} = call reassoc float {reduce}(float %c{n}, {vector} %terms{n})")
    result, ending = _return_all(total, 2 * len(downs))
    return result, parameters, body + ending


def _place(name: str, offset: int, *, group: int = 0, member: int = 0) -> Sequence[str]:
    """An address in the exchange area, from the bytes that each step of the group and of the member adds."""
    return [
        f"  {name}.group = getelementptr [{group} x i8], ptr %area, i64 %group",
        f"  {name}.member = getelementptr [{member} x i8], ptr {name}.group, i64 %member",
        f"  {name} = getelementptr i8, ptr {name}.member, i64 {offset}",
    ]


def _load_widened(name: str, element: str, count: int) -> Iterator[str]:
    stored = f"<{count} x {'half' if element == 'f16' else f'i{8 * _ELEMENT_BYTES[element]}'}>"
    words, floats = f"<{count} x i32>", f"<{count} x float>"
    yield f"  {name}.raw = load {stored}, ptr {name}.at"
    match element:
        case "s8" | "u8":
            yield f"  {name} = {'sext' if element == 's8' else 'zext'} {stored} {name}.raw to {words}"
        case "f16":
            yield f"  {name} = fpext {stored} {name}.raw to {floats}"
        case "bf16":
            yield f"  {name}.low = zext {stored} {name}.raw to {words}"
            yield f"  {name}.bits = shl {words} {name}.low, splat (i32 16)"
            yield f"  {name} = bitcast {words} {name}.bits to {floats}"
        case "tf32":  # The low 13 bits are ignored.
            yield f"  {name}.bits = and {words} {name}.raw, splat (i32 -8192)"
            yield f"  {name} = bitcast {words} {name}.bits to {floats}"


def _return_all(element: str, count: int) -> tuple[str, list[str]]:
    """The type of a structure of `%d0`, `%d1` and so on, and the lines that return it."""
    structure = "{" + ", ".join([element] * count) + "}"
    built = ["poison", *(f"%built{n}" for n in range(count))]
    lines = [f"  {built[n + 1]} = insertvalue {structure} {built[n]}, {element} %d{n}, {n}" for n in range(count)]
    return structure, [*lines, f"  ret {structure} {built[-1]}"]
