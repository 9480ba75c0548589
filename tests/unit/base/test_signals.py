"""Signals that are held back."""

import signal

import pytest

from grpo_trainer.base.signals import Stopping, raise_if_stopping, signals_deferred
from tests.support.chaos import stopping_at_sigterm


def test_a_signal_waits_for_the_outermost_block_and_is_delivered_once():
    finished = []
    with pytest.raises(KeyboardInterrupt), signals_deferred():
        with signals_deferred():
            signal.raise_signal(signal.SIGINT)
        finished.append(True)
    assert finished
    with signals_deferred():
        raise_if_stopping()


def test_a_wait_that_is_cut_short_lets_the_held_signal_act():
    with pytest.raises(KeyboardInterrupt) as caught, signals_deferred(), signals_deferred():
        raise_if_stopping()
        signal.raise_signal(signal.SIGINT)
        raise_if_stopping()
    assert isinstance(caught.value.__context__, Stopping)


def test_an_error_takes_the_place_of_a_held_signal():
    with pytest.raises(ZeroDivisionError), signals_deferred():
        signal.raise_signal(signal.SIGINT)
        raise ZeroDivisionError
    raise_if_stopping()


def test_under_nohup_a_hangup_is_no_stop_and_hides_none():
    with pytest.raises(SystemExit, match="143"), stopping_at_sigterm():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        with signals_deferred():
            signal.raise_signal(signal.SIGHUP)
            raise_if_stopping()
            signal.raise_signal(signal.SIGTERM)
