"""The spectral norms and the step sizes of a whole module in one Triton launch, and their backward in another."""
