"""Pipeline schedules, how a model is cut into stages, and the timeline of one step."""
