class UserError(ValueError):
    """A fault that the user can mend. The message names the cause and the fix."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
