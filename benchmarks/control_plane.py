"""What the coordinator needs for thousands of simulated ranks on loopback."""

import argparse
import multiprocessing

from benchmarks import harness
from tests.control import simulation

FILES, SECONDS = 10_000, 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, nargs="*", default=[256, 4096])
    multiprocessing.set_forkserver_preload([simulation.__name__])
    rows = []
    for size in parser.parse_args().ranks:
        found = simulation.simulate(size, FILES, SECONDS)
        start, training, rescue = found.phases.values()
        busy = [
            f"{each.cores * each.seconds:.1f} in {each.seconds:.1f}" for each in (start, rescue)
        ]
        rows.append((f"{size:,}", f"{training.cores:.2f}", *busy, f"{found.most_bytes / 1e3:.1f}"))
    header = (
        "Ranks",
        "Cores in training",
        "CPU seconds at the start",
        "and in a rescue",
        "kB to a rank at the start",
    )
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
