FROM shell
RUN mkdir -m 1777 /ids && echo $(id -u) $HOME $(pwd) >/ids/default
USER app
RUN echo $(id -u) $(id -G) $HOME >/ids/name && mkdir ~/own
COPY a.txt /home/app/still-roots
USER 4321:8765
RUN echo $(id -u) $(id -g) >/ids/numbers
ARG WHO=nobody
USER $WHO
