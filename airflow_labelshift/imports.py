"""Importing MLflow, which is most of the time that a quiet task or a short command takes."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_mlflow() -> Iterator[None]:
    """Keep the garbage collector off what the block imports, which saves a fifth of the time.

    Those objects last as long as the process, and the collector would go over them many times.
    """
    if "mlflow" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
