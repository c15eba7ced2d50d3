"""Compares a fit with one that a directory holds."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from safetrain.resume import older_formats, start_weights
from safetrain.resume.code import CODE
from safetrain.resume.entries import Difference, Entries, differences, is_same
from safetrain.resume.identity import Description, Identity
from safetrain.resume.position import Position
from safetrain.resume.texts import FILE, TEXT
from safetrain.state.store import kind_and_number

Callback = dict[str, Any]

_WHY_ELSE = ": the code, or a value that it reads, has changed. A value that is drawn at random needs a seed"


class LogChanges(NamedTuple):
    """The names of the logs that are new or computed otherwise, and of those that are gone."""

    new: list[str]
    gone: list[str]


@dataclass(frozen=True)
class Saved:
    """What the manifest of a series' newest checkpoint says about its run."""

    series: str
    path: Path
    run: Description
    """Of format 1 or 2, or from an emergency, it has only some `entries`."""
    at: Position
    finished: bool
    files: list[dict[str, Any]]
    reads: list[dict[str, Any]]
    changed: frozenset[Any]
    """The last keys of the Python values that the fit has changed."""
    is_altered: bool

    @classmethod
    def of(cls, series: str, path: Path, state: Mapping[str, Any]) -> "Saved":
        at = Position.from_stored(state["position"]) if "position" in state else Position(state["step"])
        paths = [each["path"] for changes in state.get("python", {}).values() for each in changes]
        return cls(
            series,
            path,
            state.get("run") or {"entries": older_formats.entries_in(state)},
            at._replace(logs={}),
            bool(state.get("finished")),
            state.get("files", []),
            state.get("reads", []),
            frozenset(key for path in paths for key in path[-1:] if isinstance(key, str)),
            bool(state.get("alterations", {}).get("any")),
        )

    @property
    def number(self) -> int:
        return kind_and_number(self.series)[1]

    @property
    def is_described(self) -> bool:
        return "start" in self.run

    def entries(self) -> Entries:
        """Return all that tells it from the other fits of a sweep."""
        groups = [self.run.get(key, {}) for key in ("entries", "model", "code", "start")]
        groups += [each["entries"] for each in self.run.get("callbacks", ())]
        return {name: each for group in groups for name, each in group.items()}


@dataclass
class Match:
    """How a saved run stands to this one."""

    saved: Saved
    differences: list[Difference] = field(default_factory=list)
    """Each makes it another run."""
    doubts: list[Difference] = field(default_factory=list)
    """Differences in the model's own code. The traces will show whether they matter."""
    unrecorded: list[str] = field(default_factory=list)
    """The callbacks that keep logs or files, and are new or changed."""
    roots: dict[str, str] = field(default_factory=dict)
    """For the saved callbacks that are still there, their present names."""
    keeps_its_start: bool = False
    """Whether this fit begins with weights from the saved one's course, and is that fit all the same."""
    is_underway: bool = False
    comes_after: bool = False
    """Whether it begins with such weights, and is therefore a later fit, if it is another."""
    is_more_patient: bool = False
    has_other_data: bool = False
    """Whether the data or its batching has changed, so that the saved place in it means nothing."""
    has_lost_a_steerer: bool = False

    @property
    def is_same(self) -> bool:
        return not (self.differences or self.doubts)

    def is_finished(self, epochs: int) -> bool:
        """Tell whether taking up the checkpoint would train no more."""
        at = self.saved.at._replace(stopped=self.saved.at.stopped and not self.is_more_patient)
        return at.is_finished(range(epochs))


