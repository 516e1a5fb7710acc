"""`solve` and `learn_dictionary` against SPORCO, in time and memory. docs/solvers.md gives the method."""
