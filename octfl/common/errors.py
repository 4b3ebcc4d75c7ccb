"""The errors that octfl reports to people. Each message names the cause and the remedy."""


class OctflError(Exception):
    """Base of every error that is shown without a traceback."""


class InputError(OctflError):
    """Bad usage, settings or data. The command exits with status 2."""


class RunError(OctflError):
    """A run or a check failed. The command exits with status 1."""
