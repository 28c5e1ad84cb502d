"""The state of one recording, which all that watch PyTorch and the script write to."""

from collections.abc import Callable

from ..journal.journal import Journal
from ..journal.scopes import Scopes
from ..journal.stacks import Stacks
from ..options import Options
from ..tensors.tracker import Tracker
from ..vault.vault import Vault
from .gate import Gate
from .links import Links
from .training import Training


class State:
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

    def __init__(self, state: State) -> None:
        super().__init__()
        self._state, self._gate, self._journal = state, state.gate, state.journal
        self._stacks, self._scopes, self._tracker = state.stacks, state.scopes, state.tracker
        self._links, self._training = state.links, state.training

    def _catch_up(self) -> None:
        """Between steps. Links change rows that tidying would move, so they go first."""
        if self._journal.steps.count >= self._journal.due:
            self._links.settle()
            self._journal.tidy()
