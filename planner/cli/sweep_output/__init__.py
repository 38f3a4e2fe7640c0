"""A sweep's summary for people: on the terminal, and as an HTML report."""
