"""A monitor's batches in the order of their times, each once, and no more of them than is needed."""

from datetime import datetime

from airflow_labelshift.gate.memory import BatchRecord, Memory


class Ledger:
    """Keeps the latest batch and the `size` before it. A batch with no time follows all that came before."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._records: list[BatchRecord] = []
        self._before_restart = 0
        self._unnamed = 0

    @property
    def records(self) -> tuple[BatchRecord, ...]:
        return tuple(self._records)

    def next_id(self) -> str:
        self._unnamed += 1
        return f"#{self._unnamed}"

    def memory_of(self, batch_id: str, batch_time: datetime | None) -> Memory:
        """The history that this batch may see."""
        others, restart, position = self._place(batch_id, batch_time)
        first = max(position - self._size, 0)
        return Memory(
            earlier=tuple(others[first : min(restart, position)]),
            history=tuple(others[max(restart, first) : position]),
            is_old=position < len(others),
        )

    def enter(self, record: BatchRecord) -> None:
        others, restart, position = self._place(record.batch_id, record.batch_time)
        others.insert(position, record)
        dropped = max(len(others) - self._size - 1, 0)
        self._records = others[dropped:]
        self._before_restart = max(restart + (position < restart) - dropped, 0)

    def restart(self) -> None:
        """Another model serves from now on, so the batches so far are no evidence against it."""
        self._before_restart = len(self._records)

    def _place(self, batch_id: str, batch_time: datetime | None) -> tuple[list[BatchRecord], int, int]:
        """The other batches, how many of them precede the restart, and this one's position among them."""
        others = [record for record in self._records if record.batch_id != batch_id]
        restart = sum(record.batch_id != batch_id for record in self._records[: self._before_restart])
        for position, record in enumerate(self._records):
            if record.batch_id == batch_id and batch_time in (None, record.batch_time):
                return others, restart, position
        later = (
            position
            for position, record in enumerate(others)
            if batch_time and record.batch_time and record.batch_time > batch_time
        )
        return others, restart, next(later, len(others))
