"""Defines `Stoppable`, which flags a search result as unfinished after a timeout or an interrupt."""

STOP_DESCRIPTIONS = {"timeout": "its timeout", "interrupt": "an interrupt"}


class Stoppable:
    """A mixin for a result whose dataclass has the field `stop_reason`: `"timeout"`, `"interrupt"` or None."""

    stop_reason: str | None

    @property
    def is_finished(self) -> bool:
        """False if a timeout or an interrupt stopped the call that returned this result."""
        return self.stop_reason is None

    def _mark_findings(self, findings: list[str]) -> list[str]:
        """Return `findings`, with an "UNFINISHED" prefix on the first entry if `stop_reason` is not None."""
        if self.stop_reason is None:
            return findings
        description = STOP_DESCRIPTIONS.get(self.stop_reason, self.stop_reason)
        return [f"UNFINISHED: the search was stopped by {description}. {findings[0]}", *findings[1:]]
