"""Run a script on the device that `--device` names, whatever the script itself says."""

from nandiag.devices.placement import Placement, place, resolve

__all__ = ["Placement", "place", "resolve"]
