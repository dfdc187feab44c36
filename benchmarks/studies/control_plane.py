"""What the coordinator needs for thousands of simulated ranks on loopback.

They use the real client and start-up checks, and have no model or process group. They share the
coordinator's cores, so the waits are longer than its own work.
"""

import multiprocessing

from benchmarks import harness
from tests.control import simulation

RANKS, FILES, SECONDS = (256, 4096), 10_000, 20


def measure(_args):
    multiprocessing.set_forkserver_preload([simulation.__name__])
    rows = []
    for size in RANKS:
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
