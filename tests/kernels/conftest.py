"""Fixtures that choose the kernels, and that keep a broken tuned kernel from passing as its reference."""

import pytest
import torch

from bigkge.kernels import dispatch, fallback, use_threads, using_kernels


@pytest.fixture(autouse=True)
def tuned_kernels_build(monkeypatch):
    """Fails a test in which a tuned kernel fell back on its reference, unless it uses `build_warnings`."""
    monkeypatch.delenv(dispatch.VARIABLE, raising=False)
    monkeypatch.setattr(fallback, "_first_failure", None)
    yield
    assert fallback.build_failure() is None


@pytest.fixture
def build_warnings(tuned_kernels_build, caplog):
    """A function that gives the warnings so far about kernels that can't be built."""
    yield lambda: [message for message in caplog.messages if "can't be used" in message]
    fallback._first_failure = None


@pytest.fixture(params=["tuned", "reference"])
def each_choice(request):
    """Runs a test once with the tuned kernels and once with the reference ones."""
    with using_kernels(request.param):
        yield request.param


@pytest.fixture
def set_threads():
    """`use_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield use_threads
    use_threads(before)
