from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from airflow_labelshift.data import open_files
from airflow_labelshift.data.files import FileSource
from airflow_labelshift.data.late import LateSource
from airflow_labelshift.data.source import Selection
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.stats.shares import estimate_shares
from airflow_labelshift.steps import request
from tests.support.classifiers import save_sklearn
from tests.support.shell import SOURCE, labelshift, mail, packages_imported_by

SAMPLE = "sample --holdout holdout.csv --label kind"
SHIFTED = f"{SAMPLE} --target shifted.csv --scores p_spam"
READERS = {
    "csv": pd.read_csv,
    "parquet": pd.read_parquet,
    "jsonl": lambda path: pd.read_json(path, lines=True),
}


def fill(path, rows=1):
    frame = READERS[path.suffix[1:]](path).astype({"kind": object})
    frame.loc[: rows - 1, "kind"] = "spam"
    if path.suffix == ".jsonl":
        frame.to_json(path, lines=True, orient="records")
    else:
        getattr(frame, f"to_{path.suffix[1:]}")(path, index=False)
    return path.read_bytes()


@pytest.mark.parametrize("output", ["--scores p_spam", "--prediction guess"])
def test_the_filled_file_gives_the_batchs_mix(output):
    batch = mail(20_000, 0.6, seed=3).assign(id=range(20_000))
    batch.drop(columns="kind").to_parquet("batch.parquet")

    answer = labelshift(f"{SAMPLE} --target batch.parquet {output} --output ask.csv --rows 400 --json").json

    rows = pd.read_csv("ask.csv")
    assert list(rows) == ["batch", "links", "p_ham", "p_spam", "guess", "id", "sampling_probability", "kind"]
    assert (answer["rows"], rows["id"].nunique(), set(rows["batch"])) == (400, 400, {"batch"})
    assert rows["kind"].isna().all()
    assert rows["links"].tolist() == pytest.approx(batch["links"][rows["id"]].tolist())
    labels, scores = (batch["kind"] == "spam").to_numpy(np.intp), batch[["p_ham", "p_spam"]].to_numpy()
    at, weights = rows["id"].to_numpy(), 1 / rows["sampling_probability"].to_numpy()
    assert weights.sum() == pytest.approx(20_000, rel=0.02)
    shares = estimate_shares(
        labels[at], scores[at], weights, batch_mean=scores.mean(axis=0), batch_rows=20_000
    )
    # One draw in twenty misses by more than the margin.
    assert abs(shares.prevalence[1] - 0.6) / 2 < answer["margin"] < 0.05
    assert 3 < answer["labels_needed"] < 40


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        (mail(2000, 0.6, seed=2), "from the serving mix, 20%, so these are enough."),
        (mail(20_000, 0.23, seed=2), "from the serving mix, 20%, so ask for more rows."),
        (mail(2000, SOURCE, seed=2), "the share of class 'spam' to within about 4 points."),
        (mail(2000, 0.6, seed=2).assign(p_spam=0.5), "Verdict: other_shift"),
        (
            mail(8, 0.5, seed=2),
            "8 of the batch's 8 rows are in ask.csv. Fill in its column 'kind'. That is every",
        ),
        (mail(0, 0.5, seed=2), "The batch has no rows, so ask.csv was not written."),
    ],
)
def test_it_says_what_the_labels_will_show(batch, words):
    batch.drop(columns="kind").to_parquet("batch.parquet")

    answer = labelshift(f"{SAMPLE} --target batch.parquet --scores p_spam --output ask.csv")

    assert answer.code == 0
    assert words in answer.out
    assert ("would tell" in answer.out) <= ("stable" not in answer.out)
    assert Path("ask.csv").exists() == bool(len(batch))


@pytest.mark.parametrize("suffix", READERS)
def test_a_second_run_draws_the_same_rows_until_someone_fills_one_in(suffix):
    path, line = Path(f"ask.{suffix}"), f"{SHIFTED} --output ask.{suffix} --batch-id=-1a"
    labelshift(line)
    first = path.read_bytes()

    assert (labelshift(line).code, path.read_bytes()) == (0, first)
    filled, answer = fill(path), labelshift(line)
    assert (answer.code, path.read_bytes()) == (1, filled)
    assert "already has 1 label for this batch" in answer.err


def test_labels_that_are_saved_during_the_draw_are_kept(monkeypatch):
    labelshift(f"{SHIFTED} --output ask.csv")
    saved, draw = [], request._draw
    monkeypatch.setattr(
        request, "_draw", lambda *given: (draw(*given), saved.append(fill(Path("ask.csv"))))[0]
    )

    assert labelshift(f"{SHIFTED} --output ask.csv").code == 1
    assert [Path("ask.csv").read_bytes()] == saved


