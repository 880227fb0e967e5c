"""Real PyTorch networks. Only `make test-slow` installs PyTorch, so it is imported late."""

from importlib import import_module

import mlflow.pytorch
import numpy as np
import pytest
from mlflow.models import infer_signature

from airflow_labelshift.errors import ModelError
from airflow_labelshift.models.scorer import LocalScorer
from tests.support.classifiers import HOLDOUT, TRAIN, TRIPLE, Bench, python_model, save_function

pytestmark = pytest.mark.slow

EXAMPLE = TRAIN[0].to_numpy(dtype=np.float32)[:5]


@pytest.fixture
def torch():
    return import_module("torch")


@pytest.fixture
def train():
    return import_module("tests.support.networks").train


@pytest.mark.parametrize(
    "options",
    [
        {"serialization_format": "pt2", "input_example": EXAMPLE},
        {"serialization_format": "pickle", "signature": infer_signature(TRAIN[0])},
        {"serialization_format": "pickle"},
    ],
    ids=["pt2", "pickle with named columns", "pickle without a signature"],
)
def test_a_network_is_retrained_in_its_parents_format_and_adjusted(options, train, tmp_path):
    network = train(*TRAIN, 1.0).eval()
    mlflow.pytorch.save_model(network, tmp_path / "base", pip_requirements=["torch"], **options)
    bench = Bench(LocalScorer(tmp_path / "base"), tmp_path, HOLDOUT)
    with pytest.raises(ModelError, match="Pass train_fn"):
        bench.refit(TRAIN, TRIPLE)

    retrained, built = bench.refit(TRAIN, TRIPLE, train_fn=train)
    assert built.warnings == ()
    assert retrained.pyfunc.metadata.flavors == bench.base.pyfunc.metadata.flavors
    files = [
        {path.name for path in (model.directory / "data").iterdir()} for model in (bench.base, retrained)
    ]
    assert files[0] == files[1]
    np.testing.assert_array_equal(*(retrained.predict(TRAIN[0]).scores for _ in range(2)))
    for candidate in (retrained, bench.adjust(TRIPLE)[0]):
        assert bench.moved(candidate) == pytest.approx(3, rel=0.15)
        assert bench.judge(candidate, TRIPLE).wins
        native = mlflow.pytorch.load_model(str(candidate.directory))(import_module("torch").tensor(EXAMPLE))
        np.testing.assert_allclose(native.detach(), candidate.predict(TRAIN[0][:5]).scores, atol=1e-6)


def test_a_network_inside_a_python_model_is_retrained(torch, train, tmp_path):
    def answer(*data):
        network = train(*data).eval()
        return lambda frame: network(torch.tensor(frame.to_numpy(dtype=np.float32))).detach().numpy()

    bench = Bench(save_function(answer(*TRAIN, 1.0), tmp_path / "base"), tmp_path, HOLDOUT)
    candidate, _ = bench.refit(TRAIN, TRIPLE, train_fn=lambda *data: python_model(answer(*data)))
    assert bench.moved(candidate) == pytest.approx(3, rel=0.15)
    assert bench.judge(candidate, TRIPLE).wins


def test_another_minor_version_of_pytorch_is_refused(torch, train, tmp_path):
    options = {"serialization_format": "pickle", "pip_requirements": ["torch"]}
    mlflow.pytorch.save_model(train(*TRAIN, 1.0), tmp_path / "base", **options)
    file = tmp_path / "base" / "MLmodel"
    file.write_text(file.read_text().replace(torch.__version__, "1.13.1"))
    with pytest.raises(ModelError, match=r"saved with torch 1\.13\.1"):
        Bench(LocalScorer(tmp_path / "base"), tmp_path, HOLDOUT).refit(TRAIN, TRIPLE, train_fn=train)
