import common
import pytest

import weightwire as ww

SKIPPED = 77

own = common.own


@pytest.fixture
def pair(own):
    """Connects two dicts of tensors, and loads step 0."""

    def connect(trainer, engine, hook=None, served=None, allow_unscaled_fp8=False, **options):
        publisher = own(ww.Publisher(allow_unscaled_fp8=allow_unscaled_fp8, **options))
        for name, tensor in trainer.items():
            publisher.add(name, tensor, **(served or {}))
        publisher.start()
        subscriber = own(ww.Subscriber(publisher.address, **options))
        for name, tensor in engine.items():
            subscriber.add(name, tensor)
        if hook:
            subscriber.set_refresh_hook(hook)
        subscriber.start()
        publisher.publish(0)
        subscriber.sync()
        return publisher, subscriber

    return connect


@pytest.fixture
def connect(own):
    """Connects two modules, and loads step 0."""
    from weightwire.torch import Publisher, Subscriber  # not all tests need PyTorch

    def start(trainer, engine, engine_options=None, **options):
        publisher = own(Publisher(trainer, **options))
        subscriber = own(Subscriber(engine, publisher.address, **(engine_options or {})))
        publisher.publish(0)
        subscriber.sync()
        return publisher, subscriber

    return start


def pytest_sessionfinish(session):
    # So that CTest reports a file that could not run as skipped.
    outcomes = session.config.pluginmanager.get_plugin("terminalreporter").stats
    if session.exitstatus == 0 and "passed" not in outcomes:
        session.exitstatus = SKIPPED
