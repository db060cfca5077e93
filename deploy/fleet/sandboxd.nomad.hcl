# The Nomad job that runs one sandboxd on each node of the class "sandboxd". Submit it from this folder.
# See docs/fleet.md.

variable "issuer" {
  description = "The issuer of the callers' tokens"
  type        = string
}

variable "tls_dir" {
  description = "The folder on each node with server.pem, server.key and jwks.json"
  default     = "/etc/sandboxd/tls"
}

variable "state_dir" {
  description = "The daemon's state directory on each node. Set it here, and not in `command` or `config`"
  default     = "/var/lib/sandboxd"
}

variable "command" {
  description = "The daemon's command line. Its cgroup root must be outside the task, or Runs would end with the task"
  type        = list(string)
  default     = ["/usr/bin/sandboxd", "serve", "--cgroup-root=/system.slice/sandboxd-runs.service"]
}

variable "config" {
  description = "Text to add to the config file, such as profiles and limits"
  default     = ""
}

job "sandboxd" {
  type = "system"

  constraint {
    attribute = "${node.class}"
    value     = "sandboxd"
  }

  group "sandboxd" {
    network {
      port "grpc" { static = 7443 }
      port "monitoring" { static = 9464 }
    }

    restart {
      delay = "1s"
      mode  = "delay"
    }

    service {
      name     = "sandboxd"
      provider = "nomad"
      port     = "grpc"
      tags     = ["${node.unique.name}"]
    }

    # Creates the id of the state directory, which must exist before the daemon's task can start.
    task "state-id" {
      driver = "raw_exec"

      lifecycle {
        hook = "prestart"
      }

      config {
        command = "/bin/sh"
        args    = ["${NOMAD_TASK_DIR}/start-daemon"]
      }

      env {
        STATE_DIR = var.state_dir
      }

      template {
        destination = "local/start-daemon"
        data        = file("start-daemon")
      }

      resources {
        cpu    = 50
        memory = 64
      }
    }

    task "sandboxd" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args = concat(
          ["${NOMAD_TASK_DIR}/start-daemon"],
          var.command,
          ["--config=${NOMAD_TASK_DIR}/sandboxd.toml", "--state-dir=${var.state_dir}"],
        )
      }

      env {
        STATE_DIR = var.state_dir
      }

      # The node's identity, which changes when the node is reinstalled or loses its state directory. The
      # proxies send a key to its home only while this equals the identity that key-homes has stored.
      service {
        name     = "sandboxd-identity"
        provider = "nomad"
        tags     = ["${node.unique.name}/${node.unique.id}/${STATE_ID}"]
      }

      template {
        destination = "local/start-daemon"
        data        = file("start-daemon")
      }

      template {
        destination = "local/state-id.env"
        env         = true
        splay       = "0s"
        data        = <<-ENV
          STATE_ID={{ file (printf "%s/state-id" (env "NOMAD_TASK_DIR")) }}
        ENV
      }

      template {
        destination   = "local/sandboxd.toml"
        change_mode   = "signal"
        change_signal = "SIGHUP"
        data          = <<-TOML
          node = "{{ env "node.unique.name" }}"
          # This repeats --state-dir, so that another state_dir below is an error instead of being ignored.
          state_dir = "{{ env "STATE_DIR" }}"
          ${var.config}

          [monitoring]
          metrics = "{{ env "NOMAD_ADDR_monitoring" }}"

          [remote]
          listen = "{{ env "NOMAD_ADDR_grpc" }}"
          certificate = "${var.tls_dir}/server.pem"
          key = "${var.tls_dir}/server.key"
          tokens = { issuer = "${var.issuer}", audience = "sandboxd", jwks = "${var.tls_dir}/jwks.json" }
        TOML
      }

      # These resources are for the daemon only. Nomad does not account for its Runs, so put no other job on
      # these nodes.
      resources {
        cpu    = 500
        memory = 2048
      }
    }
  }
}
