# Options: --build-arg GIVEN=outside --build-arg GLOBAL_GIVEN=also
ARG IMAGE=shell
ARG GLOBAL=global
ARG GLOBAL_GIVEN=unused
FROM ${IMAGE} AS first
RUN echo "[$GLOBAL] [$IMAGE] [$GIVEN]" >/before
ARG GLOBAL
ARG GLOBAL_GIVEN
ARG GIVEN=default LOCAL=local
ARG UNSET
RUN echo "[$GLOBAL] [$GLOBAL_GIVEN] [$GIVEN] [$LOCAL] [${UNSET-unset}]" >/after

FROM $IMAGE
COPY --from=first /before /after /first/
RUN echo "[$GLOBAL] [$GIVEN] [$LOCAL]" >/second
