"""The state of one recording, which all that watch PyTorch and the script write to."""

from collections.abc import Callable

from .gate import Gate
from .journal import Journal
from .links import Links
from .options import Options
from .scopes import Scopes
from .stacks import Stacks
from .tracker import Tracker
from .training import Training
from .vault import Vault


class Parts:
    def __init__(self, options: Options, owns: Callable[[str], str | None]) -> None:
        self.gate = Gate()
        self.journal = journal = Journal()
        self.stacks = Stacks(journal.texts, owns)
        self.scopes = Scopes(journal, self.stacks)
        self.vault = Vault(journal, options.memory)
        self.tracker = Tracker(journal, self.vault, self.scopes)
        self.links = Links(journal, self.tracker, self.gate)
        self.training = Training(options, journal, self.vault, self.tracker, self.scopes, self.gate)


class Watcher:
    """Has each part at hand, since the hot paths cannot afford the second lookup."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self._parts, self._gate, self._journal = parts, parts.gate, parts.journal
        self._stacks, self._scopes, self._tracker = parts.stacks, parts.scopes, parts.tracker
        self._links, self._training = parts.links, parts.training

    def _catch_up(self) -> None:
        """Between steps. Links change rows that tidying would move, so they go first."""
        if self._journal.steps.count >= self._journal.due:
            self._links.settle()
            self._journal.tidy()
