"""Detectors of runs that are stuck, dead or about to be."""
