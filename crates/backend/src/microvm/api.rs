//! A client for the few requests that sandboxd makes to Firecracker's HTTP API, to boot, save and restore
//! guests.
//!
//! A guest may have compromised its Firecracker, so callers must put a timeout on every request.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use http::{Method, Request};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};

use super::shape::Shape;
use super::vmm::{self, Vmm};
use sandboxd_model::clip;
use sandboxd_model::units::MIB;

const MAX_RESPONSE_BYTES: usize = 64 << 10;
/// The guest's vsock address. Only the guest's own VMM sees it, so all guests can use the same one.
const GUEST_CID: u32 = 3;

/// A connection to the API socket of one Firecracker process.
pub struct Api(SendRequest<Full<Bytes>>);

impl Api {
    /// Connects to the VMM. If the VMM has just been started, this retries until it is listening.
    pub async fn connect(vmm: &Vmm) -> Result<Self> {
        let listening = async {
            let mut pause = Duration::from_millis(1);
            loop {
                match vmm.connect(vmm::API_SOCKET).await {
                    Err(error)
                        if [io::ErrorKind::NotFound, io::ErrorKind::ConnectionRefused]
                            .contains(&error.kind()) => {}
                    connected => return connected,
                }
                tokio::time::sleep(pause).await;
                pause = (pause * 9 / 8).min(Duration::from_millis(20));
            }
        };
        let stream = vmm.while_alive(listening).await?.context("connect to Firecracker")?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    /// Configures the machine, its drives, its network device and vsock, and starts the guest's kernel.
    pub async fn boot(&mut self, shape: &Shape, kernel_arguments: &str) -> Result<()> {
        // Without dirty-page tracking, a diff snapshot treats a page that is not resident as untouched, so a
        // page that the host had swapped out would be lost.
        let has_swap = rustix::system::sysinfo().totalswap > 0;
        let machine = json!({ "vcpu_count": shape.vcpus, "mem_size_mib": shape.ram / MIB, "track_dirty_pages": has_swap });
        self.send(Method::PUT, "/machine-config", machine).await?;
        let source = json!({ "kernel_image_path": vmm::KERNEL, "initrd_path": vmm::INITRAMFS, "boot_args": kernel_arguments });
        self.send(Method::PUT, "/boot-source", source).await?;
        // The guest identifies the drives by their order.
        for name in [vmm::IMAGE, vmm::DISK, vmm::COPIES] {
            let read_only = name != vmm::DISK;
            let drive = json!({ "drive_id": name, "path_on_host": name, "is_root_device": false, "is_read_only": read_only });
            self.send(Method::PUT, &format!("/drives/{name}"), drive).await?;
        }
        let mac = sandboxd_net::MAC.map(|byte| format!("{byte:02x}")).join(":");
        let device = json!({ "iface_id": "eth0", "host_dev_name": sandboxd_net::TAP, "guest_mac": mac });
        self.send(Method::PUT, "/network-interfaces/eth0", device).await?;
        self.send(Method::PUT, "/vsock", json!({ "guest_cid": GUEST_CID, "uds_path": vmm::VSOCK_SOCKET }))
            .await?;
        self.send(Method::PUT, "/actions", json!({ "action_type": "InstanceStart" })).await
    }

    /// Saves a freshly booted guest as a template, and leaves it paused.
    pub async fn save_template(&mut self) -> Result<()> {
        // A diff snapshot of a guest that was booted, and not restored, is complete. It has holes only for
        // the pages that were never touched.
        self.pause_and_save("Diff", [vmm::STATE, vmm::MEMORY]).await
    }

    /// Saves the guest and leaves it paused. `files` are the paths for its state and its memory, in that
    /// order.
    pub async fn pause_and_save(&mut self, kind: &str, files: [&str; 2]) -> Result<()> {
        self.send(Method::PATCH, "/vm", json!({ "state": "Paused" })).await?;
        let snapshot = json!({ "snapshot_type": kind, "snapshot_path": files[0], "mem_file_path": files[1] });
        self.send(Method::PUT, "/snapshot/create", snapshot).await
    }

    /// Resumes a paused guest. Call this only after an attempt to save. After a pause with no save,
    /// Firecracker 1.16.1 waits forever for the guest to acknowledge a vsock reset that the guest was never
    /// sent.
    pub async fn resume(&mut self) -> Result<()> {
        self.send(Method::PATCH, "/vm", json!({ "state": "Resumed" })).await
    }

    /// Loads a saved guest and resumes it. The memory file is mapped copy-on-write, so guests share its
    /// pages.
    pub async fn restore(&mut self) -> Result<()> {
        let memory = json!({ "backend_type": "File", "backend_path": vmm::MEMORY });
        let snapshot = json!({ "snapshot_path": vmm::STATE, "mem_backend": memory, "resume_vm": true });
        self.send(Method::PUT, "/snapshot/load", snapshot).await
    }

    async fn send(&mut self, method: Method, path: &str, body: Value) -> Result<()> {
        let request = Request::builder().method(method).uri(path).body(Full::from(body.to_string()))?;
        let exchange = async {
            self.0.ready().await?;
            self.0.send_request(request).await
        };
        let response = exchange.await.with_context(|| format!("ask Firecracker for {path}"))?;
        if response.status().is_success() {
            return Ok(());
        }
        let body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES).collect().await;
        let fault: Value = serde_json::from_slice(&body.unwrap_or_default().to_bytes()).unwrap_or_default();
        bail!(
            "Firecracker refused {path}: {}",
            clip(fault["fault_message"].as_str().unwrap_or_default(), 400)
        )
    }
}
