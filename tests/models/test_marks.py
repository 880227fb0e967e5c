"""A corrected model that is saved again or wrapped is not corrected a second time."""

import copy

import joblib
import mlflow
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB

from airflow_labelshift.errors import ModelError
from airflow_labelshift.models.marks import MARK, holds_correction, mark
from airflow_labelshift.models.scorer import LocalScorer
from tests.support.classifiers import HOLDOUT, REQUIREMENTS, TRAIN, TRIPLE, Bench, save_function
from tests.support.model_kinds import (
    catboost_classifier,
    forest,
    lightgbm_classifier,
    onnx_graph,
    scaled,
    xgboost_classifier,
)

PICKLE = {"serialization_format": "cloudpickle"}
MODELS = {
    "linear": ("sklearn", lambda: scaled().fit(*TRAIN), PICKLE),
    "in skops": ("sklearn", lambda: LogisticRegression().fit(*TRAIN), {"serialization_format": "skops"}),
    "wrapped": ("sklearn", lambda: GaussianNB().fit(*TRAIN), PICKLE),
    "forest": ("sklearn", lambda: forest().fit(*TRAIN), PICKLE),
    "lightgbm": ("lightgbm", lambda: lightgbm_classifier().fit(*TRAIN), PICKLE),
    "bare lightgbm": ("lightgbm", lambda: lightgbm_classifier().fit(*TRAIN).booster_, {}),
    "xgboost": ("xgboost", lambda: xgboost_classifier().fit(*TRAIN), {}),
    "catboost": ("catboost", lambda: catboost_classifier().fit(*TRAIN), {}),
}


def save(name, model, path):
    flavor, _, options = MODELS[name]
    getattr(mlflow, flavor).save_model(model, path, pip_requirements=REQUIREMENTS, **options)
    return LocalScorer(path)


def corrected(name, correction, folder):
    bench = Bench(save(name, MODELS[name][1](), folder / "base"), folder, HOLDOUT)
    candidate, _ = bench.adjust(TRIPLE) if correction == "adjust" else bench.refit(TRAIN, TRIPLE)
    return getattr(mlflow, MODELS[name][0]).load_model(str(candidate.directory))


def in_an_archive(model, folder):
    class Unpacking(mlflow.pyfunc.PythonModel):
        def load_context(self, context):
            self.model = joblib.load(context.artifacts["model"])

        def predict(self, context, model_input, params=None):
            return self.model.predict(model_input)

    joblib.dump(model, file := str(folder / "model.joblib"), compress=3)
    options = {"artifacts": {"model": file}, "pip_requirements": REQUIREMENTS}
    mlflow.pyfunc.save_model(folder / "archived", python_model=Unpacking(), **options)
    return LocalScorer(folder / "archived")


@pytest.mark.parametrize("correction", ["adjust", "retrain"])
@pytest.mark.parametrize("name", MODELS)
def test_a_correction_is_known_however_it_is_saved_again(name, correction, tmp_path):
    model = corrected(name, correction, tmp_path)

    for again in (
        save(name, model, tmp_path / "again"),
        save_function(lambda rows: model.predict(rows), tmp_path / "in a closure"),
        in_an_archive(model, tmp_path),
    ):
        with pytest.raises(ModelError, match="on top of the first"):
            again.check_uncorrected()


@pytest.mark.parametrize("name", ["linear", "in skops", "forest", "lightgbm", "xgboost", "catboost"])
def test_a_correction_that_is_trained_anew_is_a_base(name, tmp_path):
    model = corrected(name, "retrain" if name == "forest" else "adjust", tmp_path)
    model.fit(*HOLDOUT)
    (folder := tmp_path / "anew").mkdir()
    bench = Bench(save(name, model, folder / "base"), folder, HOLDOUT)

    assert bench.moved(bench.adjust(TRIPLE)[0]) == pytest.approx(3, rel=1e-3)


ON_IMPORT = """
import mlflow

inner = mlflow.pyfunc.load_model({uri!r})

class Outer(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return inner.predict(model_input)

mlflow.models.set_model(Outer())
"""


def loading_on_import(model, folder):
    (script := folder / f"{model.directory.name}.py").write_text(ON_IMPORT.format(uri=str(model.directory)))
    path = folder / f"around {model.directory.name}"
    mlflow.pyfunc.save_model(path, python_model=str(script), pip_requirements=REQUIREMENTS)
    return LocalScorer(path)


def assert_known(again, base):
    base.check_uncorrected()
    with pytest.raises(ModelError, match="on top of the first"):
        again.check_uncorrected()


