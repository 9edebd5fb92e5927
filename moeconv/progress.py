"""How a job tells its caller what it is doing."""


class Progress:
    """Ignores everything. Subclass it to show a job's progress; calls may come from any thread."""

    def start(self, total_bytes: int) -> None:
        """The work begins, and will read this many bytes."""

    def advance(self, done_bytes: int) -> None:
        """This many more bytes are done."""

    def notice(self, message: str) -> None:
        """Something that the user should know now, not at the end."""
