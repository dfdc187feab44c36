"""Where Unix sockets can go, since their paths are short and a TMPDIR may be long."""

import os

MAX_PATH_BYTES = 107
SHORT_FOLDER = "/tmp"


def socket_folder(preferred: str, longest_inside: str) -> str:
    """Returns `preferred` if a socket at that path below it fits, and otherwise /tmp."""
    fits = len(os.fsencode(preferred + longest_inside)) <= MAX_PATH_BYTES
    return preferred if fits else SHORT_FOLDER
