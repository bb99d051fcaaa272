"""Records the operators of a real step, and finds its matrix products among them."""
