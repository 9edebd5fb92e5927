"""How a job tells its caller what it is doing."""


class Progress:
    """Receives a job's progress, and ignores it. Subclass it to show it. Calls may come from any thread."""

    def start(self, total_bytes: int) -> None:
        """A phase of the work begins. A job may have several, such as converting and then uploading.

        Args:
            total_bytes: How many bytes the phase will go through.
        """

    def advance(self, done_bytes: int) -> None:
        """More of the current phase is done.

        Args:
            done_bytes: How many bytes were done since the last call.
        """

    def notice(self, message: str) -> None:
        """There is something that the user should know now, rather than at the end.

        Args:
            message: One or more sentences. They may quote names from an untrusted checkpoint.
        """
