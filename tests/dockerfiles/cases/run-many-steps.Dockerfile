FROM shell
WORKDIR /log
RUN echo 1 >>all && touch 1
RUN echo 2 >>all && mv 1 2
RUN true
RUN echo 3 >>all && rm 2 && mkdir 2
RUN seq 20000 >2/large
RUN truncate -s 3M 2/large && echo end >>2/large
RUN chmod 600 all
RUN chown app all
RUN for number in $(seq 200); do echo $number >2/$number; done
