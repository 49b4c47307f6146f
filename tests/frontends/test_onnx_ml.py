"""`ai.onnx.ml`: models of scikit-learn as its converter writes them, and single operators, against ONNX Runtime."""

import random
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from skl2onnx import to_onnx
from sklearn import ensemble, impute, linear_model, naive_bayes, neural_network, pipeline, preprocessing, svm

import tilewright as tw
from tests.frontends.onnx_models import assert_close, floats, foreign, run_model, run_reference, seeds

X = floats(300, 6)
SCORE = X[:, 0] + X[:, 1] * X[:, 2]
TARGETS = {
    "two": np.where(SCORE > 0, 7, 3),
    "words": np.array(["ant", "bee", "cät", "dog"])[np.digitize(SCORE, [-1, 0, 1])],
    "number": SCORE,
    "numbers": np.stack([SCORE, X[:, 3]], 1),
}
SMALL = {"n_estimators": 9, "random_state": 0}
MODELS = {
    "forest": (ensemble.RandomForestClassifier(**SMALL), "words two"),
    "boosted": (ensemble.GradientBoostingClassifier(**SMALL), "two words"),
    "forest of numbers": (ensemble.ExtraTreesRegressor(**SMALL), "numbers number"),
    "boosted numbers": (ensemble.GradientBoostingRegressor(**SMALL), "number"),
    "logistic": (
        pipeline.make_pipeline(
            impute.SimpleImputer(), preprocessing.StandardScaler(), linear_model.LogisticRegression()
        ),
        "words two",
    ),
    "ridge": (pipeline.make_pipeline(preprocessing.Normalizer(), linear_model.Ridge()), "numbers number"),
    "svr": (svm.SVR(kernel="poly"), "number"),
    "svc": (svm.SVC(), "two words"),
    "svc with probabilities": (svm.SVC(probability=True, random_state=0), "two words"),
    "bayes": (naive_bayes.GaussianNB(), "words"),
    "perceptron": (neural_network.MLPClassifier(8, max_iter=20, random_state=0), "words two"),
}
QUICK = [("forest", "words"), ("boosted", "two"), ("logistic", "words")]


def assert_same(ours, theirs, tolerance=2e-5):
    for found, wanted in zip(ours, theirs, strict=True):
        if isinstance(wanted, list):
            assert [list(row) for row in found] == [list(row) for row in wanted]
            found, wanted = (np.array([list(row.values()) for row in rows]) for rows in (found, wanted))
        assert_close(found, wanted, tolerance, tolerance)


def converted(name, target):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return to_onnx(MODELS[name][0].fit(X, TARGETS[target]), X[:1])


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=[pytest.mark.full] * ((name, target) not in QUICK))
        for name, (_, targets) in MODELS.items()
        for target in targets.split()
    ],
)
def test_a_saved_model_of_scikit_learn(name, target, tmp_path):
    source = converted(name, target)
    tw.compile(source, log=False).save(tmp_path / "m.twm")
    model = tw.load(tmp_path / "m.twm")
    for rows in (1, 3, 700):
        assert_same(model.run({"X": floats(rows, 6)}), run_reference(source, {"X": floats(rows, 6)}))


def test_the_command_line_deals_in_positions_and_scores(tmp_path, capsys):
    from tilewright.cli import main

    onnx.save(converted("logistic", "words"), path := tmp_path / "m.onnx")
    for line, printed in ((f"verify {path}", "all outputs match"), (f"run {path} -i 2x6xf32=1", "float32[2, 4]")):
        with pytest.raises(SystemExit):
            main(line.split())
        assert printed in capsys.readouterr().out


