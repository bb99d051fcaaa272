"""The checks of `mfu-agent doctor`."""
