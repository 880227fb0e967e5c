import pandas as pd
import pytest
from sklearn.metrics import log_loss, recall_score

from airflow_labelshift.report.backtest import conclusion
from tests.support.pages import words
from tests.support.shell import SOURCE, labelshift, mail

FILES = "backtest --holdout holdout.csv --history history.csv --label kind"
BACKTEST = f"{FILES} --scores p_spam --period week"
SHARES = [SOURCE, SOURCE, 0.6, 0.6, 0.6, 0.6, SOURCE, SOURCE]


@pytest.fixture(scope="module", autouse=True)
def history(originals):
    """Eight weeks with one lasting shift, in a file whose rows are not in the order of time."""
    weeks = [mail(1000, share, seed=week).assign(week=week) for week, share in enumerate(SHARES, 5)]
    rows = pd.concat(weeks).sample(frac=1, random_state=0)
    rows["sent"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * rows["week"] + rows.index % 7, unit="D")
    rows.to_csv(originals / "history.csv", index=False)
    return rows


def test_a_shift_is_corrected_once_and_undone(history):
    answer = labelshift(f"{BACKTEST} --json")

    periods, loss = answer.json["periods"], answer.json["loss"]
    assert answer.code == 0
    assert [period["true_prevalence"][1] for period in periods] == SHARES
    assert [period["prevalence"][1] for period in periods] == pytest.approx(SHARES, abs=0.05)
    assert [period["name"] for period in periods if period["action"] == "retrain"] == ["7", "11"]
    assert loss["never"] == pytest.approx(log_loss(history["kind"], history["p_spam"]))
    assert loss["gate"] < 0.95 * loss["never"]


@pytest.mark.slow
def test_the_rows_of_a_delta_table_stay_in_their_periods(history, tmp_path):
    from deltalake import write_deltalake

    write_deltalake(tmp_path / "history", history, partition_by=["week"])

    for _ in range(3):
        periods = labelshift(f"{BACKTEST} --history {tmp_path / 'history'} --json").json["periods"]
        assert [period["true_prevalence"][1] for period in periods] == SHARES


def test_the_table_ends_with_the_advice_and_progress_stays_apart():
    answer = labelshift(BACKTEST)

    lines = answer.out.splitlines()
    [shifted] = [line.split() for line in lines if line.startswith("7 ")]
    assert shifted[:3] + shifted[4:6] == ["7", "1,000", "60.0%", "label_shift", "*"]
    for strategy in ("this gate", "never acting", "published recipe"):
        assert any(line.startswith(strategy) for line in lines)
    assert lines[-5].startswith("The gate would have helped")
    assert lines[-3].startswith("Adopt the gate.")
    assert lines[-1] == "    promote=True,"
    assert "Replaying period 1 of 8" in answer.err


@pytest.mark.parametrize(("name", "content"), [("plot.png", b"\x89PNG"), ("plot.svg", b"published recipe")])
def test_the_plot_is_written_in_the_format_of_its_name(files, name, content):
    assert labelshift(f"{BACKTEST} --plot {name}").code == 0
    assert content in (files / name).read_bytes()


def test_labels_add_the_best_estimate_the_basis_and_measured_performance(files):
    plain = labelshift(BACKTEST).out
    answer = labelshift(f"{BACKTEST} --label-delay 2 --promote confirmed --report page.html")

    assert "period rows true estimate verdict gate never paper" in " ".join(plain.split())
    for added in ("basis", "interval held", "recall", "2 periods late", "+ a correction was built"):
        assert (added in answer.out, added in plain) == (True, False)
    page, (*_, conclusion, _, advice, _, line) = (
        words((files / "page.html").read_text("utf-8")),
        answer.out.splitlines(),
    )
    assert all(text.strip() in page for text in (conclusion, advice, line, "history.csv, from 5 to 12"))


