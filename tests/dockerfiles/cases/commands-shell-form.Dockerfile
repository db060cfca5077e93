# SHELL comes after ENTRYPOINT and CMD, because Docker applies it to them, and buildah does not.
FROM shell
ENTRYPOINT exec echo "$BASE"
CMD echo one   two
SHELL ["/bin/busybox", "sh", "-eu", "-c"]
RUN echo $- | tr -cd eu >/options
