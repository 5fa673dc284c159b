"""The calls that need no framework."""

from halay._basics import *  # noqa: F403
