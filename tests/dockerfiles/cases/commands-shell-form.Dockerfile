FROM shell
RUN echo $0 >/default-shell
SHELL ["/bin/busybox", "sh", "-eu", "-c"]
RUN echo $- | tr -cd eu >/options
ENTRYPOINT exec echo "$BASE"
CMD echo one   two
