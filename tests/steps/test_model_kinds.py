"""Every kind of model through register, shift, correct, register, reload and predict."""

from pathlib import Path

import mlflow
import numpy as np
import pytest
from mlflow.models import Model
from sklearn.metrics import log_loss

from airflow_labelshift.errors import ModelError
from airflow_labelshift.models.scorer import LocalScorer
from airflow_labelshift.stats.estimate import estimate_from_summary
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.steps.scoring import summarize_batch
from tests.support.classifiers import Bench, draw, odds_factor
from tests.support.model_kinds import KINDS

SOURCE = {2: [0.8, 0.2], 3: [0.5, 0.3, 0.2]}
TARGET = {2: [0.45, 0.55], 3: [0.15, 0.25, 0.6]}

pytestmark = pytest.mark.filterwarnings("ignore:.*(probability|eval_set)")


@pytest.fixture(scope="module")
def through_registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    uri = f"sqlite:///{folder}/mlflow.db"
    client = mlflow.MlflowClient(uri, uri)
    experiment = client.create_experiment("kinds", artifact_location=(folder / "artifacts").as_uri())
    client.create_registered_model("model")

    def register_and_reload(directory):
        run = client.create_run(experiment).info
        client.log_artifacts(run.run_id, str(directory), "model")
        version = client.create_model_version("model", f"{run.artifact_uri}/model", run.run_id).version
        source = client.get_model_version_download_uri("model", version)
        target = str(folder / f"version-{version}")
        return LocalScorer(
            Path(mlflow.artifacts.download_artifacts(source, tracking_uri=uri, dst_path=target))
        )

    return register_and_reload


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, id=kind.name, marks=[pytest.mark.slow] * kind.is_slow) for kind in KINDS]
)
def test_a_registered_model_is_corrected_or_refused_with_its_cause(kind, through_registry, tmp_path):
    source, target = SOURCE[kind.n_classes], TARGET[kind.n_classes]
    train = draw(2000, source, seed=1, text=kind.text)
    X, y = draw(3000, target, seed=3, text=kind.text)
    kind.save(kind.fit(*train), tmp_path / "base", train[0])
    base = through_registry(tmp_path / "base")
    bench = Bench(base, tmp_path, draw(2000, source, seed=2, text=kind.text))
    summary = summarize_batch(bench.write(X, y), base, bench.holdout.measurement)
    weights = dict(enumerate(estimate_from_summary(bench.holdout, summary).weights))
    before = base.predict(X).to_predictions(Measurement(bench.holdout.classes))

    corrections = [
        (lambda: bench.refit(train, weights), kind.retrain, "method"),
        (lambda: bench.adjust(weights), kind.adjust, "form"),
    ]
    for correct, expected, detail in corrections:
        if expected.startswith("refused: "):
            with pytest.raises(ModelError, match=expected.removeprefix("refused: ")):
                correct()
            continue
        candidate, built = correct()
        child = through_registry(candidate.directory)
        after = child.predict(X).to_predictions(Measurement(bench.holdout.classes))

        assert (getattr(built, detail), built.fault) == (expected, None)
        assert_same_packaging(base, child)
        assert shapes_served(child, X[:7]) == shapes_served(base, X[:7])
        assert_odds_moved(before, after, list(weights.values()), exactly=detail == "form")
        comparison = bench.judge(child, weights)
        assert comparison.odds_moved, comparison.reason
        if kind.calibrated:
            assert log_loss(y, y_proba=after.scores) < log_loss(y, y_proba=before.scores)
            assert comparison.wins, comparison.reason


def shapes_served(model, rows):
    output = model.pyfunc.predict(model.request(rows))
    return (
        {name: np.shape(part) for name, part in output.items()}
        if isinstance(output, dict)
        else np.shape(output)
    )


def assert_same_packaging(base, child):
    old, new = Model.load(str(base.directory)), Model.load(str(child.directory))
    assert new.signature == old.signature
    assert new.model_uuid != old.model_uuid
    for name in ("requirements.txt", "conda.yaml", "python_env.yaml"):
        assert (child.directory / name).read_text() == (base.directory / name).read_text()
    formats = [
        {name: flavor.get("serialization_format") for name, flavor in model.flavors.items()}
        for model in (old, new)
    ]
    assert formats[0] == formats[1]


def assert_odds_moved(before, after, weights, *, exactly):
    if before.scores is None:
        assert after.predicted.mean() > before.predicted.mean() + 0.1
        return
    wanted = before.scores * weights / (before.scores @ weights)[:, None]
    if exactly:
        np.testing.assert_allclose(after.scores, wanted, atol=1e-5)
    else:
        asked, moved = (odds_factor(before.scores[:, -1], scores[:, -1]) for scores in (wanted, after.scores))
        assert asked > 2
        assert 0.6 < np.log(moved) / np.log(asked) < 1.6
