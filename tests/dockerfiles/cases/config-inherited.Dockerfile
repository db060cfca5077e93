# An ENTRYPOINT clears the CMD of the base image.
FROM config
LABEL three=3
EXPOSE 443
HEALTHCHECK NONE
ENTRYPOINT ["env"]
