"""Moved to `octfl.methods.ridge.regression`."""

from octfl.methods.ridge.regression import *  # noqa: F403
