"""Schedules: the loops that compute tensor expressions, chosen with primitives and recorded as a trace."""

from tilewright.schedule.lowering.lower import lower
from tilewright.schedule.schedule import Schedule, create_schedule
from tilewright.schedule.stage import Stage

__all__ = ["Schedule", "Stage", "create_schedule", "lower"]
