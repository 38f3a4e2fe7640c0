"""The two routes of the "LLM Training Resource Analyzer" API. Its conventions stay inside this folder."""
