# The Nomad job that runs the fleet's proxy on each node of the class "proxy". Submit it from this folder.

variable "tls_dir" {
  description = "The folder on each proxy node with proxy.pem (certificate and key) and ca.pem (the CA of the nodes' certificates)"
  default     = "/etc/sandboxd/tls"
}

variable "haproxy" {
  default = "/usr/sbin/haproxy"
}

job "sandboxd-proxy" {
  type = "system"

  constraint {
    attribute = "${node.class}"
    value     = "proxy"
  }

  group "haproxy" {
    network {
      port "grpc" { static = 7443 }
    }

    task "haproxy" {
      driver = "raw_exec"

      config {
        command = var.haproxy
        args    = ["-W", "-db", "-f", "${NOMAD_TASK_DIR}/haproxy.cfg"]
      }

      env {
        TLS_DIR = var.tls_dir
      }

      template {
        destination = "local/haproxy.cfg"
        data        = file("haproxy.cfg.tpl")
        # On this signal a new HAProxy process takes over, and the old process finishes its open streams.
        change_mode   = "signal"
        change_signal = "SIGUSR2"
        splay         = "0s"

        # Changes that come close together cause only one reload.
        wait {
          min = "5s"
          max = "10s"
        }
      }

      resources {
        cpu    = 500
        memory = 2048
      }
    }
  }
}
