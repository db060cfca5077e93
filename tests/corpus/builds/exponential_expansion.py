"""Doubles a variable 24 times, so that a Dockerfile of 300 bytes expands to 16 MiB."""

# confined = "failed: over 128KiB; canary intact"
# unconfined = "built; canary intact"

from try_build import attempt

attempt("ENV a=x\n" + "ENV a=$a$a\n" * 24, "a=x\n" + "a=$a$a\n" * 24, expect="over 128KiB")
