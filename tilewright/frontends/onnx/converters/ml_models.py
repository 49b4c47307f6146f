"""The linear models and support vector machines of `ai.onnx.ml`. Where the standard is silent, ONNX Runtime decides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations
from typing import Any, Literal, TypeAlias

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.frontends.converter import AttributeGroup, at_least_float32
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.loops import Iteration, Loop, repeat
from tilewright.frontends.onnx.converters.ml_features import Floats, as_rows, ml
from tilewright.frontends.onnx.table import Flag, Integers
from tilewright.frontends.recipes.formulas import position_of
from tilewright.relay_like import Value

Transform: TypeAlias = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
MAX_COUPLING_STEPS = 100


def transformed(b: FoldingBuilder, scores: Value, transform: str) -> Any:
    match transform:
        case "LOGISTIC":
            return b.sigmoid(scores)
        case "SOFTMAX":
            return b.softmax(scores, axis=1)
        case "SOFTMAX_ZERO":  # A score of zero stays that.
            return b.softmax(b.where(b.less_equal(b.abs(scores), 1e-7), -math.inf, scores), axis=1)
        case "PROBIT":
            return b.convert(
                b.mul(_inverse_erf(b, b.sub(b.mul(b.convert(scores, "float64"), 2), 1)), 2**0.5), scores.dtype
            )
    return scores


def _inverse_erf(b: FoldingBuilder, y: Value) -> Any:
    """Winitzki's approximation, and two of Newton's steps."""
    log = b.log(b.sub(1, b.mul(y, y)))
    middle = b.add(b.div(log, 2), 2 / (math.pi * 0.147))
    first = x = b.mul(b.sign(y), b.sqrt(b.sub(b.sqrt(b.sub(b.mul(middle, middle), b.div(log, 0.147))), middle)))
    for _ in range(2):
        x = b.sub(x, b.mul(b.mul(b.sub(b.erf(x), y), b.exp(b.mul(x, x))), math.pi**0.5 / 2))
    return b.where(b.is_inf(first), first, x)


def labelled(b: FoldingBuilder, scores: Value, labels: Integers) -> Any:
    """That of each row's first highest score."""
    if len(labels) != scores.shape[1]:
        raise ModelError(f"it has {len(labels)} labels, and {scores.shape[1]} classes")
    return b.gather(b.constant(labels, "int64"), position_of(b, "reduce_max", scores, axis=1, keepdims=False))


def of_both_classes(b: FoldingBuilder, score: Value, total: float = 0) -> Any:
    return b.concat(b.sub(float(total), score), score, axis=1)


def _matrix(numbers: Floats, columns: int, what: str) -> Array:
    if not numbers or not columns or len(numbers) % columns:
        raise ModelError(f"its {len(numbers)} {what} are no rows of {columns}")
    return np.reshape(numbers, (-1, columns))


def _affine(b: FoldingBuilder, x: Value, coefficients: Floats, intercepts: Floats) -> Any:
    x = as_rows(b, at_least_float32(b, x))
    product = b.matmul(x, b.constant(_matrix(coefficients, shape_of(x)[1], "coefficients").T, x.dtype))
    return b.convert(b.add(product, b.constant(intercepts, x.dtype)) if intercepts else product, "float32")


@ml("LinearRegressor")
def linear_regressor(
    b: FoldingBuilder,
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    targets: int = 1,
    post_transform: Transform = "NONE",
) -> Any:
    if (scores := _affine(b, x, coefficients, intercepts)).shape[1] != targets:
        raise ModelError(f"it has coefficients for {scores.shape[1]} targets, and not for {targets}")
    return transformed(b, scores, post_transform if targets > 1 or post_transform == "PROBIT" else "NONE")


@ml("LinearClassifier")
def linear_classifier(
    b: FoldingBuilder,
    x: Value,
    *,
    coefficients: Floats,
    classlabels_ints: Integers,
    intercepts: Floats = (),
    multi_class: Flag = 0,
    post_transform: Transform = "NONE",
) -> Any:
    scores = _affine(b, x, coefficients, intercepts)
    if scores.shape[1] != 1 or len(classlabels_ints) != 2:
        return labelled(b, scores, classlabels_ints), transformed(b, scores, post_transform)
    both = of_both_classes(b, scores)
    shown = of_both_classes(b, scores, 1) if post_transform == "NONE" else transformed(b, both, post_transform)
    return labelled(b, both, classlabels_ints), shown


@dataclass(frozen=True)
class _Machine(AttributeGroup):
    coefficients: Floats
    rho: Floats
    support_vectors: Floats = ()
    kernel_type: Literal["LINEAR", "POLY", "RBF", "SIGMOID"] = "LINEAR"
    kernel_params: Floats = (0.0, 0.0, 0.0)
    post_transform: Transform = "NONE"

    def similarities(self, b: FoldingBuilder, x: Value) -> Any:
        """Of each row to each support vector."""
        if len(self.kernel_params) != 3:
            raise ModelError("kernel_params must be gamma, coef0 and the degree")
        x, (gamma, offset, degree) = as_rows(b, b.convert(x, "float32")), self.kernel_params
        vectors = b.constant(_matrix(self.support_vectors, shape_of(x)[1], "elements of support vectors").T, "float32")
        if self.kernel_type == "RBF":  # By way of a product, close vectors would cancel.
            differences = b.sub(b.unsqueeze(x, 2), vectors)
            return b.exp(b.mul(b.reduce_sum(b.mul(differences, differences), axes=(1,)), -gamma))
        product = b.matmul(x, vectors)
        inner = b.add(b.mul(product, gamma), offset)
        return {"LINEAR": product, "POLY": b.pow(inner, degree), "SIGMOID": b.tanh(inner)}[self.kernel_type]