@pytest.mark.parametrize("columns", ["--scores p_spam", "--prediction guess"])
def test_a_sample_of_labels_comes_one_period_late(history, columns):
    found = labelshift(f"{FILES} {columns} --period week --labels-per-period 200 --json").json

    first, second, *_ = found["periods"]
    week = history[history["week"] == 5]
    assert found["labelling"] == {
        "delay": 1,
        "per_period": 200,
        "confirms": False,
        "default": None,
        "is_dated": False,
    }
    assert (first["best_low"] == first["low"], second["best_low"] == second["low"]) == (True, False)
    assert first["measured"]["recall"] == pytest.approx(
        recall_score(week["kind"], week["guess"], pos_label="spam")
    )
    assert (found["track_record"]["best_estimate"]["periods"], found["decay"]) == (8, None)


def test_days_group_into_the_same_weeks():
    by_day = labelshift(f"{BACKTEST} --period sent --every week --json").json

    assert by_day["periods"][0]["name"] == "2024-02-05"
    assert by_day["loss"] == pytest.approx(labelshift(f"{BACKTEST} --json").json["loss"])


@pytest.mark.parametrize("grouping", ["", "--every week"])
def test_dates_with_the_day_first_give_the_same_periods(history, grouping):
    mondays = history["sent"].dt.to_period("W").dt.start_time
    history.assign(week=mondays.dt.strftime("%d/%m/%Y")).to_csv("history.csv", index=False)

    periods = labelshift(f"{BACKTEST} {grouping} --json").json["periods"]

    assert [period["true_prevalence"][1] for period in periods] == SHARES


def test_dates_whose_day_and_month_could_swap_need_their_format(history):
    history.assign(week=history["week"].map("{:02}/03/2024".format)).to_csv("history.csv", index=False)

    refused, told = labelshift(BACKTEST), labelshift(f"{BACKTEST} --option dateformat=%d/%m/%Y --json")

    assert (refused.code, "no sure order in time" in refused.err) == (1, True)
    assert [period["true_prevalence"][1] for period in told.json["periods"]] == SHARES


def test_earlier_periods_can_be_left_out():
    periods = labelshift(f"{BACKTEST} --start 10 --json").json["periods"]

    assert [period["name"] for period in periods] == ["10", "11", "12"]


def test_predicted_labels_alone_can_be_replayed():
    periods = labelshift(f"{FILES} --prediction guess --period week --json").json["periods"]

    assert [period["prevalence"][1] for period in periods] == pytest.approx(SHARES, abs=0.07)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--period links", "divides 8,000 rows into 8,000 periods"),
        ("--period absent", "has no column 'absent'"),
        ("--every fortnight", "must be one of hour, day, week"),
        ("--every week", "a time like"),
        ("--start 99", "not one of the periods"),
        ("--plot plot.gif", "must be a .png or .svg or .pdf file"),
        ("--report history.csv", "must be a .html or .htm file"),
        ("--label-delay 0", "--label-delay is 0, but must be 1 or more"),
        ("--label-delay 8", "no label would arrive"),
        ("--label-delay 201", "the gate remembers 200 periods"),
        ("--labels-per-period 0", "--labels-per-period is 0, but must be 1 or more"),
        ("--promote confirmed", "Add --label-delay"),
        ("--promote approval --label-delay 1", "must be always or confirmed"),
        ("--history quiet.csv --period guess", "no sure order in time"),
    ],
)
def test_a_mistake_is_one_message(more, message):
    answer = labelshift(f"{BACKTEST} {more}")

    assert (answer.code, answer.out) == (1, "")
    [error] = answer.err.splitlines()
    assert message in error


