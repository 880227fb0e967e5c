"""Tell each listener what is new, once in each episode."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec import structs

from airflow_labelshift.gate.snapshot import Snapshot
from airflow_labelshift.report.messages import Notice
from airflow_labelshift.report.needs import Commands, standing_needs
from airflow_labelshift.steps.snapshot import change
from airflow_labelshift.tracking.batch_run import BatchRun
from airflow_labelshift.tracking.names import digest
from airflow_labelshift.tracking.registry import owner_in, registered_model, version_in
from airflow_labelshift.tracking.runs import links_to
from airflow_labelshift.tracking.session import Session

log = logging.getLogger(__name__)

Listeners = Callable[[Notice], Mapping[str, Callable[[], None]]]
"""Those who want a notice, each by a name that is the same on every run."""

_OUTCOMES = {
    "not_owner": "its gate only reports",
    "investigate": "a batch needs to be looked into",
    "challenger": "version {episode} waits for a person",
    "contradicted": "labels contradict the gate",
}
# The events and the outcome of each kind of news.
_NEWS = {
    "promoted": (("promoted",), "version {} was promoted"),
    "returned": (("withdrawn", "promoted"), "the base, version {}, serves again"),
    "withdrawn": (("withdrawn",), "the challenger, version {}, was withdrawn"),
}


def tell(session: Session, run: BatchRun, listeners: Listeners, *, with_news: bool = True) -> None:
    """A listener that fails is tried again on the next run, and never fails the task."""
    if run.is_dry:
        return
    snapshot, told, failed = change(session, run, lambda known: known), {}, set()
    for kind, notice in _notices(session, run, snapshot):
        for name, listener in listeners(notice).items():
            key, episode = f"{kind} {name}", digest(notice.episode)[:12]
            if snapshot.told.get(key) != episode:
                try:
                    listener()
                    told[key] = episode
                except Exception:
                    failed.add(kind)
                    log.warning("The notifier %s failed, and the gate carries on.", name, exc_info=True)
    done = [news for kind, news in snapshot.news.items() if with_news and kind not in failed]

    def noted(known: Snapshot) -> Snapshot:
        left = {kind: news for kind, news in known.news.items() if news not in done}
        return structs.replace(known, told=known.told | told, news=left)

    if told or done:
        change(session, run, noted)


def _notices(session: Session, run: BatchRun, snapshot: Snapshot) -> Iterator[tuple[str, Notice]]:
    commands, model = Commands(run.gate_id), registered_model(session, run.watch.name)
    owner, serving = owner_in(model, run.watch), version_in(model, run.watch, "serving")
    names: dict[str, Any] = {"gate_id": run.gate_id, "model_name": run.watch.name, "model_uri": run.model_uri}
    challenger, contradiction = snapshot.challenger, snapshot.contradiction
    # The run and the version that a notice links to, where they are not this run's.
    places = {
        "challenger": challenger and (challenger.run_id, challenger.version),
        "contradicted": contradiction and (contradiction.run_id, serving),
        "investigate": snapshot.latest and (snapshot.latest.run_id, serving),
    }
    for need in standing_needs(
        snapshot,
        commands,
        owner=None if owner == run.gate_id else owner,
        challenger=challenger,
        can_promote=run.watch.kind != "version",
        correction=None if serving == run.base else serving,
    ):
        if snapshot.acknowledgement_of(need.kind, need.episode):
            continue
        run_id, version = places.get(need.kind) or (run.run_id, serving)
        is_worse = need.kind == "investigate" and snapshot.call and snapshot.call.level > 1
        yield (
            need.kind,
            Notice(
                **names,
                events=("investigate" if need.kind == "not_owner" else need.kind,),
                # The base can be the challenger many times.
                episode=f"{need.episode} {need.since}",
                outcome="the problem has worsened"
                if is_worse
                else _OUTCOMES[need.kind].format(**structs.asdict(need)),
                reason=need.reason,
                task=need.task,
                commands=need.commands,
                links=links_to(session, run.experiment_id, run_id, run.watch, version),
            ),
        )
    for kind, news in snapshot.news.items():
        events, outcome = _NEWS[kind]
        if kind == "withdrawn" or news.version == serving:  # Or else it has been undone since.
            yield (
                kind,
                Notice(
                    **names,
                    events=events,
                    episode=str(news.at),
                    outcome=outcome.format(news.version),
                    reason=news.reason,
                    task=None,
                    commands=() if kind == "withdrawn" else commands.any_of("roll-back", version=serving),
                    links=links_to(session, run.experiment_id, news.run_id, run.watch, news.version),
                ),
            )
