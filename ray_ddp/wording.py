"""Pieces of English that several messages share."""


def count(number: int, noun: str) -> str:
    """Returns "1 step", "2 steps" or "2 batches"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}es" if noun.endswith("batch") else f"{number:,} {noun}s"
