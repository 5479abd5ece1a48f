"""The result of one check."""

from dataclasses import dataclass

from hurdlemix.diagnostics.score_tests import Statistic


@dataclass(frozen=True)
class CheckResult:
    """One row of the table of checks.

    Attributes:
        alternative: The alternative hypothesis, as a phrase that follows "No clear sign of".
        diagnosis: The sentence shown if the check is flagged.
        advice: The model change to suggest if the check is flagged.
    """

    check: str
    part: str
    statistic: Statistic
    alternative: str
    diagnosis: str
    advice: str
    variable: str = ""
    scope: str = "group"

    def format_message(self, is_flagged: bool) -> str:
        """Return the text of the table's `message` column."""
        return f"{self.diagnosis} {self.advice}".strip() if is_flagged else f"No clear sign of {self.alternative}."
