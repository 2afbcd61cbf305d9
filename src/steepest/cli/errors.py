"""The one error that the command line shows without a traceback."""


class InputError(ValueError):
    """Something that the user gave cannot be used. The message is one line, and names the cause."""
