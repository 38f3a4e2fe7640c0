"""The plan store: records in, records out. Each topic's module has functions that take a `Store` first."""
