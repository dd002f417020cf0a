"""Keeping the run that `--overwrite` replaces, until the new one has taken a step."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from dinocli.errors import log
from dinocli.files import PARTIAL_PREFIX, atomic_write
from dinocli.run.folder import RunFolder
from dinocli.run.listeners import Listener, Row


class EarlierRun(Listener):
    """The hidden folder's name tells the next command how far a killed one got."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        # While files move between the two, those in the run's folder are still the earlier run's.
        self._moving, self._aside = folder.path / ".dino-moving", folder.path / ".dino-replaced"
        self._is_waiting = False

    @contextmanager
    def guarded(self) -> Iterator[None]:
        self._put_back()
        try:
            yield
        finally:
            self._put_back()

    def set_aside(self) -> None:
        folder = self._folder
        if not folder.record_file.exists():
            return
        self._moving.mkdir()
        for path in (folder.record_file, folder.recipe):  # copied, so that the folder stays a run's
            if path.exists():
                with atomic_write(self._moving / path.name) as copy:
                    shutil.copyfile(path, copy)
        for path in folder.results():
            target = self._moving / path.relative_to(folder.path)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
        self._moving.rename(self._aside)
        self._is_waiting = True

    def stepped(self, row: Row, seconds_left: float) -> None:
        if self._is_waiting:
            self._is_waiting = False
            shutil.rmtree(self._aside.rename(self._aside.with_name(PARTIAL_PREFIX + "replaced")))

    def _put_back(self) -> None:
        if self._aside.exists():
            for path in self._folder.results():
                path.unlink()
            self._aside.rename(self._moving)
        if not self._moving.exists():
            return
        kept = RunFolder(self._moving)
        if results := kept.results():
            log.warning(f"The new run took no step, so {self._folder.path} keeps the earlier one.")
        for path in (*results, kept.record_file, kept.recipe):
            if path.exists():
                path.replace(self._folder.path / path.relative_to(self._moving))
        shutil.rmtree(self._moving)
