"""Finding the innermost loops in assembly for x86-64 or AArch64. LLVM lays a loop's blocks out in any order."""

import re

_MAY_JUMP = re.compile(r"\.LBB\w+$")
_NEVER_FALLS_THROUGH = re.compile(r"(jmp|b|retq?)(\s|$)")


def inner_loops(assembly, holding):
    """The instructions of each loop that has no loop inside it and matches the pattern, most matches first."""
    blocks, successors = _flow_graph(assembly)
    loops = [[line for n in sorted(loop) for line in blocks[n]] for loop in _innermost(set(successors), successors)]
    return sorted((loop for loop in loops if matching(loop, holding)), key=lambda loop: -len(matching(loop, holding)))


def matching(lines, pattern):
    return [found for line in lines if (found := re.search(pattern, line))]


def _flow_graph(assembly):
    blocks, labels = [[]], {}
    for line in map(str.strip, assembly.splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(blocks)
            blocks.append([])
        elif line and not line.startswith((".", "#", "//")):
            blocks[-1].append(line)
            if _MAY_JUMP.search(line) and not _NEVER_FALLS_THROUGH.match(line):
                blocks.append([])
    successors = {}
    for n, block in enumerate(blocks):
        last = block[-1] if block else "nop"
        successors[n] = {labels[word] for word in last.split()[-1:] if word.startswith(".LBB")}
        if n + 1 < len(blocks) and not _NEVER_FALLS_THROUGH.match(last):
            successors[n].add(n + 1)
    return blocks, successors


def _innermost(blocks, successors):
    def reachable(start):
        found, pending = set(), [start]
        while pending:
            new = successors[pending.pop()] & blocks - found
            found |= new
            pending += new
        return found

    reach = {n: reachable(n) for n in blocks}
    for loop in {frozenset(m for m in reach[n] if n in reach[m]) for n in blocks if n in reach[n]}:
        entries = {m for n in successors if n not in loop for m in successors[n] & loop}
        yield from list(_innermost(loop - entries, successors)) or [loop]
