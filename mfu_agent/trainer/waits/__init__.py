"""Times what the training thread waits for: its loader, garbage collection and compilation."""
