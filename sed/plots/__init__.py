"""Pictures: of a detection, of training curves and of atoms."""
