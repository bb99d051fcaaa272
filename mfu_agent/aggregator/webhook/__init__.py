"""Tells a chat channel of findings and failures, for sites that have no Alertmanager."""
