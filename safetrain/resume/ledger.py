"""One run's use of a checkpoint directory: which series its fits have taken, and which is the next one's."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetrain.distribute.workers import Workers
from safetrain.fingerprints.values import checksum
from safetrain.introspection.generators import get_state, global_generators
from safetrain.messages import tell
from safetrain.resume import choice, refusals
from safetrain.resume.choice import Choice, Situation
from safetrain.resume.comparison import Match, Saved, compare
from safetrain.resume.entries import Difference
from safetrain.resume.growth import Growth
from safetrain.resume.identity import Description, Identity
from safetrain.resume.series import CheckpointOptions, Series
from safetrain.state import archive, store
from safetrain.state.archive import MALFORMED
from safetrain.state.entries import Damaged
from safetrain.state.locks import DirectoryLock
from safetrain.state.record import RunRecord
from safetrain.state.store import FIT, Store

_MOST_MARKS, _MOST_MARKED_SERIES = 32, 16
_ENDED_A_FIT = "_safetrain_series"
_covered = threading.local()


def is_covered() -> bool:
    """Tell whether this thread is inside a saved fit or loop. A fit in there doesn't recur when that is restored."""
    return bool(getattr(_covered, "depth", 0))


class Ledger:
    """The fits and loops of one run in one directory. A run is a trainer's life, or with `is_a_script` a patch's."""

    def __init__(self, options: CheckpointOptions, *, is_a_script: bool = False) -> None:
        self.options, self._is_a_script = options, is_a_script
        self.count = 0
        """How many fits and loops have ended."""
        self._turn, self._pid = threading.RLock(), os.getpid()
        self._lock: DirectoryLock | None = None
        self._open = 0
        self._saved: dict[str, Saved] = {}
        self._taken: set[str] = set()
        self._last: str | None = None
        self._unsaved_since = 0
        self.has_trained = False
        """Whether this run has trained. From then on it is too late to refuse a fit."""
        self._has_failed = self._has_explained = self._has_begun = False
        self._interrupted: str | None = None
        self._record, self._had_ended, self._draws = RunRecord(), True, 0
        self._is_the_first_run = False
        self._growth = Growth()

    @property
    def _directory(self) -> Path:
        assert self.options.directory is not None
        return self.options.directory

    @contextlib.contextmanager
    def turn(self, workers: Workers, kind: str = FIT) -> Iterator["Turn"]:
        """Lock the directory for the length of one fit or loop."""
        turn = Turn(self, workers, kind)
        with self.locked(workers.is_chief) if self.options.directory else contextlib.nullcontext():
            _covered.depth = getattr(_covered, "depth", 0) + (covers := self.options.directory is not None)
            try:
                yield turn
            except BaseException as error:
                self._end(turn, error)
                raise
            else:
                self._end(turn, None)
            finally:
                _covered.depth -= covers

    def expects_a_fit(self) -> bool:
        """Tell whether an earlier run saved a fit at this point of the script."""
        with self._turn:
            return any(self._is_here(each) for name, each in self._saved.items() if name not in self._taken)

    def pass_over(self) -> None:
        """Count a fit that isn't saved."""
        with self._turn:
            self.count, self._unsaved_since, self.has_trained = self.count + 1, self._unsaved_since + 1, True

    def close(self) -> None:
        """Note that the script has come to its end, unless it is ending in an error."""
        atexit.unregister(self.close)
        is_failing = sys.exc_info()[1] is not None or hasattr(sys, "last_value") or self._has_failed
        if self._record.used and not is_failing and os.getpid() == self._pid:
            self._record.ended = True
            self._write_record()

    # What a `Turn` asks

    def find(self, identity: Identity, kind: str, workers: Workers) -> Series:
        """Return a fit's series, or raise CheckpointError if the fit is an edit of a saved one. It is a collective."""
        with self._turn:
            if not self._has_begun:
                self._begin()
            identity.description |= {"draws": self._draws, "place": self._place() if _is_main() else None}
            order = workers.exchange(self._decide(identity, kind) if workers.is_chief else None)[0]
            if order["refusal"]:
                raise refusals.error(order["refusal"])
            series = self._open_series(identity, order["name"], order["action"] == "resume")
            self._taken.add(series.name)
            if workers.is_chief:
                self._note_interruption(series.name)
            return series

    def refusal(self, series: Series, found: list[Difference], *, can_go_on: bool) -> Exception:
        """Return the error for a checkpoint that the traces have shown to be another run's."""
        assert series.resuming is not None
        return refusals.error(self._refusal_text(series.name, series.resuming.path, found, can_go_on=can_go_on))

    def note_used(self, name: str, mark: str | None = None, *, has_trained: bool = False) -> None:
        """Record that a series has been restored or saved; with `mark`, that such weights are in a file."""
        with self._turn:
            record, self.has_trained = self._record, self.has_trained or has_trained
            record.used = [*(each for each in record.used if each != name), name]
            record.ended = not self._is_a_script
            record.left = [each for each in record.left if each != name or not has_trained]
            self.note_mark(name, mark)

    def note_mark(self, name: str, mark: str | None) -> None:
        with self._turn:
            marks = self._record.marks
            if mark and mark not in marks.get(name, ()):
                marks[name] = [*marks.pop(name, []), mark][-_MOST_MARKS:]
                self._record.marks = dict(list(marks.items())[-_MOST_MARKED_SERIES:])
            self._write_record()

    # Finding a fit

    def _begin(self) -> None:
        self._has_begun, record = True, RunRecord.read(self._directory)
        self._record, self._had_ended = RunRecord([], record.ended, record.left, record.marks), record.ended
        self._is_the_first_run = not record.used
        # If these are the same in two runs, the program has seeded them.
        self._draws = checksum([get_state(each) for each in global_generators().values()]) or 0
        if self._is_a_script:
            atexit.register(self.close)

    def _decide(self, identity: Identity, kind: str) -> dict[str, Any]:
        names = self._read_directory()
        saved = [each for each in self._saved.values() if store.kind_and_number(each.series)[0] == kind]
        matches = [self._compare(each, identity) for each in saved if each.series not in self._taken]
        has_stopped_in_a_fit = not all(each.finished for each in saved)
        is_cut_off = not (self._had_ended or has_stopped_in_a_fit)
        situation = Situation(self._is_here, saved, self.has_trained, is_cut_off, self.options.resume == "anyway")
        chosen = choice.choose(identity, matches, situation)
        if not self.options.resume:
            chosen, names = self._make_way(chosen), self._read_directory()
        name, refusal = chosen.match.saved.series if chosen.match else self._new_name(kind, names), None
        if chosen.action == "refuse" and (match := chosen.match):
            found, can_go_on = [*match.differences, *match.doubts], choice.fits(match, identity.description)
            refusal = self._refusal_text(name, match.saved.path, found, can_go_on=can_go_on)
        elif chosen.why and not self._has_explained:
            self._has_explained = True
            tell(f"this {kind} begins anew: {chosen.why}.")
        return {"action": chosen.action, "name": name, "refusal": refusal}

    def _new_name(self, kind: str, present: list[str]) -> str:
        """Name a new series after its number in the run, if that is free."""
        number = 1 + (self.count if kind == FIT else sum(name.startswith(kind) for name in self._taken))
        name, used = store.series_name(kind, number), {*present, *self._taken}
        if name not in used:
            return name
        if name not in self._saved and name not in self._taken:
            Store(self._directory, name).latest(needed=bool(self.options.resume))  # all its files are damaged
        return store.series_name(
            kind, 1 + max(store.kind_and_number(each)[1] for each in used if each.startswith(kind))
        )

    def _make_way(self, chosen: Choice) -> Choice:
        """Under `resume=False`, have a fit replace its own checkpoints. Another run's are moved aside."""
        if chosen.match and chosen.match.is_same:
            return Choice("begin", chosen.match)
        if not self._taken and (folder := store.set_aside(self._directory)):
            self._record = RunRecord()
            tell(f"the directory's earlier run has been moved to {folder}")
        return Choice("begin")

    def _open_series(self, identity: Identity, name: str, resumes: bool) -> Series:
        own, now = Store(self._directory, name), identity.description
        found = own.latest(needed=resumes)
        if not (resumes and found):
            return Series(name, own, run={**now, "id": os.urandom(8).hex()}, replaces=True)
        match = self._compare(saved := Saved.of(name, found.path, found.state), identity)
        run = {**now, **{key: saved.run[key] for key in _unseen_now(match) if key in saved.run}}
        run["id"] = saved.run.get("id") or os.urandom(8).hex()
        is_unchanged = match.is_same and not match.is_underway and saved.run.get("epochs") == now["epochs"]
        return Series(name, own, found, match, run, was_left=is_unchanged and name in self._record.left)

    def _compare(self, saved: Saved, identity: Identity) -> Match:
        # A script that loads its newest file may come to its first fit with the weights of a later one.
        later = [name for name, each in self._saved.items() if each.number > saved.number and not each.finished]
        marks = {mark for name in later for mark in self._record.marks.get(name, ())}
        return compare(saved, identity, self._record.marks.get(saved.series, ()), marks)

    def _read_directory(self) -> list[str]:
        """Bring `_saved` up to date, and return the names of all series."""
        series = store.series_in(self._directory)
        self._saved = {name: each for name, each in self._saved.items() if name in series}
        for name, paths in series.items():
            if name not in self._taken and (name not in self._saved or self._saved[name].path != paths[-1]):
                self._saved.pop(name, None)
                if saved := next(filter(None, (_summary(name, path) for path in reversed(paths))), None):
                    self._saved[name] = saved
        return list(series)

    def _place(self) -> list[Any]:
        """Name this point of the script: the last series that it took, and how many unsaved fits it has made since."""
        return [self._last, self._unsaved_since]

    def _is_here(self, saved: Saved) -> bool:
        return _is_main() and (
            saved.run["place"] == self._place() if saved.is_described else saved.number == self.count + 1
        )

    def _refusal_text(self, name: str, path: Path, found: list[Difference], *, can_go_on: bool) -> str:
        if self._record.used:  # so that `load_weights` gives what the user has come for
            self.note_used(name)
        return refusals.message(path, found, can_go_on=can_go_on, given_as=self.options.given_as)

    # Ending one

    def _end(self, turn: "Turn", error: BaseException | None) -> None:
        with self._turn:
            name = turn.series.name
            self._has_failed = error is not None and not turn.is_over
            if turn.series.store is None:
                self.count += error is None
            elif error is None or turn.is_over:
                self._move_past(name)
                if turn.is_chief and name.startswith(FIT):
                    self._growth.note(turn.series, has_grown=turn.has_saved)
            else:  # the next call may resume it
                self._taken.discard(name)
                if turn.was_stopped and isinstance(error, KeyboardInterrupt):
                    self._interrupted = vars(error)[_ENDED_A_FIT] = name

    def _move_past(self, name: str) -> None:
        self.count += 1
        self._taken.add(name)
        if _is_main():
            self._last, self._unsaved_since = name, 0

    def _note_interruption(self, name: str) -> None:
        """If the script has caught the Ctrl-C that ended another fit, make that a part of the run."""
        ended, self._interrupted = self._interrupted, None
        was_caught = getattr(getattr(sys, "last_value", None), _ENDED_A_FIT, None) != ended
        if ended and ended != name and was_caught:
            self._record.left.append(ended)
            self._taken.add(ended)
            self.count += 1
            self._write_record()

    def _write_record(self) -> None:
        # A file's mark must be there before the first checkpoint is, but an earlier run's record stands until then.
        if self._record.used or (self._is_the_first_run and self._record.marks):
            self._record.write(self._directory)

    @contextlib.contextmanager
    def locked(self, is_needed: bool = True) -> Iterator[None]:
        """Hold the directory's lock, which the fits of this run's threads share."""
        with self._turn:
            if is_needed and not self._open:
                self._lock = DirectoryLock.acquire(self._directory, shared_here=False)
            self._open += 1
        try:
            yield
        finally:
            with self._turn:
                self._open -= 1
                if self._lock and not self._open:
                    self._lock.release()


