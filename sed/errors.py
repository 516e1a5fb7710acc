"""The errors for what a user can put right."""


class InputError(Exception):
    """Its message is one line that names the input and the cause."""


class NoUsableAudio(InputError):
    """Of several files, not one could be read."""
