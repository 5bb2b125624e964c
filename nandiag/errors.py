"""The errors that end a command without a verdict."""


class UsageError(Exception):
    """Wrong usage, config, file or device. The message names the cause and the way out."""

    exit_code = 2


class OwnBug(Exception):
    """nandiag failed in the script's process. The message is the traceback."""

    exit_code = 5
