"""What a function's bytecode tells of its loops: which variables it will still read, and where."""

import bisect
import dis
import functools
import re
from types import CodeType

ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
ACCESS = re.compile(r"(LOAD|STORE|DELETE)_(?:FAST|NAME|DEREF|CLOSURE)")
COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


class Flow:
    """The paths through one piece of code. An `offset` is a frame's `f_lasti`."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self._steps = steps = list(bytecode)
        self._offsets = [step.offset for step in steps]
        self._next: list[set[int]] = []
        # An error ends a `with` block's function, or all that the block sets would seem unsure.
        ends = ENDS if "suppress" in code.co_names else (*ENDS, "WITH_EXCEPT_START")
        for number, step in enumerate(steps):
            is_jump = step.opcode in (*dis.hasjrel, *dis.hasjabs)
            goes_on = step.opname not in ends and not re.match("JUMP_(FOR|BACK)WARD", step.opname)
            following = {number + 1} if goes_on and number + 1 < len(steps) else set()
            self._next.append(following | ({self._at(step.argval)} if is_jump else set()))
        for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
            for number in range(self._at(entry.start), self._at(entry.end - 1) + 1):
                self._next[number].add(self._at(entry.target))
        self._live = self._liveness()
        # An inner function may read these at any time. A loop's own variables are set before that.
        self._captured = _read_inside(code) - self._loop_variables()

    def live(self, offset: int) -> set[str]:
        """Returns the variables that may be read, from there on, before they are set again."""
        return self._captured.union(*(self._live[n] for n in self._next[self._at(offset)]))

    def is_loop(self, offset: int) -> bool:
        """Tells whether a `for` or a `yield from` takes its next item there."""
        return self._steps[self._at(offset)].opname in ("FOR_ITER", "SEND")

    def is_within(self, loop: int, offset: int) -> bool:
        """Tells whether the code can come from the offset to that loop's next item."""
        head, waiting, seen = self._at(loop), [self._at(offset)], set[int]()
        entrance = max(n for n in range(head) if self._steps[n].opname.startswith("GET_"))
        while waiting:
            if (number := waiting.pop()) == head:
                return True
            if number != entrance and number not in seen:
                seen.add(number)
                waiting += self._next[number]
        return False

    def _at(self, offset: int) -> int:
        return bisect.bisect_right(self._offsets, offset) - 1

    def _liveness(self) -> list[set[str]]:
        live: list[set[str]] = [set() for _ in self._steps]
        accesses, has_changed = list(map(_accesses, self._steps)), True
        while has_changed:
            has_changed = False
            for number in reversed(range(len(live))):
                names = set[str]().union(*(live[n] for n in self._next[number]))
                for verb, name in reversed(accesses[number]):
                    (names.discard if verb == "STORE" else names.add)(name)
                has_changed |= names != live[number]
                live[number] = names
        return live

    def _loop_variables(self) -> set[str]:
        names, is_unpacking = set[str](), False
        for step in self._steps:
            if is_unpacking:
                names.update(name for verb, name in _accesses(step) if verb == "STORE")
            goes_on = is_unpacking and step.opname.startswith(("STORE_", "UNPACK_", "EXTENDED_"))
            is_unpacking = step.opname == "FOR_ITER" or goes_on
        return names


@functools.lru_cache(1024)
def flow_of(code: CodeType) -> Flow:
    return Flow(code)


@functools.lru_cache(1024)
def globals_of(code: CodeType) -> frozenset[str]:
    """Returns the globals that a function, or any function inside the code, names."""
    steps = dis.get_instructions(code)
    own = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    return frozenset(own.union(*map(globals_of, _inner(code))))


def _accesses(step: dis.Instruction) -> list[tuple[str, str]]:
    if step.opname == "LOAD_CONST" and isinstance(step.argval, CodeType):
        return [("LOAD", name) for name in globals_of(step.argval)]
    if not (verbs := ACCESS.findall(step.opname)):
        return []
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return list(zip(verbs, names, strict=True))


def _inner(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]


def _read_inside(code: CodeType) -> set[str]:
    lasting = [each for each in _inner(code) if each.co_name not in COMPREHENSIONS]
    names = (name for each in lasting for name in (*each.co_freevars, *globals_of(each)))
    return {*names, *code.co_freevars}
