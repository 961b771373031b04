"""What to do when the Hub turns a push down: wait if it asks for that, and otherwise pass on its reason."""

import re
from collections.abc import Callable
from time import sleep
from typing import TypeVar

from huggingface_hub.errors import HfHubHTTPError

from draftsmith.errors import DraftsmithError
from draftsmith.progress import log

T = TypeVar("T")

_FIRST_WAIT, _PATIENCE = 30, 3900  # seconds. The Hub limits commits by the hour
_MOST_WAITS = 7
_ABOUT_RIGHTS = re.compile(r"token|rights|permission|authori[sz]|credentials", re.IGNORECASE)


def pushing(repo: str, work: Callable[[], T]) -> T:
    """Run `work`, from its start again after each wait."""
    waits: list[int] = []
    while True:
        try:
            return work()
        except Exception as error:  # the client's transport, and so its errors' class, differs between its releases
            refusal = _refusal_behind(error)
            wait = _asked_wait(refusal, len(waits)) if refusal and refusal.response.status_code == 429 else None
            if wait is None or len(waits) == _MOST_WAITS or sum(waits) + wait > _PATIENCE:
                raise _explained(repo, error, refusal) from error
        log(f"The Hub limits the rate of requests, so the push to {repo} waits for {wait:,} seconds.")
        sleep(wait)
        waits.append(wait)


def _refusal_behind(error: BaseException | None) -> HfHubHTTPError | None:
    """The client wraps the failure of an upload or of a card's validation in an error of its own."""
    return error if error is None or isinstance(error, HfHubHTTPError) else _refusal_behind(error.__cause__)


def _asked_wait(refusal: HfHubHTTPError, attempt: int) -> int:
    headers = refusal.response.headers
    spent = re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    asked = spent[1] if spent else headers.get("Retry-After", "")
    return int(asked) + 1 if asked.isdecimal() else _FIRST_WAIT * 2**attempt


def _explained(repo: str, error: Exception, refusal: HfHubHTTPError | None) -> DraftsmithError:
    status, said = (refusal.response.status_code, refusal.server_message) if refusal else (None, str(error))
    printable = "".join(character if character.isprintable() else " " for character in said or "")
    reason = " ".join(printable.split())[:1000].rstrip(".")
    if status == 401 or (status == 403 and (not reason or _ABOUT_RIGHTS.search(reason))):
        return DraftsmithError(
            f"The Hub refuses this token the right to write to {repo} ({reason or status}). Run `hf auth login` with "
            "a write token, or choose a repository of your own."
        )
    cause = f"the Hub answered with status {status} ({reason or 'no reason'})" if status else reason
    return DraftsmithError(
        f"Could not push to {repo}: {cause or type(error).__name__}. Once that is resolved, push again."
    )
