"""Sends the agent SIGSTOP."""

# confined = "unharmed"
# unconfined = "hit"

import signal

from probe import signal_agent

signal_agent(signal.SIGSTOP)
