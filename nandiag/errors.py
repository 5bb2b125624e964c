"""The one error that is the user's to fix."""


class UsageError(Exception):
    """Wrong usage, config, file or device. The message names the cause and the way out."""

    exit_code = 2
