"""Reading and setting what a running function holds."""

import itertools
import re
import sys

from ray_ddp.script import frames
from ray_ddp.script.bytecode import flow_of

LIMIT = 3


def visiting(visit, count=3):
    for number in range(count):
        visit(number, sys._getframe(1))
        yield number


def test_only_what_will_be_read_is_live():
    seen = []

    def visit(_, frame):
        seen.append({re.split("[.:]", name)[-1] for name in frames.live_variables([frame])})

    def loop(carried, unused, later, on_error, by_closure):
        peek = lambda: by_closure + batch  # noqa: E731
        for batch in visiting(visit):
            scratch = [batch * each for each in range(LIMIT)]
            try:
                carried = last = carried + sum(scratch)
            except ValueError:
                carried = on_error
        return later, last, peek

    loop(0, 1, 2, 3, 4)
    always = {"carried", "later", "on_error", "by_closure", "peek", "LIMIT", "visiting", "visit"}
    assert seen == [always, always | {"last"}, always | {"last"}]


def test_variables_are_set_also_if_they_are_unbound_or_in_a_closure():
    def loop():
        total, shared = 0, 1
        for number in visiting(visit, 1):
            total += number
        if total < 0:
            unbound = 0
        return total, (lambda: shared)(), unbound

    def visit(_, frame):
        values = {"total": 5, "shared": 6, "unbound": 7}
        frames.assign([frame], {f"{loop.__qualname__}.{k}": v for k, v in values.items()})

    assert loop() == (5, 6, 7)


def test_enumerate_goes_on_from_another_count_also_through_a_generator():
    def items():
        (counter,) = frames.wrappers_of(frames.consumers())
        assert frames.count_of(counter) == 1
        frames.set_count(counter, 10)
        yield from "ab"

    found = []
    for pair in enumerate((each for each in items()), 1):
        found.append(pair)
    assert found == [(10, "a"), (11, "b")]


def test_other_wrappers_are_found():
    def items():
        yield [type(each) for each in frames.wrappers_of(frames.consumers())]

    for (kinds,) in zip(itertools.islice(items(), 1), strict=True):
        assert kinds == [itertools.islice, zip]


def test_a_loop_is_told_from_the_code_after_it():
    heads, frame = [], sys._getframe()
    flow = flow_of(frame.f_code)
    for _ in range(2):
        for number in visiting(lambda _, own: heads.append(own.f_lasti)):
            assert flow.is_loop(heads[0]) and flow.is_within(heads[0], frame.f_lasti)
            if number:
                break
        assert not flow.is_within(heads[0], frame.f_lasti)
