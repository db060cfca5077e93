PRAGMA user_version = 1;

INSERT INTO runs (id, owner, end_time, record) VALUES ('local-0123456789abcdef', 'uid:0', 3600, '{
  "id": "local-0123456789abcdef", "owner": "uid:0",
  "spec": {
    "profile": "default", "backend": "jail", "image": "host", "allow_root": true,
    "granted": {
      "caps": {"cpus": 1.0, "memory": 536870912, "disk": 1073741824, "pids": 256},
      "ttl": {"secs": 3600, "nanos": 0}, "timeout": {"secs": 60, "nanos": 0}, "output": 10485760,
      "mounts": [{"source": "/srv/data", "target": "/data", "writable": false, "within": null}]
    },
    "max": {
      "caps": {"cpus": 16.0, "memory": 17179869184, "disk": 68719476736, "pids": 4096},
      "ttl": {"secs": 86400, "nanos": 0}, "timeout": {"secs": 86400, "nanos": 0}, "output": 67108864,
      "mounts": []
    },
    "labels": {"task": "a"}, "defaults": {"env": {"A": "1"}, "user": "sandbox", "workdir": "/workspace"}
  },
  "enforcement": {
    "namespaces": ["user"], "landlock_abi": 9, "seccomp": true, "no_new_privs": true,
    "root_capabilities": ["CAP_CHOWN"], "cgroups": "v2", "host_uid_base": 1879048192, "caveats": []
  },
  "create_time": {"secs_since_epoch": 0, "nanos_since_epoch": 0},
  "expire_time": {"secs_since_epoch": 3600, "nanos_since_epoch": 0},
  "end": {"time": {"secs_since_epoch": 3600, "nanos_since_epoch": 0}, "cause": "expired"}
}');

INSERT INTO calls (id, run_id, ended, record) VALUES ('fedcba9876543210', 'local-0123456789abcdef', 1, '{
  "id": "fedcba9876543210", "run_id": "local-0123456789abcdef", "argv": ["sh", "-c", "exit 3"],
  "start_time": {"secs_since_epoch": 1, "nanos_since_epoch": 0},
  "timeout": {"secs": 60, "nanos": 0}, "kill_grace": {"secs": 1, "nanos": 0}, "terminal": false,
  "result": {
    "ending": {"exited": 3}, "signal": null, "message": "The command exited with status 3.",
    "usage": {
      "wall_time": {"secs": 0, "nanos": 1000}, "cpu_time": {"secs": 0, "nanos": 1000}, "max_rss": 4096,
      "background_processes": 0, "output_bytes": [0, 0], "truncated": false
    },
    "end_time": {"secs_since_epoch": 2, "nanos_since_epoch": 0}
  }
}');