def random_trees(rng, targets, fewest):
    """The nodes' attributes, and the weights as (tree, node, target, weight)."""
    nodes, weights = [], []

    def grow(tree, number, depth):
        if not depth or (number and rng.random() < 0.3):
            nodes.append((tree, number, 0, "LEAF", 0.0, 0, 0, 0))
            weights.extend(
                (tree, number, target, rng.uniform(-1, 1))
                for target in rng.sample(range(targets), rng.randint(fewest, targets))
            )
            return
        mode, bar = (
            rng.choice(["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]),
            rng.choice([-1.0, 0.0, 0.5, 1.0, np.inf, -np.inf]),
        )
        nodes.append(
            (tree, number, rng.randrange(3), f"BRANCH_{mode}", bar, 2 * number + 1, 2 * number + 2, rng.randrange(2))
        )
        grow(tree, 2 * number + 1, depth - 1)
        grow(tree, 2 * number + 2, depth - 1)

    for tree in range(rng.randint(1, 11)):
        grow(tree, 0, rng.randint(1, 4))
    ids = {node[:2]: n for n, node in enumerate(nodes)}  # ONNX Runtime wants them small.
    nodes = [(t, ids[t, n], *rest, ids.get((t, yes), 0), ids.get((t, no), 0), m) for t, n, *rest, yes, no, m in nodes]
    weights = [(tree, ids[tree, number], *rest) for tree, number, *rest in weights]
    names = [
        "treeids",
        "nodeids",
        "featureids",
        "modes",
        "values",
        "truenodeids",
        "falsenodeids",
        "missing_value_tracks_true",
    ]
    return {f"nodes_{name}": list(column) for name, column in zip(names, zip(*nodes))}, weights


@seeds(60, quick=3)
def test_trees_of_every_mode_with_ties_and_missing_values(seed):
    rng = random.Random(seed)
    # ONNX Runtime drops the base value of a target that no leaf gives anything.
    nodes, weights = random_trees(rng, targets := rng.randint(1, 3), fewest=targets if seed % 2 else 1)
    nodes |= {f"target_{name}": list(x) for name, x in zip(("treeids", "nodeids", "ids", "weights"), zip(*weights))}
    nodes |= {"base_values": [0.5] * targets} if seed % 2 else {}
    nodes |= {"post_transform": rng.choice(["NONE", "LOGISTIC", "SOFTMAX"])} if targets > 1 else {}
    x = np.float32(
        [rng.choices([-1, 0, -0.0, 0.5, 0.7, 1, np.nan, np.inf, -np.inf], k=3) for _ in range(rng.choice([1, 90]))]
    )
    aggregate = rng.choice(["SUM", "AVERAGE", "MIN", "MAX"])
    case = foreign(
        "TreeEnsembleRegressor", [x], domain="ai.onnx.ml", n_targets=targets, aggregate_function=aggregate, **nodes
    )
    assert_same(run_model(*case), run_reference(*case))


def tensor(numbers, dtype="float32"):
    return numpy_helper.from_array(np.array(numbers, dtype))


ROWS = np.float32([[1, -2, 0], [0, 0, 0], [np.nan, 4, 2.5]])
LINEAR = {"coefficients": [0.1, 0.02, 0.3, 0.0, 0.0, 0.0], "intercepts": [0.2, 0.0], "targets": 2}
SETS = {
    "tree_roots": [0],
    "n_targets": 2,
    "nodes_featureids": [1, 0],
    "nodes_modes": tensor([6, 1], "uint8"),
    "nodes_splits": tensor([0, 1]),
    "membership_values": tensor([4, -2, np.nan]),
    "nodes_trueleafs": [0, 1],
    "nodes_truenodeids": [1, 0],
    "nodes_falsenodeids": [1, 2],
    "nodes_falseleafs": [1, 1],
    "leaf_targetids": [0, 1, 0],
    "leaf_weights": tensor([1, 2, 3]),
}


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Binarizer", [ROWS[:2]], {"threshold": 0.5}),
        ("Scaler", [np.int64([[1, 2], [3, 5]])], {"offset": [1.0, 2.0], "scale": [0.5, 3.0]}),
        *[("Normalizer", [ROWS[:2]], {"norm": norm}) for norm in ("MAX", "L1", "L2")],
        ("Imputer", [ROWS], {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": np.nan}),
        ("Imputer", [np.int64([[1, 2]])], {"imputed_value_int64s": [7], "replaced_value_int64": 2}),
        ("ArrayFeatureExtractor", [ROWS[0], np.int64([[2], [0]])], {}),
        ("FeatureVectorizer", [ROWS, ROWS], {"inputdimensions": [2, 4]}),
        ("OneHotEncoder", [np.int64([[5, 1, 9]])], {"cats_int64s": [1, 5]}),
        ("LabelEncoder", [ROWS], {"keys_floats": [4.0, 0.0], "values_int64s": [10, 20], "default_int64": 3}),
        ("LinearRegressor", [ROWS[:2]], LINEAR | {"post_transform": "SOFTMAX_ZERO"}),
        ("TreeEnsemble", [ROWS], SETS),
    ],
)
def test_an_operator(op, inputs, attributes):
    case = foreign(op, inputs, domain="ai.onnx.ml", **attributes)
    assert_same(run_model(*case), run_reference(*case))


def test_probit_is_the_normal_quantile():
    attributes = {"coefficients": [1.0], "post_transform": "PROBIT"}
    [found] = run_model(
        *foreign("LinearRegressor", [np.float32([[0.5], [0.975], [0]])], domain="ai.onnx.ml", **attributes)
    )
    assert_close(found, np.float32([[0], [1.959964], [-np.inf]]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_trueleafs": [0, 0]}, "cycle"),
        ({"nodes_falsenodeids": [1, 9]}, "does not exist"),
        ({"nodes_featureids": [1, 3]}, "reads feature 3"),
        ({"leaf_targetids": [0, 1]}, "differ in length"),
        ({"n_targets": 1}, "another target"),
    ],
)
def test_a_damaged_tree_is_refused(change, message):
    with pytest.raises(tw.ModelError, match=message):
        run_model(*foreign("TreeEnsemble", [ROWS], domain="ai.onnx.ml", **SETS | change))
