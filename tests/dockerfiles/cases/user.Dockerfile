FROM shell
RUN mkdir -m 1777 /ids && echo $(id) $HOME $(pwd) >/ids/default
USER app
RUN echo $(id -u) $(id -G) $HOME >/ids/name && mkdir ~/own
COPY a.txt /home/app/still-roots
USER app:staff
RUN echo $(id -u) $(id -g) >/ids/group
USER 4321:8765
RUN echo $(id -u) $(id -g) >/ids/numbers
ARG WHO=root
USER $WHO
RUN echo $(id -u) $HOME >/ids/root
USER nobody