class Turn:
    """One fit's or loop's time in the directory."""

    def __init__(self, ledger: Ledger, workers: Workers, kind: str) -> None:
        self.options, self.is_chief = ledger.options, workers.is_chief
        self.series = Series(store.series_name(kind, ledger.count + 1))
        self.description: Description | None = None
        self.has_saved = False
        self.was_stopped = False
        """Whether a signal has ended it, after a save."""
        self.is_over = False
        """Whether the script is done with it, although it ends in an exception."""
        self._ledger, self._workers, self._kind = ledger, workers, kind

    @property
    def own_directory(self) -> Path | None:
        """The directory, if this process is the one that writes there."""
        return self.options.directory if self.is_chief else None

    def find(self, identity: Identity) -> Series:
        self.description = identity.description
        self.series = self._ledger.find(identity, self._kind, self._workers)
        return self.series

    def refusal(self, found: list[Difference], *, can_go_on: bool = True) -> Exception:
        return self._ledger.refusal(self.series, found, can_go_on=can_go_on)

    def note_restored(self) -> None:
        if self.is_chief:
            self._ledger.note_used(self.series.name)

    def note_training(self) -> None:
        self._ledger.has_trained = True

    def note_saved(self, mark: str) -> None:
        self.has_saved = True
        if self.is_chief:
            self._ledger.note_used(self.series.name, mark, has_trained=True)

    def note_written(self, mark: str) -> None:
        """Record the mark of what a hook writes: of weights that the script may load, or of a file that was read."""
        self._ledger.note_mark(self.series.name, mark)


def _unseen_now(match: Match) -> list[str]:
    """Name the parts of a description that only the first run could see, and that new checkpoints so take over."""
    is_the_same_fit = not match.differences
    start = ["start", "weights", "mark", "draws", "follows"] * (is_the_same_fit or match.keeps_its_start)
    model = ["model", "code"] * (is_the_same_fit and match.keeps_its_start)
    return [*start, *model, *["entries", "evidence", "callbacks"] * (is_the_same_fit and match.is_underway)]


def _summary(series: str, path: Path) -> Saved | None:
    with contextlib.suppress(Damaged, *MALFORMED):
        return Saved.of(series, path, archive.manifest_of(path)["state"])
    return None


def _is_main() -> bool:
    """Tell whether this is the main thread. The fits of others come in no certain order."""
    return threading.current_thread() is threading.main_thread()
