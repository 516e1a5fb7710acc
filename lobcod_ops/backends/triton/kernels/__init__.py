"""The device code. The rest of the package plans and launches it."""
