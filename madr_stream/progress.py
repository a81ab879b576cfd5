"""How a long job reports on itself."""


class Monitor:
    """Hears of progress, and ignores it. `rows_done` may be called from any thread."""

    def begin(self, n_rows: int) -> None:
        """Passes over this many rows are about to start."""

    def rows_done(self, count: int) -> None:
        """Every pass reports all its rows, so a count of `n_rows` ends one."""

    def pass_done(self, passes: int, gap: float | None) -> None:
        pass

    def close(self) -> None:
        pass
