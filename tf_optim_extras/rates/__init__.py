"""Learning rates: schedules, the wrapper, callbacks and the range test."""
