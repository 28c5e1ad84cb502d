import threading

import pytest


@pytest.fixture
def no_other_threads(monkeypatch):
    """Those that other tests leave behind would turn the backlog off."""
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.main_thread()])
