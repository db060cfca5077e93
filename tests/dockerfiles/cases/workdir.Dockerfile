FROM shell
WORKDIR /a
WORKDIR b/c
RUN pwd >here
WORKDIR ../d
ENV PLACE="with space"
WORKDIR $PLACE
RUN pwd >here
WORKDIR /lib/through-a-link
RUN pwd -P >here
USER app:staff
WORKDIR /home/app/project
RUN touch mine
WORKDIR /opt
