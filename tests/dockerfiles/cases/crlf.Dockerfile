# The runner saves this file and its .dockerignore with CRLF.
FROM shell
ENV ONE=1 \
    TWO=2
ARG NAME=value
WORKDIR /app
COPY . .
RUN echo $ONE \
    $TWO $NAME >out && ./run.sh crlf
LABEL last=word
CMD ["cat", "out"]