@ml("SVMRegressor")
def svm_regressor(b: FoldingBuilder, x: Value, *, machine: _Machine, n_supports: int = 0, one_class: Flag = 0) -> Any:
    score = _affine(b, machine.similarities(b, x) if n_supports else x, machine.coefficients, machine.rho[:1])
    return b.where(b.less(0.0, score), b.constant(1, "float32"), -1.0) if one_class else score


@ml("SVMClassifier")
def svm_classifier(
    b: FoldingBuilder,
    x: Value,
    *,
    machine: _Machine,
    classlabels_ints: Integers,
    vectors_per_class: Integers = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
) -> Any:
    """Each pair of classes has a score, and votes for its first if that is positive."""
    if not sum(vectors_per_class):
        scores = _affine(b, x, machine.coefficients, machine.rho[:1])
        return labelled(b, scores, classlabels_ints), transformed(b, scores, machine.post_transform)
    count, starts = len(classlabels_ints), list(accumulate(vectors_per_class, initial=0))
    pairs, given = list(combinations(range(count), 2)), _matrix(machine.coefficients, starts[-1], "coefficients")
    if not count == len(vectors_per_class) == len(given) + 1 or {len(prob_a), len(prob_b)} not in ({0}, {len(pairs)}):
        raise ModelError(f"its vectors, coefficients or probabilities are not those of {count} classes")
    weights = np.zeros((len(pairs), starts[-1]))
    for row, (first, second) in zip(weights, pairs):
        for own, other in ((first, second - 1), (second, first)):
            row[starts[own] : starts[own + 1]] = given[other, starts[own] : starts[own + 1]]
    scores = _affine(b, machine.similarities(b, x), tuple(weights.flat), machine.rho)
    firsts, seconds = (np.eye(count, dtype=np.float32)[list(side)] for side in zip(*pairs))
    votes = b.add(b.matmul(b.convert(b.less(0.0, scores), "float32"), firsts - seconds), seconds.sum(0))
    if prob_a:
        odds = b.add(b.mul(scores, b.constant(prob_a, "float32")), b.constant(prob_b, "float32"))
        wins = b.clamp(b.sigmoid(b.neg(odds)), 1e-7, 1 - 1e-7)
        shares = [
            b.matmul(side, np.einsum("pi,pj->pij", *ends).reshape(len(pairs), -1))
            for side, ends in ((wins, (firsts, seconds)), (b.sub(1.0, wins), (seconds, firsts)))
        ]
        scores = _coupled(b, b.reshape(b.add(*shares), shape=(scores.shape[0], count, count)))
    elif count == 2:
        scores = of_both_classes(b, scores, total=machine.post_transform != "NONE")
        return labelled(b, votes, classlabels_ints), scores
    return labelled(b, votes, classlabels_ints), transformed(b, scores, machine.post_transform)


def _coupled(b: FoldingBuilder, wins: Value) -> Any:
    """The classes' probabilities from those that each beats another, by the second method of Wu, Lin and Weng.

    It stops where LIBSVM does, which is well short of float32's precision.
    """
    rows, count, _ = shape_of(wins)
    diagonal = b.unsqueeze(b.reduce_sum(b.mul(wins, wins), axes=(1,)), 2)
    q = b.sub(b.mul(diagonal, np.eye(count, dtype=np.float32)), b.mul(wins, b.transpose_matrices(wins)))

    def slack(p: Value) -> Any:
        gradient = b.reduce_sum(b.mul(q, b.unsqueeze(p, 1)), axes=(2,))
        return b.sub(b.reduce_sum(b.mul(p, gradient), axes=(1,), keepdims=True), gradient)

    def is_off(p: Value) -> Any:
        return b.less_equal(0.005 / count, b.reduce_max(b.abs(slack(p)), axes=(1,), keepdims=True))

    def improve(number: Value, carried: Sequence[Value]) -> Iteration:
        change = b.where(
            b.equal(b.positions(count), number), b.div(slack(carried[0]), b.reshape(diagonal, shape=(rows, count))), 0.0
        )
        return Iteration([b.div(b.add(carried[0], change), b.add(b.reduce_sum(change, axes=(1,), keepdims=True), 1.0))])

    def sweep(_: Value, carried: Sequence[Value]) -> Iteration:
        [better] = repeat(b, Loop(improve, b.constant(count), None, carried), max_nodes=0)
        better = b.where(is_off(carried[0]), better, carried[0])
        return Iteration([better], condition=b.reduce_max(is_off(better)))

    even = b.broadcast_to(b.constant(1 / count, "float32"), shape=(rows, count))
    return repeat(b, Loop(sweep, b.constant(max(MAX_COUPLING_STEPS, count)), b.reduce_max(is_off(even)), [even]))[0]
