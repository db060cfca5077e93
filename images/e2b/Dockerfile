# The image of the E2B endpoint's built-in templates, `base` and `code-interpreter-v1`. Build it with:
#
#   sudo sandboxd build -t e2b --allow deb.debian.org images/e2b

ARG BASE=debian:13
FROM $BASE

# Further Debian packages, such as r-cran-irkernel.
ARG PACKAGES
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      ca-certificates curl git iproute2 less make nodejs npm procps sudo unzip \
      python-is-python3 python3-ipykernel python3-matplotlib python3-pandas python3-pip python3-venv $PACKAGES \
 && rm -rf /var/lib/apt/lists/*

# Programs written for E2B run `pip install` and `npm install -g` without sudo or a virtual environment.
RUN useradd --create-home --shell /bin/bash user \
 && echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user \
 && chmod 440 /etc/sudoers.d/user \
 && printf '[global]\nbreak-system-packages = true\n' >/etc/pip.conf \
 && install --directory --owner=user --group=user /code \
 && chown --recursive --no-dereference user:user /usr/local

COPY charts.py pillow.py /etc/ipython/startup/

USER user
WORKDIR /home/user
