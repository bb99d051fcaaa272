"""The arithmetic that turns ranks' totals into a run's totals, ratios and losses."""
