"""One contract for both stores of events."""

from dataclasses import asdict
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from msgspec.structs import replace

from airflow_labelshift import Action, Monitor, Verdict
from airflow_labelshift.correction.transforms import ClassWeights
from airflow_labelshift.decision.case import BatchRecord, State
from airflow_labelshift.gate.events import AliasMoved, Assessed, CandidateMoved, Proposed, SourceFixed
from airflow_labelshift.gate.lifecycle import MOVES, standing_of, worth_keeping
from airflow_labelshift.gate.memory import Viewpoint, remember
from airflow_labelshift.gate.store import ProcessStore
from airflow_labelshift.reasons import because
from airflow_labelshift.tracking.batch_run import Batch, BatchRun
from airflow_labelshift.tracking.endpoint import Endpoint
from airflow_labelshift.tracking.event_store import MlflowStore
from airflow_labelshift.tracking.runs import open_experiment, open_run
from airflow_labelshift.tracking.session import connect

WHO = {"alias": "champion", "gate_id": "gate"}
CAUSE = {"by": "Zoë \N{GRINNING FACE} 'o\"", "why": because("compared", comparison=because("adopted"))}


def time_of(day):
    return datetime(2026, 1, 1, tzinfo=UTC) + timedelta(day)


@pytest.fixture(params=["process", "mlflow"])
def store_on(request):
    """`store_on(day)` is the store as the run of that day's batch has it."""
    if request.param == "process":
        store = ProcessStore(100)
        yield lambda day: store
        return
    registry = request.getfixturevalue("fraud").registry
    with connect(Endpoint(tracking_uri=registry.uri)) as session:
        experiment = open_experiment(session, registry.experiment)

        def store_on(day):
            batch = Batch(
                gate_id="gate",
                batch_id=str(day),
                batch_time=time_of(day).isoformat(),
                model_uri="models:/fraud@champion",
            )
            run_id = open_run(session, experiment, batch, opened_by="test").info.run_id
            versions = {"model_version": "1", "base_version": "1", "base_id": "id"}
            return MlflowStore(
                session, BatchRun(**asdict(batch), experiment_id=experiment, run_id=run_id, **versions)
            )

        yield store_on


def assessed(day, *, classes=("a", "b"), verdict=Verdict.STABLE):
    mean = tuple(np.random.default_rng(day).dirichlet(np.ones(len(classes))).tolist())
    record = BatchRecord(str(day), time_of(day), verdict, Action.KEEP, 10, 10.0, mean=mean, variance=mean)
    return Assessed(
        **WHO, record=record, classes=classes, version="1", last_move=0, place=(time_of(day).timestamp(), 0)
    )


def memory_on(store_on, day, *, classes=("a", "b"), batches=3):
    view = Viewpoint(batch_id=str(day), batch_time=time_of(day), version="1", batches=batches)
    holdout = Monitor(classes * 2, classes * 2, classes=classes).holdout
    return remember(
        store_on(day).read(view), view, **WHO, holdout=holdout, base="1", correction_of=lambda _: None
    )


def life(name, *states):
    yield Proposed(
        **WHO,
        candidate=name,
        batch_id=name,
        over="1",
        classes=("a", "b"),
        transform=ClassWeights((0.5, 1 / 3)),
    )
    yield from (CandidateMoved(**WHO, **CAUSE, candidate=name, state=state) for state in states)


def numbered(events, start=1):
    return [replace(event, sequence=at, at=time_of(0)) for at, event in enumerate(events, start)]


def test_every_kind_of_event_comes_back_as_it_went_in(store_on):
    source = SourceFixed(**WHO, classes=(1, 2.5, True, "1"), prevalence=(0.1, 0.2, 0.3, 0.4), offset=None)
    events = numbered([source, *life("x", State.LOST), AliasMoved(**WHO, **CAUSE, old=None, new="1")])
    store_on(1).append(events)

    assert store_on(2).read() == events


def test_a_batch_sees_its_neighbours_in_time_and_counts_once(store_on):
    for day in (9, 1, 2, 3, 4, 5, 7):
        store_on(day).append([assessed(day)])
    store_on(4).append([assessed(4, verdict=Verdict.OTHER_SHIFT)])

    memory = memory_on(store_on, 5)

    assert memory.history.since_move == (
        assessed(2).record,
        assessed(3).record,
        assessed(4, verdict=Verdict.OTHER_SHIFT).record,
    )
    assert [record.batch_id for record in memory.later] == ["7", "9"]


def test_a_thousand_classes_are_kept_whole_and_a_shorter_event_replaces_them(store_on):
    many = tuple(f"class {number}" for number in range(1024))
    store_on(1).append([assessed(1, classes=many)])
    assert (
        memory_on(store_on, 2, classes=many[::-1]).history.since_move[0].mean
        == assessed(1, classes=many).record.mean[::-1]
    )

    store_on(1).append([assessed(1)])

    assert memory_on(store_on, 2).history.since_move == (assessed(1).record,)


def test_a_refusal_outlasts_any_number_of_later_events_while_the_store_stays_bounded(store_on):
    store_on(0).append(numbered(life("refused", State.WON, State.CHALLENGER, State.DECLINED)))
    for day in range(1, 40):
        store_on(day).append(numbered(life(str(day), State.WITHDRAWN), 3 + 2 * day))

    assert [hold.id for hold in memory_on(store_on, 40).history.holds] == ["refused"]
    assert len(store_on(40).read()) < 40


def test_runs_that_write_without_seeing_each_other_lose_nothing(store_on, monkeypatch):
    for day, name in enumerate("abc"):
        with monkeypatch.context() as patch:
            patch.setattr(type(store_on(day)), "read", lambda self: [])
            store_on(day).append(numbered(life(name, State.LOST)))

    assert sorted(hold.id for hold in memory_on(store_on, 5).history.holds) == ["a", "b", "c"]


def test_dropping_old_events_never_changes_what_holds():
    rng = np.random.default_rng(0)
    for _ in range(30):
        events, kept = [], []
        for number in range(25):
            states = [State.BUILT]
            while rng.random() < 0.85 and len(states) < 8:
                states.append(rng.choice(sorted(MOVES[states[-1]])).item())
            move = [AliasMoved(**WHO, **CAUSE, old="1", new="2")] * (rng.random() < 0.3)
            new = numbered([*life(str(number), *map(State, states[1:])), *move], len(events) + 1)
            events, kept = events + new, worth_keeping(kept + new)
            assert standing_of(kept, "champion").holds == standing_of(events, "champion").holds
        assert len(kept) < len(events)


def test_a_move_that_the_lifecycle_forbids_changes_nothing():
    events = numbered(life("x", State.LOST, State.PROMOTED))

    assert standing_of(events, "champion").candidates["x"].state == State.LOST
