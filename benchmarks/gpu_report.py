"""What `make gpu-check` has found, and its report."""

import collections
import re
import statistics
from dataclasses import dataclass, field
from xml.etree import ElementTree

from benchmarks import harness

OURS, PLAIN, TUNED = "ray_ddp", "plain DDP", "tuned script"
EXIT_CODES = {"passed": 0, "FAILED": 1, "INCOMPLETE": 3}
SHOWN_LINES = 12
NOT_CHOSEN, NO_TIME = "it was not chosen", "the time ran out before it"
# What NCCL logs for each call, with NCCL_DEBUG_SUBSYS=COLL.
COLLECTIVE = re.compile(r"(\w+): opCount .* \[nranks=(\d+)\]")


@dataclass
class Findings:
    gpus: int
    passed: dict = field(default_factory=dict)  # part -> the number of its tests
    left_out: dict = field(default_factory=dict)  # a part or a test -> why
    failures: dict = field(default_factory=dict)  # what failed -> the end of what it said
    collectives: collections.Counter = field(default_factory=collections.Counter)  # NCCL's, by name
    results: dict = field(default_factory=dict)  # workload -> contender -> each round's

    @property
    def verdict(self):
        if self.failures:
            return "FAILED"
        is_whole = self.collectives and NO_TIME not in self.left_out.values()
        return "passed" if is_whole else "INCOMPLETE"

    def add_tests(self, part, record, code, output):
        """Takes pytest's JUnit file, its exit code (None if the time ran out) and its output."""
        self.passed[part], failures = 0, {}
        for case in ElementTree.parse(record).iter("testcase") if record.exists() else ():
            if problems := [*case.iter("failure"), *case.iter("error")]:
                failures[case.get("name")] = problems[0].text or problems[0].get("message")
            elif (skipped := case.find("skipped")) is not None:
                self.left_out[case.get("name")] = skipped.get("message")
            elif case.get("name"):  # the one that was interrupted has none
                self.passed[part] += 1
        if code is None or not (failures or (code == 0 and record.exists())):
            failures[f"{part}, as a whole"] = output
        self.failures |= failures

    def add_nccl_log(self, text):
        """Counts the calls that had more than one rank."""
        self.collectives.update(name for name, ranks in COLLECTIVE.findall(text) if int(ranks) > 1)


def report(machine, findings, seconds):
    tests = ", ".join(f"{number} of `{part}`" for part, number in findings.passed.items())
    calls = ", ".join(f"{number:,} {name}" for name, number in findings.collectives.most_common())
    nccl = f"NCCL's own log shows these calls between ranks: {calls}."
    sections = [
        [f"### make gpu-check: {findings.verdict}"],
        [f"{machine}; {seconds:.0f} s."],
        [f"Tests that passed: {tests or 'none'}."],
        [nccl if calls else "**NCCL was never called between two ranks**, so this is no pass."],
        *_left_out(findings),
        *_speeds(findings.results),
        *_failures(findings.failures),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


def _left_out(findings):
    by_reason = collections.defaultdict(list)
    for name, why in findings.left_out.items():
        by_reason[why].append(f"`{name}`")
    lines = [f"- {', '.join(names)}: {why}." for why, names in by_reason.items()]
    if findings.gpus == 1:
        lines.append(
            "- NCCL's speed, peer-to-peer and shared memory, and any GPU but the first: there is "
            "one GPU, which ranks share over sockets."
        )
    return [["Left out:"], [*lines, "- Links between hosts: the check uses one machine."]]


def _speeds(results):
    if not results:
        return []
    table = [
        f"| Workload | {PLAIN} | {TUNED} | {OURS} | over the faster | data, compute, sync ms | GB "
        "| MFU |",
        "|---|---|---|---|---|---|---|---|",
        *(_row(workload, rounds) for workload, rounds in results.items()),
    ]
    return [["Samples a second under torchrun, on made-up data. Median and range:"], table]


def _row(workload, rounds):
    rates = [
        [each["samples_per_second"] for each in rounds.get(who, [])] for who in (PLAIN, TUNED, OURS)
    ]
    cells = [workload, *(harness.spread(each) if each else "not run" for each in rates)]
    if not all(rates):
        return f"| {' | '.join(cells)} | | | | |"
    *theirs, ours = map(statistics.median, rates)
    last = rounds[OURS][-1]
    cells[0] += f" on {last['workers']}"
    split = ", ".join(f"{last[f'{part}_ms']:.2f}" for part in ("data", "compute", "sync"))
    cells += [f"{ours / max(theirs):.2f}x", split, f"{last.get('peak_memory_gb', 0):.2f}"]
    cells.append(f"{last['mfu']:.1%}" if "mfu" in last else "")
    return f"| {' | '.join(cells)} |"


def _failures(failures):
    by_text = collections.defaultdict(list)  # tests that share a fixture fail alike
    for name, text in failures.items():
        by_text[tuple(line[:200] for line in text.splitlines()[-SHOWN_LINES:])].append(name)
    for lines, (first, *others) in by_text.items():
        yield [f"Failed: `{first}`" + (f" and {len(others)} more" if others else "")]
        yield [f"    {line}" for line in lines]
