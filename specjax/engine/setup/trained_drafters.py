"""Where `specjax train` notes the drafters that it has made, so that `auto` can find them by the target's weights."""

import contextlib
import json
import os
from pathlib import Path

from specjax.atomic import write_atomically
from specjax.checkpoint.fingerprint import fingerprint, settings_of
from specjax.checkpoint.folder import Checkpoint, open_checkpoint
from specjax.checksums import digest
from specjax.errors import CheckpointError
from specjax.paths import expand

_VERSION = 1


def note_trained(target: Checkpoint, folder: Path, tokens_per_round: float | None) -> None:
    record = {
        "version": _VERSION,
        "folder": str(folder),
        "target": fingerprint(target),
        "drafter": fingerprint(open_checkpoint(folder)),
        "tokens_per_round": tokens_per_round or 0,
    }
    write_atomically(_notes_on(target) / f"{digest([str(folder)])}.json", json.dumps(record).encode())


def trained_for(target: Checkpoint) -> list[Path]:
    """The best first, and of equals the latest. A folder that is gone, or holds something else by now, is left out."""
    paths = list(_notes_on(target).glob("*.json"))
    weights = fingerprint(target) if paths else None
    found = []
    for path in paths:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, CheckpointError):
            record = json.loads(path.read_bytes())
            folder = Path(record["folder"])
            is_ours = record["version"] == _VERSION and record["target"] == weights
            if is_ours and record["drafter"] == fingerprint(open_checkpoint(folder)):
                found.append((float(record["tokens_per_round"]), path.stat().st_mtime, folder))
    return [folder for *_, folder in sorted(found, reverse=True)]


def _notes_on(target: Checkpoint) -> Path:
    """They are filed by the target's settings, so that no weights are read for a model that has none."""
    home = expand(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
    return home / "specjax" / "drafters" / digest([settings_of(target)])
