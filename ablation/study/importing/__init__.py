"""Turns the logs of runs that were trained elsewhere into a folder that can be reported on."""
