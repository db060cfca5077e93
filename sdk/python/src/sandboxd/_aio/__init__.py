"""The one implementation. The blocking classes run it on a thread."""
