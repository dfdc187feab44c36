"""What a run folder keeps about each tracker, so that a resume finds the tracked run again.

A link has the run's `name`, an `id` of our own, how the last report `ended`, and what the client
adds.
"""

import json
import secrets

from ray_ddp.store.folder import Folder
from ray_ddp.store.run import Document, write_json

LINKS = "trackers"  # a folder with one file for each tracker


def read_link(folder: Folder, tracker: str, name: str) -> Document:
    """Is empty if absent or damaged, or if the folder is a copy of a run with another name."""
    try:
        link = dict(json.loads(folder.read(f"{LINKS}/{tracker}.json") or b"{}"))
    except (ValueError, TypeError):
        return {}
    return link if link.get("name") == name and "id" in link else {}


def write_link(folder: Folder, tracker: str, link: Document) -> None:
    write_json(folder, f"{LINKS}/{tracker}.json", link)


def open_link(folder: Folder, tracker: str, name: str) -> Document:
    """Returns the link, or a new one. It is stored first: rank 0 may die before any reply."""
    link = read_link(folder, tracker, name) or {"name": name, "id": secrets.token_hex(8)}
    link["ended"] = None
    write_link(folder, tracker, link)
    return link
