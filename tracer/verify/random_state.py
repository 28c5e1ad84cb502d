"""The random generators that code draws from unless it has its own."""

import random
from collections.abc import Iterable

import numpy as np
import torch


class RandomState:
    """PyTorch's default generators, on the CPU and on these devices."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.devices = {device for device in devices if device.type not in ("cpu", "meta")}
        self._cpu = torch.get_rng_state()
        self._others = {d: torch.get_device_module(d).get_rng_state(d) for d in self.devices}

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._others.items():
            torch.get_device_module(device).set_rng_state(state, device)

    def has_advanced(self) -> bool:
        now = RandomState(self.devices)
        pairs = [(self._cpu, now._cpu), *((self._others[d], now._others[d]) for d in self.devices)]
        return not all(torch.equal(*pair) for pair in pairs)


class AllRandomStates(RandomState):
    """Python's and NumPy's too. Only a host asks: it imports `numpy.random`, which seeds it."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        super().__init__(devices)
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def restore(self) -> None:
        super().restore()
        random.setstate(self._python)
        np.random.set_state(self._numpy)