def compare(saved: Saved, identity: Identity, marks: Collection[str], later_marks: Collection[str]) -> Match:
    """Compare all that shows before the steps are traced.

    Args:
        marks: Those of the weights that the saved run has written to files, which a script may load when it restarts.
        later_marks: Those of a later fit, which was stopped.
    """
    then, now = saved.run, identity.description
    match = Match(saved, is_underway=identity.is_underway(then.get("id")))
    if saved.is_described:
        _compare_starts(match, now, marks, later_marks)
        _compare_the_rest(match, now)
        if identity.reads and not match.differences:
            match.differences = identity.reads.changes(saved.reads, marks if saved.finished else ())
    else:
        match.differences = older_formats.compare(then["entries"], identity.in_older_formats, match.is_underway)
        match.has_other_data = any(
            not each.name.startswith(("model", "loss", "optimizer", "first")) for each in match.differences
        )
    if saved.at.epoch + saved.at.is_in_epoch > now["epochs"]:
        match.differences.append(
            Difference("epochs", f"it was saved {saved.at}, and this run has epochs={now['epochs']}")
        )
    return match


def compare_traces(
    match: Match, saved: Mapping[str, Any], present: Mapping[str, Any], callbacks: Sequence[Callback]
) -> tuple[list[Difference], LogChanges]:
    """Return the differences that the traces show, or leave open for want of comparable ones; and those in the logs."""
    is_comparable = "steps" in saved and saved["made by"] == present["made by"]
    common = [name for name in present["steps"] if is_comparable and name in saved["steps"]]
    found = [
        Difference(
            "step", f"its {name.partition(' on ')[0]} computes something else{'' if match.doubts else _WHY_ELSE}"
        )
        for name in common
        if not is_same(saved["steps"][name], present["steps"][name])
    ]
    if found or not common or common[0] != next(iter(present["steps"])):
        found += match.doubts
    then, now = (
        {key: each for name in common for key, each in side["logs"][name].items()} for side in (saved, present)
    )
    has_changed = bool(found or match.differences)  # and then so has the loss
    new = [key for key in now if key not in then or not (has_changed or is_same(then[key], now[key]))]
    monitored = {text for each in callbacks if each["role"] == "steers" for text in each["texts"]}
    found += [
        Difference(key, f"its `{key}`, which a callback acts on, is different") for key in new if key in monitored
    ]
    return found, LogChanges(new, [key for key in then if key not in now])


def _compare_starts(match: Match, now: Description, marks: Collection[str], later_marks: Collection[str]) -> None:
    then, finished = match.saved.run, match.saved.finished
    weights, first_weights = (each["mark"].partition(" ")[0] for each in (now, then))
    own, later = (
        [each for each in some if each.startswith(weights) and weights != first_weights]
        for some in (marks, later_marks)
    )
    match.is_underway &= bool(own) or not finished or weights == first_weights
    match.comes_after = match.is_underway or bool(own)
    # From a finished fit's file, the same call may as well be the next round of a loop.
    has_advanced = now["start"].get("initial_epoch", 0) > then["start"].get("initial_epoch", 0)
    is_restarted = not finished or (has_advanced and now["epochs"] == then["epochs"])
    match.keeps_its_start = match.is_underway or bool(later) or (bool(own) and is_restarted)
    if not match.keeps_its_start:
        is_seeded = then["draws"] == now["draws"] and now["entries"]["global seed"] != "unset"
        match.differences += differences(then["start"], now["start"])
        match.differences += start_weights.difference(then["weights"], now["weights"], is_seeded=is_seeded)
        return
    # A rate must be the first, or the one that went with these weights. Any other has been set since.
    is_new = all(each == "new" for name, each in now["start"].items() if name.endswith("state"))
    is_set = is_new or (bool(own) and now["mark"] not in own)
    names = [name for name in now["start"] if name.endswith("rate") and is_set]
    given = {name: now["start"].get(name) for name in [*names, *["initial_epoch"] * match.is_underway]}
    match.differences += differences(then["start"], given, in_common=True)


