"""Moved to `octfl.methods.concord.private.descent`."""

from octfl.methods.concord.private.descent import *  # noqa: F403
