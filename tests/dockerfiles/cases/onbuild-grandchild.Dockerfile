# The triggers of the first image do not run again.
FROM onbuild-child
COPY a.txt /listing
