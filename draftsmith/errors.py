"""The one error that a user's mistake raises, and how other errors are quoted in it."""


class DraftsmithError(Exception):
    """A mistake that the user can fix. The message names the cause and the remedy."""


class UnsupportedModel(DraftsmithError):
    """The model cannot be run in this process, although a serving engine may well run it."""


class TeacherLost(DraftsmithError):
    """No server of a served teacher answers any more. The run can be resumed once one is back."""


class RankLost(DraftsmithError):
    """Another process of the job has ended. It is no mistake in the command, which may simply be run again."""


class WrongResult(DraftsmithError):
    """A computation that has no slower way round it differs from its reference on this device."""


def first_line(error: BaseException) -> str:
    """Of another library's error, for use inside a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(". ") or type(error).__name__
