"""Chooses among a directory's series: the one that is this fit's own, the one that it is an edit of, or none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from safetrain.resume import start_weights
from safetrain.resume.comparison import Match, Saved
from safetrain.resume.entries import in_words, is_same
from safetrain.resume.identity import Identity


class Choice(NamedTuple):
    """What to do about a fit."""

    action: Literal["resume", "refuse", "begin"]
    match: Match | None = None
    why: str = ""
    """Why it begins anew, where the user might expect otherwise."""


@dataclass(frozen=True)
class Situation:
    """What the directory and the present run show, beside the fit itself."""

    is_here: Callable[[Saved], bool]
    """Tells whether a series was made at the point of the script at which this fit is."""
    saved: Sequence[Saved]
    """All the directory's series of this kind, taken or not."""
    has_trained: bool
    was_cut_off: bool
    """Whether the last run was killed between two fits, so that its script may now skip those that are done."""
    anyway: bool


def choose(identity: Identity, matches: Sequence[Match], at: Situation) -> Choice:
    """Choose among the series that no earlier fit of this run has taken."""
    now, stale = identity.description, ""
    # A checkpoint that says little about its run is known by its place alone.
    matches = [each for each in matches if each.saved.is_described or (at.is_here(each.saved) and not at.has_trained)]
    for match in sorted((each for each in matches if each.is_same), key=lambda each: _distance(each, now, at)):
        if at.anyway or not (why := _why_not_handed_back(match, identity)):
            return Choice("resume", match)
        stale = stale or why
    if stale or not (here := [each for each in matches if at.is_here(each.saved)]):
        return Choice("begin", why=stale)
    there = min(here, key=lambda each: (_size(each), -each.saved.number))
    nearest = min(matches, key=lambda each: (_size(each), each is not there))
    why = f"it isn't the run of {there.saved.path.name}, as {in_words([*there.differences, *there.doubts], 1)}"
    if any(each.comes_after for each in matches):
        nearest = min((each for each in matches if each.comes_after), key=_size)
        if nearest.is_underway:
            return Choice("begin")
        if not nearest.keeps_its_start:
            return Choice("begin", why=f"it starts from the weights that {nearest.saved.series} has finished with")
    elif at.anyway:
        has_moved_on = (
            at.has_trained and now["follows"] and any(each.name == start_weights.NAME for each in nearest.differences)
        )
        if has_moved_on or (not fits(nearest, now) and _is_of_a_sweep(there, at)):
            return Choice("begin", why=why)
    elif there.saved.finished and (at.was_cut_off or _is_of_a_sweep(nearest, at)):
        return Choice("begin", why=why)
    if not nearest.differences or (at.anyway and fits(nearest, now)):
        return (
            Choice("resume", nearest)
            if at.anyway or not _why_not_handed_back(nearest, identity)
            else Choice("begin", why=why)
        )
    return Choice("begin", why=why) if at.has_trained else Choice("refuse", nearest)


def fits(match: Match, now: dict[str, Any]) -> bool:
    """Tell whether the saved weights fit the model, as far as shows before it is built."""
    saved, present = match.saved.run.get("weights"), now["weights"]
    return not (saved and present) or match.keeps_its_start or start_weights.are_of_one_model(saved, present)


def _distance(match: Match, now: dict[str, Any], at: Situation) -> tuple[Any, ...]:
    """Rank the series that are all alike, as an ensemble's are."""
    then = match.saved.run
    has_its_weights = [each["checksum"] for each in then.get("weights", ())] == [
        each["checksum"] for each in now["weights"]
    ]
    return (
        not match.is_underway,
        bool(match.unrecorded) and not at.anyway,
        then.get("epochs") != now["epochs"] and not at.is_here(match.saved),
        not has_its_weights,
        not at.is_here(match.saved),
        then.get("epochs") != now["epochs"],
        -match.saved.at.steps if at.anyway else 0,
        match.saved.number,
    )


def _size(match: Match) -> tuple[int, bool]:
    return len(match.differences), bool(match.doubts)


def _why_not_handed_back(match: Match, identity: Identity) -> str:
    if not match.is_finished(identity.description["epochs"]):
        return ""
    if identity.doubt:
        return identity.doubt
    if match.unrecorded:
        return f"its {match.unrecorded[0]} is new or has changed, and has seen nothing of the finished one"
    return (
        f"{lost} is gone or has changed, and can't be put back"
        if (lost := identity.lost_file(match.saved.path, match.saved.files))
        else ""
    )


def _is_of_a_sweep(match: Match, at: Situation) -> bool:
    """Tell whether a fit differs from a saved one in something in which the saved ones differ among themselves."""
    if match.saved.run.get("follows"):
        return False
    own = match.saved.entries()
    others = [each.entries() for each in at.saved if each.series != match.saved.series and not each.run.get("follows")]
    names = [each.name for each in (*match.differences, *match.doubts)]
    return any(not is_same(own.get(name), other.get(name)) for name in names for other in others)
