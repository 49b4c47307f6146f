"""Code for the statements that mean the same on every processor: stores, loops and branches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import nullcontext

from tilewright.targets.llvm_ir.assembler import Value
from tilewright.targets.llvm_ir.expressions import Binding, ExpressionWriter
from tilewright.te.index import Var
from tilewright.te.loops import Block, For, If, Stmt, Store

MAX_TRIPS = 256  # That a loop is said to make, and what one of symbolic size is taken to.


class StatementWriter(ABC):
    def __init__(self, exprs: ExpressionWriter) -> None:
        self.asm, self.exprs = exprs.asm, exprs

    @abstractmethod
    def other(self, stmt: Stmt) -> None:
        """Allocations, parallel loops, and what else is the target's own."""

    def block(self, block: Block) -> None:
        exprs = self.exprs
        for stmt in block:
            match stmt:
                case Store(targets, values):
                    with self.asm.in_turns() if exprs.lane and len(values) > 1 else nullcontext():
                        results = [exprs.value(value) for value in values]
                    for target, value in zip(targets, results):
                        exprs.store(target, value)
                    for target in targets:
                        exprs.written(target.source)
                case For(kind="vectorized"):
                    exprs.lane = stmt.var
                    self.block(stmt.body)
                    exprs.lane = None
                case For(kind="serial"):
                    self.loop(stmt.var, exprs.index(stmt.start), exprs.index(stmt.stop), stmt.body)
                case If(condition, then, otherwise):
                    self.branch(exprs.value(condition), then, otherwise)
                case _:
                    self.other(stmt)

    def _apart(self, block: Block) -> None:
        """A block that control flow jumps into and out of."""
        self.exprs.forget()
        self.block(block)
        self.exprs.forget()

    def loop(self, var: Var, start: Value, stop: Value, body: Block) -> None:
        with self.asm.loop(start, stop, int(min(var.hi + 1, MAX_TRIPS))) as counter:
            self.exprs.bindings[var] = Binding(counter, len(self.asm.scopes) - 1)
            self._apart(body)
        del self.exprs.bindings[var]

    def branch(self, test: Value, then: Block, otherwise: Block) -> None:
        if not test.lanes:
            self.asm.branch(test, lambda: self._apart(then), lambda: self._apart(otherwise))
            return
        with self.exprs.masked(test):
            self.block(then)
        if otherwise:
            with self.exprs.masked(self.asm.binary("xor", test, True)):
                self.block(otherwise)
