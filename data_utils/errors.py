class DataError(ValueError):
    """A fault in the user's data or data settings. The message names the cause and the fix."""
