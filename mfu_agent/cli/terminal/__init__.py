"""The terminal view that `top` and `demo` share. It is drawn from the JSON of /api/v1."""
