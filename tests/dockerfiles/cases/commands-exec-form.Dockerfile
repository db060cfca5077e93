FROM shell
RUN ["touch", "/no $expansion", "/é \"quoted\""]
RUN [ -d /etc ] && echo not JSON >/bracket
ENTRYPOINT ["/bin/echo", "$BASE"]
CMD ["first"]
CMD ["second", "with space"]
