"""Stored pickles of a `Device` name this module."""

from ricci._core.device.device import device as device
