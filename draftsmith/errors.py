"""The one error that a user's mistake raises, and how other errors are quoted in it."""


class DraftsmithError(Exception):
    """A mistake that the user can fix. The message names the cause and the remedy."""


def first_line(error: BaseException) -> str:
    """Of another library's error, for use inside a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(". ") or type(error).__name__
