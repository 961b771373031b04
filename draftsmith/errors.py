"""The one error that a user's mistake raises."""


class DraftsmithError(Exception):
    """A mistake that the user can fix. The message names the cause and the remedy."""
