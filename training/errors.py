from data_utils.errors import safe_line


class UserError(ValueError):
    """A fault that the user can mend. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(safe_line(message))


class ChangedRunError(UserError):
    """--resume was given other settings or inputs than the run had."""


class RewardError(UserError):
    """An answer could not be scored."""


class ServerError(UserError):
    """The server that samples has failed, or does not suit the run."""


class SaveError(UserError):
    """A trained model could not be written."""


class RankLostError(RuntimeError):
    """Another rank's process has ended in the middle of a run."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after a checkpoint."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def other_format(stored: object, version: object, readable: int) -> UserError:
    """The refusal of a file from a newer release."""
    return UserError(f"{stored} has format version {version}; this release reads {readable}. Upgrade d3-rlhf.")


def see(topic: str) -> str:
    """A sentence that points to a heading of the tuning page."""
    return f"See docs/tuning.md#{topic}."


def first_line(error: BaseException) -> str:
    """Of a library's error, for quoting in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
