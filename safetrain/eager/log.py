"""The record of which models and optimizers ran as traces, and why the others didn't, for the page of a run."""

from dataclasses import dataclass

_MOST_ROWS = 200


@dataclass
class Row:
    """What became of the eager calls of the models, or the optimizers, of one name."""

    calls: int = 0
    traced: int = 0
    reason: str = "is called too seldom with the same shapes and settings"
    """Why a call last stayed eager, as words that follow "it"."""


rows: dict[str, Row] = {}


def row_of(name: str) -> Row:
    return rows.setdefault(name if name in rows or len(rows) < _MOST_ROWS else "(more models)", Row())
