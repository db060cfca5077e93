"""Runs a compose project in Runs, one for each service. The adapters of eval frameworks share this package.

    project = load_project([Path("compose.yaml"), {"services": {"main": {"cpus": 2}}}])
    launcher = Launcher("harbor", print)            # one for each process
    await launcher.prepare(client, project)         # optional: builds and pulls now, and not in `start`
    stack = await launcher.start(client, project)   # one for each sample
    result = await stack.runs["main"].exec("make test")
    stack.differences["main"].add_result(result, is_timeout_capped=False)
    differences = await stack.collect_differences()
    await stack.stop()
    await launcher.forget(client, remove=True)

`load_project` merges files and in-memory documents, and raises `ComposeError` for what a Run cannot honour.
A bare image or Dockerfile is a document with one service. To override a service's caps or egress, merge a
document with `x-sandboxd`, or change the `options` and `is_offline` of `project.services[name]`.

- `file` reads the files, `variables` and `env_file` expand them, and `normalize` and `merge` combine them.
- `third_party` keeps a file that the user does not trust away from the rest of this machine.
- `keys` refuses what a Run cannot honour. `project`, `parse`, `networks` and `mounts` make each `service`.
- `launcher` has `images` build or pull, `caps` fill in the missing caps, and `create` make a sample's Runs.
- `volumes` decides which image fills each volume.
- `stack` starts the services in order, and `process` checks and restarts the command of each.
- `differences` records what may have lowered a sample's score, and `report` sums that up.
"""

from sandboxd._compose.differences import Differences
from sandboxd._compose.launcher import Launcher
from sandboxd._compose.project import Project, load_project
from sandboxd._compose.service import Service
from sandboxd._compose.stack import Stack
from sandboxd._compose.values import ComposeError

__all__ = ["ComposeError", "Differences", "Launcher", "Project", "Service", "Stack", "load_project"]
