"""Thin commands. Each imports its machinery when it runs, to keep start-up quick."""
