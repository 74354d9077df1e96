"""Runs every benchmark but the long ones (channels, budgets, soak), and prints one table."""

import subprocess
import sys

from benchmarks.common import HEADING, line

ALL = ["start", "gate", "filters", "service", "api", "evidence", "sensing"]

line(*HEADING)
line(*["---"] * len(HEADING))
for name in sys.argv[1:] or ALL:
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
