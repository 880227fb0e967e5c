"""The exported SQL, run in real databases against the corrected scores."""

import numpy as np
import pandas as pd
import pytest

from airflow_labelshift.correction.transforms import ClassWeights, with_segments
from airflow_labelshift.decision.cutoffs import as_numbers
from airflow_labelshift.report.sql import as_sql
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.stats.segments.rows import as_segments
from tests.support.postgres import running_postgres

pytestmark = pytest.mark.slow

ODD = ["it's ok", '"); DROP TABLE scored; --', "50% \\ :fraud é"]
SEGMENT = 'the "region"'
SEGMENTS = {
    "text": ["O'Neill", " north ", "North", "a\\b%", "", None, "7.0", "TRUE"],
    "integers": [7, -1, 0, 10, None],
    "floats": [7.0, 2.5, 10.0, None],
    "flags": [True, False, None],
    "dates": list(pd.to_datetime(["2026-01-01 00:00", "2026-01-02 06:30", None])),
}


@pytest.fixture(scope="module", params=["duckdb", "postgres"])
def query(request):
    """`query(rows, expression)` gives the expression's value in each row."""
    if request.param == "duckdb":
        import duckdb

        yield lambda rows, sql: [
            each for (each,) in duckdb.from_df(rows).query("t", f"SELECT {sql} FROM t").fetchall()
        ]
        return
    from sqlalchemy import create_engine

    with running_postgres() as server:
        engine = create_engine(server.url())

        def in_postgres(rows, sql):
            rows.to_sql("scored", engine, if_exists="replace", index_label="n")
            return [each for (each,) in server.execute(f"SELECT {sql} FROM scored ORDER BY n")]

        yield in_postgres
        engine.dispose()


def decided(transform, rule, scores, segments=None):
    return [rule.classes[at] for at in rule.decide(transform.apply(scores, segments))]


@pytest.mark.parametrize("kind", SEGMENTS)
@pytest.mark.parametrize(("threshold", "positive"), [(None, 1), (None, 0), (0.13, 1)])
def test_two_classes_by_segment(query, kind, threshold, positive):
    rng, values = np.random.default_rng(0), SEGMENTS[kind]
    rule = Measurement(ODD[:2], threshold=threshold, positive_class=ODD[positive], segment=SEGMENT)
    keys = as_segments(np.array(values, object), len(values)).keys
    own = {key: ClassWeights.of([1, rng.uniform(0.1, 9)]) for key in keys[1:]}
    transform = with_segments(ClassWeights.of([1, 3]), own)
    numbers = as_numbers(transform, rule)
    cuts = np.array([each.threshold for each in (numbers, *numbers.segments.values())])
    raw = np.concatenate([np.linspace(0, 1, 101), cuts, np.nextafter(cuts, 0), np.nextafter(cuts, 1)])
    segment, raw = np.repeat(np.array(values, object), len(raw)), np.tile(raw, len(values))
    column = pd.Series(segment).convert_dtypes() if kind != "dates" else pd.to_datetime(segment)

    found = query(pd.DataFrame({"score": raw, SEGMENT: column}), as_sql(numbers))

    scores = np.column_stack([1 - raw, raw][:: 1 if positive else -1])
    assert found == decided(transform, rule, scores, as_segments(segment, len(raw)))


@pytest.mark.parametrize("classes", [ODD, [-1, 0, 2]])
def test_many_classes(query, classes):
    rule, transform = Measurement(classes), ClassWeights.of([0.5, 1, 2])
    scores = np.vstack([np.random.default_rng(0).dirichlet(np.ones(3), 500), [[0.5, 0.25, 0.125]]])

    found = query(
        pd.DataFrame(scores, columns=["a", "B c", 'd"']),
        as_sql(as_numbers(transform, rule), ["a", "B c", 'd"']),
    )

    assert found == decided(transform, rule, scores)


def test_flags_as_classes_and_a_row_with_no_score(query):
    sql = as_sql(as_numbers(ClassWeights.of([1, 3]), Measurement([False, True])))

    assert query(pd.DataFrame({"score": pd.array([0.2, 0.3, None], "Float64")}), sql) == [False, True, None]
