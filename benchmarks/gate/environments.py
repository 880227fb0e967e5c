"""Each peer's own environment, since their requirements clash with ours and with one another."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
REQUIREMENTS = {
    "evidently": ["evidently==0.7.23", "pandas<3"],
    "nannyml": ["nannyml==0.13.1", "statsmodels"],
    "alibi-detect": ["alibi-detect==0.13.0"],
}
# NannyML needs XGBoost, whose Linux wheel asks for a GPU library that nothing here uses.
WITHOUT_GPU = "nvidia-nccl-cu12; sys_platform == 'never'\n"
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "EVIDENTLY_DISABLE_TELEMETRY": "1", "NML_DISABLE_USAGE_LOGGING": "1"}


def python_of(peer: str) -> Path:
    """The peer's interpreter, installed on first use."""
    folder = ROOT / f".venv-{peer}"
    python, ready, overrides = folder / "bin" / "python", folder / "ready", folder / "overrides.txt"
    if not ready.exists():
        uv = [sys.executable, "-m", "uv", "--quiet", "--no-config"]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
        overrides.write_text(WITHOUT_GPU)
        install = ["pip", "install", "--python", python, "--override", overrides, *REQUIREMENTS[peer]]
        subprocess.run([*uv, *install], check=True)
        ready.touch()
    return python


def run_peer(peer: str, *arguments: Path) -> None:
    script = Path(__file__).with_name("peer_worker.py")
    subprocess.run(
        [python_of(peer), "-I", script, peer, *arguments], check=True, env=os.environ | NO_TELEMETRY
    )
