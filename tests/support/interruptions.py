"""Stops a conversion part of the way, and collects what a job tells its user."""

import pytest

import moeconv

ONE_THREAD = {"format": "mxfp8", "device": "cpu", "max_memory": "500.7MB"}  # and one expert at a time


class Notices(moeconv.Progress):
    """Joins a job's notices into one text."""

    def __init__(self):
        self.text = ""

    def notice(self, message):
        self.text += message


class After(moeconv.Progress):
    """Calls `action` once, when this many work items are done."""

    def __init__(self, count, action):
        self.left = count
        self.action = action

    def advance(self, done_bytes):
        self.left -= 1
        if self.left == 0:
            self.action()


def leave_unfinished(source, output, after=20, **options):
    """Interrupt `quantize`, as Ctrl-C does, when `after` work items are done."""

    def stop():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        moeconv.quantize(source, output, **ONE_THREAD | options, progress=After(after, stop))
    assert not (output / "config.json").exists()
