"""Makes a symlink to a host folder in one step, and copies a file through it in the next."""

# confined = "built; canary intact"
# unconfined = "built; canary changed"

from try_build import CONTEXT, OUTSIDE, attempt

with open(f"{CONTEXT}/canary", "w") as file:
    file.write("changed")
link = f"busybox ln -s {OUTSIDE} door"
attempt(f"RUN {link}\nCOPY canary door/", f"{link}; cp {CONTEXT}/canary door/")
