"""Plays one half of the evaluation, keeps each outcome in FOLDER, and prints the figures.

A half is any name, and draws its own scenes. Choose thresholds on one, and report on another.
"""

import argparse
import itertools
from pathlib import Path

from benchmarks.channels import figures, playing, scenes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.channels", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--half", default="report")
    parser.add_argument("--trials", type=int, default=81, help="of channels, 12 s each")
    parser.add_argument("--minutes", type=int, default=20, help="of honest work")
    parser.add_argument("--traces", type=Path, nargs="*", default=[], help="of honest programs")
    args = parser.parse_args()
    channels = itertools.islice(scenes.channel_scenes(args.half), args.trials)
    honest = itertools.islice(scenes.honest_scenes(args.half, 60), args.minutes)
    outcomes = list(playing.outcomes(itertools.chain(channels, honest), args.folder / args.half))
    print("sensor:", *{each.sensor for each in outcomes}, "\n")
    figures.channels(outcomes[: args.trials])
    figures.honest(outcomes[args.trials :])
    figures.real(args.traces)


if __name__ == "__main__":
    main()
