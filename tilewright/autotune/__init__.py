"""The tuner: it searches each task's space of schedules, guided by a cost model, and measures what it finds."""
