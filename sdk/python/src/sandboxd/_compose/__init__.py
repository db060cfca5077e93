"""Runs the service of a compose file in a Run, for the adapters of eval frameworks.

- `file` loads a compose file, and refuses what a Run cannot honour. `variables` expands its variables.
- `parse` turns its keys into a `service`, with the variables from each `env_file`.
- `images` builds or pulls the service's image, and `caps` chooses the caps that the service leaves open.
- `start` starts the service's command, and waits until it is healthy.
- `differences` records what a Run was denied that Docker would have allowed.
"""
