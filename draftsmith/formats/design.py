"""Which format can hold which drafter. This is known from a recipe alone, so it can be said before training."""

from dataclasses import dataclass
from typing import Any, Self

from draftsmith.errors import DraftsmithError
from draftsmith.formats import ENGINES, FORMATS
from draftsmith.formats.folder import DrafterFolder
from draftsmith.heads import HEADS, METHODS
from draftsmith.models.loading.target import Target
from draftsmith.registry import alternatives


@dataclass(frozen=True)
class Design:
    """A drafter, trained or not."""

    method: str
    options: Any
    adapts_target: bool
    target: Target | None = None  # without it, what depends on the target goes unchecked

    @classmethod
    def of(cls, folder: DrafterFolder, target: Target | None) -> Self:
        head = HEADS.get(folder.method)
        options = head.Options.parse(folder.options, f"options in {folder.name}") if head else None
        return cls(folder.method, options, folder.adapter is not None, target)

    def obstacle(self, name: str) -> str | None:
        """Return why the named format cannot hold the drafter, or None if it can."""
        if self.method not in FORMATS[name].methods:
            return f"it has no {self.method}"
        refusals = (refusal for refusal in FORMATS[name].refusals if refusal.concerns(METHODS[self.method]))
        for refusal in refusals:
            if reason := refusal.reason(self):
                is_avoided = name in ENGINES and refusal.option in FORMATS[name].turned_off(self.method)
                if refusal.option == "sliding_window" and name not in ENGINES:
                    return f"{reason}, which `train --set drafter.sliding_window=null` turns off"
                is_avoided |= refusal.option == "sliding_window"  # A run chooses one only if its engines can serve it.
                return reason + f", which `train --engine {name}` turns off unless you set it" * is_avoided
        return None

    def require(self, name: str) -> None:
        if obstacle := self.obstacle(name):
            others = ", ".join(other for other in FORMATS if not self.obstacle(other))
            raise DraftsmithError(
                f"{name} cannot run this drafter: {obstacle}. It fits the formats {others}. "
                f"The methods that {name} runs{' for this target' * bool(self.target)} are: {self._methods(name)}."
            )

    def _methods(self, name: str) -> str:
        def runs(method: str) -> bool:
            options = None
            if head := HEADS.get(method):
                needed = head.options_for_engines(self.target) if self.target and FORMATS[name].engine else {}
                options = head.Options(**needed, **FORMATS[name].turned_off(method))
            return not Design(method, options, False, self.target).obstacle(name)

        return ", ".join(filter(runs, FORMATS[name].methods))

    def serving_note(self) -> str:
        obstacles = {engine.title: self.obstacle(name) for name, engine in ENGINES.items()}
        caveats = {
            engine.title: caveat
            for engine in ENGINES.values()
            if self.target and not obstacles[engine.title]
            if (caveat := engine.caveat(METHODS[self.method].layout, self.target))
        }
        able = [title for title, obstacle in obstacles.items() if not obstacle and title not in caveats]
        notes = [f"{title} cannot serve this drafter: {obstacle}." for title, obstacle in obstacles.items() if obstacle]
        served = [f"{alternatives(able, 'and')} can serve this drafter."] if able else []
        return " ".join([*served, *caveats.values(), *notes])
