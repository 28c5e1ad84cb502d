import threading

import pytest


@pytest.fixture
def no_other_threads(monkeypatch):
    """Those that other tests leave behind would turn a short way off."""
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.main_thread()])
