"""The saved record of a run: its format, its folder, and what is worked out from records."""
