"""From the launch scripts, configs and logs of a run to its job. Nothing that is read is ever executed."""
