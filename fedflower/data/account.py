"""What a reader took for what, and what it left out."""

from collections import Counter
from dataclasses import dataclass, field

UNREADABLE = "unreadable or without a label"
COPY, SAME_GROUP = "a copy of a training image", "in a group that has training images"
COMPANION = "a mask or another companion of a picture"


@dataclass
class Account:
    rows: int = 0
    """Counted where they are read, so that a row which vanishes later shows."""
    taken: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    reasons: Counter[str] = field(default_factory=Counter)

    def take(self, role: str, what: str) -> None:
        self.taken[role] = f"{self.taken[role]}; {what}" if self.taken.get(role, what) != what else what

    def leave_out(self, row: str, reason: str) -> None:
        self.passed_over.append(f"{row}: {reason}")
        self.reasons[reason] += 1
