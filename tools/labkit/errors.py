"""What can go wrong in the lab, apart from an OSError on the machine itself."""


class LabError(Exception):
    """The message names the cause."""


class MachineDied(LabError):
    """The guest crashed or lost power."""


class TimedOut(LabError):
    """Something that was waited for did not happen."""


class CommandFailed(LabError):
    """A command that had to succeed did not."""