def _compare_the_rest(match: Match, now: Description) -> None:
    then, saved = match.saved.run, match.saved
    paths = {text for file in saved.files for text in file["texts"].values()}

    def between(first: Entries, second: Entries) -> list[Difference]:
        def counts(name: str) -> bool:
            is_a_path = isinstance(first.get(name), str) and first[name] in paths and name.startswith(("`", TEXT))
            has_moved_on = match.is_underway and any(key in name for key in saved.changed)
            return not (is_a_path or has_moved_on or (CODE in name and then["python"] != now["python"]))

        return (
            []
            if first == second
            else differences(*({name: side[name] for name in filter(counts, side)} for side in (first, second)))
        )

    evidence = {name: each[1] for name, each in now["evidence"].items() if _holds(each[0], then, now, name)}
    of_data = between(then["entries"], now["entries"])
    of_data = of_data or differences(
        {name: each[1] for name, each in then["evidence"].items()}, evidence, in_common=True
    )
    match.differences[:0], match.has_other_data = (
        of_data,
        any(each.name not in ("global seed", "model's wiring") for each in of_data),
    )
    # Callbacks may have changed the layers, and loading a model spells its settings otherwise.
    if match.keeps_its_start and (saved.is_altered or not match.is_underway):
        match.doubts = [] if match.is_underway else between(then["code"], now["code"])
    else:
        match.differences[:0] = between(then["model"], now["model"])
        match.doubts = between(then["code"], now["code"])
    for old, new in _paired(then["callbacks"], now["callbacks"]):
        found = between(old["entries"], new["entries"]) if old and new else []
        _compare_callbacks(match, old, new, found, is_seeded=then["draws"] == now["draws"])


def _holds(condition: Any, then: Description, now: Description, name: str) -> bool:
    """Tell whether a piece of evidence was taken under the same condition in both runs."""
    needs_seeds = isinstance(condition, list) and "draws" in condition
    return then["evidence"].get(name, [None])[0] == condition and (not needs_seeds or then["draws"] == now["draws"])


def _paired(
    saved: Sequence[Callback], present: Sequence[Callback]
) -> Iterator[tuple[Callback | None, Callback | None]]:
    """Pair each callback with the saved one that is most like it, whatever has been added or removed around it."""

    def label(callback: Callback) -> str:
        return callback["root"].partition(" #")[0]

    def hooks(callback: Callback) -> list[str]:
        return [name for name in callback["entries"] if name.startswith(CODE)]

    old, new = list(saved), list(present)
    tests: tuple[Callable[[Callback, Callback], bool], ...] = (
        lambda one, other: not differences(one["entries"], other["entries"]),
        lambda one, other: all(
            one["entries"].get(name) == other["entries"].get(name) for name in [*hooks(one), *hooks(other)]
        ),
        lambda one, other: one["role"] == other["role"] and hooks(one)[:1] == hooks(other)[:1],
    )
    for is_alike in tests:
        for each in list(new):
            if twin := next((one for one in old if label(one) == label(each) and is_alike(one, each)), None):
                old.remove(twin)
                new.remove(each)
                yield twin, each
    yield from [*((each, None) for each in old), *((None, each) for each in new)]


def _compare_callbacks(
    match: Match, old: Callback | None, new: Callback | None, found: list[Difference], *, is_seeded: bool
) -> None:
    roles = {each["role"] for each in (old, new) if each}
    label = (old or new or {})["root"].partition(" #")[0]
    is_edited = False
    if old and new:
        patience = [each for each in found if each.name.endswith("'s patience") and old.get("stops early")]
        if patience and float(new["entries"][patience[0].name]) > float(old["entries"][patience[0].name]):
            match.is_more_patient = True
            found.remove(patience[0])
        if not found or roles != {"reports"}:  # what another reporter has counted is nothing to this one
            match.roots[old["root"]] = new["root"]
        # The samples that a recorder shows may be drawn anew in each run. And to validate less changes nothing so far.
        by_chance = [
            each
            for each in found
            if each.name.startswith((TEXT, FILE))
            or (each.name.startswith("`") and not (is_seeded and "this run's" in each.text))
        ]
        is_edited = "records" in roles and label != "validation" and len(found) > len(by_chance)
    else:
        text = f"it had {'no' if new else 'a'} {label}, and this run has {'one' if new else 'none'}"
        found = [Difference(label, text)]
    if "steers" in roles or is_edited:
        match.has_lost_a_steerer |= new is None
        match.differences += [
            each if label in each.text else each._replace(text=f"{each.text} in {label}") for each in found
        ]
    elif found and new and new["role"] == "records":
        match.unrecorded.append(label)
