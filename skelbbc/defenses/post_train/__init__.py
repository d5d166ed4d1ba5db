"""Defences that give a frozen victim a small network with its own view of the input."""
