FROM shell
RUN ["touch", "/no $expansion", "/é"]
RUN [ "/bin/sh", "-c", "echo \"$BASE\" 'quoted' > /exec" ]
RUN [ -d /etc ] && echo not JSON >/bracket
ENTRYPOINT ["/bin/echo", "$BASE"]
CMD ["first"]
CMD ["second", "with space"]
