"""Whether a gate's report, status, card and messages ever disagree: `python -m benchmarks.pages`."""

import argparse
from collections import Counter

from tests.support.histories import differences, play


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--histories", type=int, default=500)
    count, seen, differing = parser.parse_args().histories, Counter(), 0
    for seed in range(count):
        found, met = [], set()
        for history in play(seed):
            found += differences(history)
            gate, move = history.view(), history.gate.standing.move
            met |= {*(need.kind for need in gate.attention), f"estimate from {gate.basis}", move.why.code}
        seen.update(met)
        differing += bool(found)
        print(*(f"Seed {seed}: {each}\n" for each in found[:1]), end="")
    print(f"Renderings differ in {differing} of {count} histories. Histories with each event: {dict(seen)}")


if __name__ == "__main__":
    main()
