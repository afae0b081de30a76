"""The process that runs one user's named sandboxes. It starts on demand, and exits when idle."""
