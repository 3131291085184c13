"""Finds what is wrong with the operator's machine, and gathers what a bug report needs."""
