"""Names for DICOM patients that agree between commands, and from which no ID can be read.

A plain hash of an ID can be undone by trying IDs, so the hash is keyed with a secret of this user's.
"""

import hmac
import os
import re
import secrets
from contextlib import suppress
from functools import cache
from pathlib import Path

from dinocli.data.sources.image_set import Column

_NOBODY = re.compile(r"anon(ym(ous|i[sz]ed)?)?|unknown|none|removed|n/?a|0*", re.IGNORECASE)
_GROUP = re.compile(r"patient ([0-9a-f]{8})-[0-9a-f]{16}")
_VERSION_1_GROUP = "the patient of "
_KEY_BYTES = 32


def key_file() -> Path:
    return (
        Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")) / "dinocli" / "patient-key"
    )


@cache
def _key(path: Path) -> bytes:
    """Where none can be stored, it lasts for this command, and `comparable` refuses its files later."""
    key = secrets.token_bytes(_KEY_BYTES)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if not file.tell():  # of two commands that start together, the first to append wins
                file.write(key)
    with suppress(OSError):
        key = path.read_bytes()[:_KEY_BYTES] or key
    return key


def patient_group(patient_id: str, study: str) -> str | None:
    """The study stands in for an ID that is blank, or the same for everyone."""
    subject = study if _NOBODY.fullmatch(patient_id) else patient_id.casefold()
    owner, name = (hmac.digest(_key(key_file()), text.encode(), "sha256").hex() for text in ("", subject))
    return f"patient {owner[:8]}-{name[:16]}" if subject else None


def comparable(first: Column, second: Column) -> bool:
    """Whether a patient who is in both sets has one name in both."""
    keys: list[set[object]] = []
    for side, groups in enumerate((first, second)):
        keys.append({match[1] for name in groups.names if (match := _GROUP.fullmatch(name))})
        if any(name.startswith(_VERSION_1_GROUP) for name in groups.names):
            keys[-1].add(side)
    return not all(keys) or len(keys[0] | keys[1]) == 1