def test_no_other_file_is_overwritten():
    for name in ("other", "noted"):
        labelshift(f"{SHIFTED} --output {name}.csv --batch-id {name}")
    pd.read_csv("noted.csv").assign(notes="ask Ann").to_csv("noted.csv", index=False)
    assert pd.read_csv("other.csv")["links"].tolist() != pd.read_csv("noted.csv")["links"].tolist()

    for name, words in (
        ("shifted", "is not a label request"),
        ("other", "holds the batch 'other', not 'noted'"),
        ("noted", "Someone has added 'notes'"),
    ):
        before = Path(f"{name}.csv").read_bytes()
        assert words in labelshift(f"{SHIFTED} --output {name}.csv --batch-id noted").err
        assert Path(f"{name}.csv").read_bytes() == before


def test_a_request_whose_batch_id_was_saved_as_a_float_keeps_its_labels():
    command = f"{SHIFTED} --output ask.csv --batch-id 20240101"
    labelshift(command)
    pd.read_csv("ask.csv").assign(batch=20240101.0, kind="spam").to_csv("ask.csv", index=False)
    before = Path("ask.csv").read_bytes()

    assert "holds the batch" not in labelshift(command).err
    assert Path("ask.csv").read_bytes() == before


def test_ids_stay_as_they_were_and_columns_with_our_names_are_kept():
    ids = ["007", "12345678901234567891", "", "1e5", "A-1"] * 20
    mail(100, 0.5, seed=2).assign(id=ids, Batch="b").to_csv("batch.csv", index=False)

    labelshift(f"{SAMPLE} --target batch.csv --scores p_spam --output ask.csv --batch-id monday")

    rows = pd.read_csv("ask.csv", dtype=str, keep_default_na=False)
    assert sorted(rows["id"]) == sorted(ids)
    assert [set(rows[name]) for name in ("batch", "original_Batch", "kind")] == [{"monday"}, {"b"}, {""}]
    assert set(rows["original_kind"]) == {"ham", "spam"}


def test_a_model_of_text_gets_the_batch_s_own_texts_back_from_the_filled_file():
    def posts(seed):
        rows = mail(400, 0.4, seed)
        return pd.DataFrame(
            {"text": np.where(rows["links"] > 1, "@win now", "-hello you"), "kind": rows["kind"]}
        )

    train = posts(0)
    pipeline = make_pipeline(CountVectorizer(token_pattern=r"\S+"), LogisticRegression())
    save_sklearn(pipeline.fit(train["text"], train["kind"]), "model", train["text"], signature=False)
    posts(1).to_csv("holdout.csv", index=False)
    posts(2)[["text"]].to_parquet("batch.parquet")

    answer = labelshift(f"{SAMPLE} --target batch.parquet --model model --output ask.csv --rows 50")

    assert answer.code == 0, answer.err
    rows = pd.read_csv("ask.csv")
    assert set(rows["text"]) == {"'@win now", "'-hello you"}
    rows.assign(kind="ham").to_csv("filled.csv", index=False)
    filled = LateSource(open_files("filled.csv"), chance="sampling_probability")
    found = filled.read(Selection(others=True), Measurement(("ham", "spam"), label="kind"), {"": "all"})
    assert found["all"].features["text"].tolist() == rows["text"].str[1:].tolist()


def test_memory_does_not_grow_with_the_batch(monkeypatch):
    part = (
        mail(40_000, 0.3, seed=2)
        .drop(columns="kind")
        .assign(id=pd.Categorical(np.arange(40_000).astype(str)))
    )
    Path("parts").mkdir()
    for number in range(12):
        part.to_parquet(f"parts/{number}.parquet")
    held, chunks = [], FileSource.chunks

    def watched(self, selection, shard=None):
        for chunk in chunks(self, selection, shard):
            held.extend([pa.total_allocated_bytes()] * selection.others)
            yield chunk

    monkeypatch.setattr(FileSource, "chunks", watched)

    assert labelshift(f"{SAMPLE} --target parts --scores p_spam --output ask.csv").code == 0
    assert len(held) == 12
    assert held[-1] - held[3] < 200_000


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("--output ask.xlsx", "must be a .csv or .parquet or .jsonl file"),
        ("--output ask.csv --rows 0", "--rows"),
        ("--output ask.csv --batch-column Kind", "need three names"),
        ("--output ask.csv --batch-column p_spam", "The model reads 'p_spam'"),
    ],
)
def test_mistakes_are_explained(more, words):
    answer = labelshift(f"{SHIFTED} {more}")

    assert answer.code
    assert words in answer.err
    assert not list(Path().glob("ask.*"))


def test_logged_scores_need_neither_airflow_nor_mlflow():
    code, packages = packages_imported_by(f"{SHIFTED} --output ask.csv")

    assert (code, packages & {"airflow", "mlflow"}) == (0, set())
