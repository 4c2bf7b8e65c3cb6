class InexpressibleError(Exception):
    """llama.cpp would run the model wrongly, whoever wrote the file. The message says what it lacks."""


class UnknownError(Exception):
    """llama.cpp may well run the model, but only its own converter knows how to write it."""