@pytest.mark.parametrize("is_custom", [False, True])
def test_a_correction_is_known_in_a_model_that_fetches_it_on_import(is_custom, tmp_path):
    fitted, path = LogisticRegression().fit(*TRAIN), tmp_path / "base"
    base = save_function(fitted.predict_proba, path) if is_custom else save("linear", fitted, path)

    candidate, _ = Bench(base, tmp_path, HOLDOUT).adjust(TRIPLE)

    assert_known(loading_on_import(candidate, tmp_path), loading_on_import(base, tmp_path))


def save_graph(graph, path):
    mlflow.onnx.save_model(graph, path, pip_requirements=REQUIREMENTS)
    return LocalScorer(path)


@pytest.mark.slow
def test_a_corrected_graph_is_known_when_fetched_or_rebuilt(tmp_path):
    base = save_graph(onnx_graph()(*TRAIN), tmp_path / "base")
    candidate, _ = Bench(base, tmp_path, HOLDOUT).adjust(TRIPLE)
    graph = mlflow.onnx.load_model(str(candidate.directory))
    graph.ClearField("metadata_props")

    assert_known(save_graph(graph, tmp_path / "rebuilt"), base)
    assert_known(loading_on_import(candidate, tmp_path), loading_on_import(base, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("correction", ["adjust", "retrain"])
def test_a_corrected_network_is_known_by_its_weights_until_it_is_trained_further(correction, tmp_path):
    import onnx
    import torch

    from tests.support.networks import Network, train

    rows = torch.tensor(TRAIN[0].to_numpy("float32"))

    def saved(network, name, form="pickle"):
        options = {"serialization_format": form, "input_example": rows[:5].numpy() if form == "pt2" else None}
        mlflow.pytorch.save_model(network, tmp_path / name, pip_requirements=["torch"], **options)
        return LocalScorer(tmp_path / name)

    def as_graph(network, name):
        torch.onnx.export(network, (rows[:5],), file := str(tmp_path / f"{name}.onnx"), dynamo=False)
        return save_graph(onnx.load(file), tmp_path / name)

    first = train(*TRAIN, 1.0).eval()
    bench = Bench(saved(first, "base"), tmp_path, HOLDOUT)
    candidate, _ = (
        bench.adjust(TRIPLE) if correction == "adjust" else bench.refit(TRAIN, TRIPLE, train_fn=train)
    )
    network, copied = mlflow.pytorch.load_model(str(candidate.directory)), Network().eval()
    copied.load_state_dict(network.state_dict())

    assert_known(saved(copied, "copied"), bench.base)
    assert_known(saved(network, "exported", "pt2"), saved(first, "exported base", "pt2"))
    assert_known(as_graph(network, "graph"), as_graph(first, "base graph"))
    assert_known(saved(copy.deepcopy(network).half(), "halved"), bench.base)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.05)
    for _ in range(50):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network.logits(rows), torch.tensor(TRAIN[1])).backward()
        optimizer.step()
    saved(network, "trained further").check_uncorrected()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize(
    "kind", ["half", "bfloat", "integer", "codes", "tiny", "quantised", "sparse", "tied"]
)
def test_the_mark_changes_only_the_last_bits_of_trainable_single_precision_weights(kind, tmp_path):
    import torch

    values = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
    values = {
        "half": values.half,
        "bfloat": values.bfloat16,
        "integer": lambda: torch.arange(100),
        "codes": lambda: torch.arange(100.0),
        "tiny": lambda: values[0],
        "quantised": lambda: torch.quantize_per_tensor(values, 0.01, 0, torch.qint8),
        "sparse": values.to_sparse,
        "tied": values.clone,
    }[kind]()
    network = torch.nn.Module()
    is_trained = kind not in ("integer", "codes", "quantised")
    network.first = network.second = torch.nn.Parameter(values.clone(), requires_grad=is_trained)
    assert not holds_correction(network, tmp_path)

    mark(network)

    assert network.first is network.second
    assert holds_correction(network, tmp_path)
    torch.testing.assert_close(network.first.data, values, atol=0, rtol=4e-7 * (kind == "tied"))
    del vars(network)[MARK]
    assert holds_correction(network, tmp_path) == (kind == "tied")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_corrected_network_is_known_once_it_is_quantised(tmp_path):
    import torch

    from tests.support.networks import Network

    mark(network := Network())

    assert holds_correction(torch.ao.quantization.quantize_dynamic(network), tmp_path)
    assert not holds_correction(torch.ao.quantization.quantize_dynamic(Network()), tmp_path)