@pytest.mark.slow
@pytest.mark.parametrize("stream", ["COVID, five symptoms", "Flights"])
def test_real_streams_give_the_figures_of_the_benchmark(shared_data, files, stream):
    import mlflow

    from benchmarks.gate.streams import STREAMS, backtest, prepare

    model, holdout, later = prepare(STREAMS[stream], shared_data)
    mlflow.sklearn.save_model(model, "model", serialization_format="cloudpickle", pip_requirements=[])
    holdout.to_parquet("holdout.parquet")
    later.to_parquet("history.parquet")

    found = labelshift(
        "backtest --holdout holdout.parquet --history history.parquet --label label --period period "
        "--model model --json"
    ).json

    expected = backtest(model, holdout, later)
    assert found["loss"] == pytest.approx(expected.loss, rel=1e-9)
    assert (found["corrections"], found["conclusion"]) == (expected.corrections, conclusion(expected))
    for ours, theirs in zip(found["periods"], expected.periods, strict=True):
        assert (ours["name"], ours["verdict"]) == (theirs.name, theirs.verdict)
        assert ours["prevalence"] == pytest.approx(theirs.prevalence, rel=1e-6)


def chargebacks(*, as_dates):
    """Twelve quiet weeks in which spam is reported within four, and the rest never gets a label."""
    rows = pd.concat(
        [mail(1000, SOURCE, seed=week).assign(week=week) for week in range(12)], ignore_index=True
    )
    rows["reported"] = (rows["week"] + rows.index % 4).where(rows["kind"] == "spam")
    rows["reported"] = rows["reported"].where(rows["reported"] < 12)
    rows["kind"] = rows["kind"].where(rows["reported"].notna())
    for name in ("week", "reported") if as_dates else ():
        rows[name] = pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * rows[name], unit="D")
    rows.to_csv("history.csv", index=False)


@pytest.mark.parametrize("as_dates", [False, True])
def test_with_known_at_the_gate_gets_only_what_was_known_and_young_periods_are_not_judged(as_dates):
    chargebacks(as_dates=as_dates)

    answer = labelshift(f"{BACKTEST} --known-at reported --default-label ham --json").json

    periods = answer["periods"]
    assert [period["true_prevalence"] and period["true_prevalence"][1] for period in periods] == [
        SOURCE
    ] * 9 + [None] * 3
    assert answer["corrections"]["gate"] == 0
    assert "The labels of 2 batches are held back" in periods[2]["reason"]
    assert "Of 11 labelled batches" in periods[-1]["reason"]


def test_periods_may_be_parquet_dates():
    chargebacks(as_dates=True)
    rows = pd.read_csv("history.csv", parse_dates=["week", "reported"])
    rows.assign(week=rows["week"].dt.date).to_parquet("dated.parquet")
    command = f"{BACKTEST} --known-at reported --default-label ham --json"

    assert labelshift(f"{command} --history dated.parquet").json["loss"] == labelshift(command).json["loss"]


def test_a_correction_over_the_alert_cap_does_not_serve():
    assert labelshift(f"{BACKTEST} --max-alert-rate 0.3 --json").json["corrections"]["gate"] == 0


def test_the_advice_names_the_order_of_the_classes_that_the_costs_follow():
    answer = labelshift(f"{BACKTEST} --classes spam,ham --positive-class spam --costs [[0,3],[1,0]] --json")

    assert "classes=['spam', 'ham']," in answer.json["advice"]["lines"]


def test_a_history_whose_last_period_has_no_labels_is_replayed_as_it_is_without_them(history):
    history[history["week"] < 12].to_csv("labelled.csv", index=False)
    history.assign(kind=history["kind"].where(history["week"] < 12)).to_csv("history.csv", index=False)

    whole, part = (
        labelshift(f"{BACKTEST} --history {name} --json").json for name in ("history.csv", "labelled.csv")
    )

    assert (whole["periods"][:-1], whole["loss"]) == (part["periods"], part["loss"])
    assert (
        "leave out 1 period whose labels are still to come"
        in labelshift(f"{BACKTEST} --report page.html").out
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--default-label ham", "needs --known-at"),
        ("--known-at reported", "name it with --default-label"),
        ("--known-at reported --default-label eggs", "eggs"),
    ],
)
def test_silence_that_cannot_be_read_is_explained(options, message):
    chargebacks(as_dates=False)

    answer = labelshift(f"{BACKTEST} {options}")

    assert answer.code != 0
    assert message in " ".join(answer.err.split())
