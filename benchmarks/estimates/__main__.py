"""Estimates, intervals and tests beside QuaPy's: `python -m benchmarks.estimates`."""

from benchmarks.common import data_parser
from benchmarks.estimates import ablation, accuracy, detection, speed

PARTS = ("accuracy", "intervals", "level", "power", "speed", "many_classes", "ablation", "switches")


def main():
    parser = data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--repeats", type=int, default=3, help="draws for each case, and rounds of timing")
    parser.add_argument("--trials", type=int, default=2_000, help="draws for each level of the test")
    options = parser.parse_args()

    if "accuracy" in options.only:
        accuracy.report(accuracy.measure(options.data, options.repeats))
    if "intervals" in options.only:
        accuracy.intervals(options.data, options.repeats)
    if "level" in options.only:
        detection.level(options.data, options.trials)
    if "power" in options.only:
        detection.power(options.data, options.trials // 10)
    if "speed" in options.only:
        speed.speed(options.data, options.repeats)
    if "many_classes" in options.only:
        speed.many_classes(options.repeats)
    if "ablation" in options.only:
        ablation.ablate(options.data)
    if "switches" in options.only:
        ablation.check_switches()


if __name__ == "__main__":
    main()
