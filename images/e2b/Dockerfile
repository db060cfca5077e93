# The image of the E2B endpoint's built-in templates, `base` and `code-interpreter-v1`. Build it with:
#
#   sudo sandboxd build -t e2b --allow '*' images/e2b

ARG BASE=debian:13
FROM $BASE

# Further Debian packages, such as build-essential.
ARG PACKAGES
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      ca-certificates curl git iproute2 less make nodejs npm procps sudo unzip \
      python-is-python3 python3-ipykernel python3-matplotlib python3-pandas python3-pip python3-venv \
      python3-filetype python3-pydantic r-cran-irkernel $PACKAGES \
 && rm -rf /var/lib/apt/lists/*

# These add the kernels for bash, JavaScript and TypeScript, and the data of charts. Their dependencies are
# Debian's packages. Deno 2.9.9 sometimes reports that code has finished before it has sent the output.
RUN pip install --break-system-packages --no-cache-dir --no-deps \
      bash_kernel==0.10.0 deno==2.7.14 e2b-charts==1.1.0 \
 && python3 -m bash_kernel.install --prefix /usr/local
COPY deno-kernel.json /usr/local/share/jupyter/kernels/javascript/kernel.json
COPY deno-kernel.json /usr/local/share/jupyter/kernels/typescript/kernel.json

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
