//! Exports OpenTelemetry traces to an OTLP collector.
//!
//! The daemon starts the [`Exporter`] if `monitoring.traces` is configured. The API's middleware then creates
//! one [`Span`] for each request whose `traceparent` header says that the caller is recording a trace.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use opentelemetry::KeyValue;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanKind, Status, TraceContextExt, Tracer, TracerProvider};
use opentelemetry_otlp::{SpanExporter, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{self, SdkTracer, SdkTracerProvider};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};

use sandboxd_config::Collector;
use sandboxd_model::AuditEntry;

/// How long shutdown waits for the final export. It is short so that a collector that is down cannot delay a
/// restart.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);
const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);

/// The global tracer, which is set only if an exporter has been started.
static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// Sends spans to the collector in batches. Its queue is bounded, and spans that do not fit are dropped.
pub struct Exporter(SdkTracerProvider);

impl Exporter {
    pub fn start(collector: &Collector, node: &str) -> Result<Self> {
        let channel = channel_to(collector).context("monitoring.traces")?;
        let exporter = SpanExporter::builder()
            .with_tonic()
            .with_channel(channel)
            .build()
            .context("monitoring.traces")?;
        let attributes = [
            KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
            KeyValue::new("service.instance.id", node.to_owned()),
        ];
        let resource = Resource::builder().with_service_name("sandboxd").with_attributes(attributes).build();
        let provider =
            SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build();
        TRACER.get_or_init(|| provider.tracer("sandboxd"));
        Ok(Self(provider))
    }

    /// Sends the queued spans, waiting at most `SHUTDOWN_TIMEOUT`.
    pub async fn stop(self) {
        let _ = tokio::task::spawn_blocking(move || self.0.shutdown_with_timeout(SHUTDOWN_TIMEOUT)).await;
    }
}

/// Builds the gRPC channel to the collector. The OTLP library would read `OTEL_*` environment variables if it
/// built the channel, and only the config file may decide where and how traces are sent.
fn channel_to(Collector { url, ca_certificates }: &Collector) -> Result<Channel> {
    let mut endpoint = Endpoint::from(url.clone()).timeout(EXPORT_TIMEOUT);
    if url.scheme_str() == Some("https") {
        let name = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let tls = ClientTlsConfig::new().domain_name(name);
        endpoint = endpoint.tls_config(match ca_certificates {
            Some(pem) => tls.ca_certificate(Certificate::from_pem(pem)),
            None => tls.with_native_roots(),
        })?;
    }
    Ok(endpoint.connect_lazy())
}

/// Parses a `traceparent` header. A malformed header gives an empty context, as W3C Trace Context requires.
fn parse_traceparent(traceparent: &str) -> opentelemetry::Context {
    let headers = HashMap::from([("traceparent".to_owned(), traceparent.to_owned())]);
    TraceContextPropagator::new().extract_with_context(&opentelemetry::Context::new(), &headers)
}

/// Returns the trace id in a `traceparent` header, or `None` if the header is malformed.
pub fn trace_id(traceparent: &str) -> Option<String> {
    let parent = parse_traceparent(traceparent);
    let span = parent.span();
    span.span_context().is_valid().then(|| span.span_context().trace_id().to_string())
}

/// The span of one request. The span ends when this value is dropped.
pub struct Span(trace::Span);

impl Span {
    /// Starts a span for the RPC `method`, such as "sandboxd.v1.CallService/Exec". Returns `None` if tracing
    /// is not configured or if `traceparent` does not have the sampled flag.
    pub fn begin(traceparent: &str, method: &str) -> Option<Self> {
        let tracer = TRACER.get()?;
        let parent = parse_traceparent(traceparent);
        let span = tracer
            .span_builder(method.to_owned())
            .with_kind(SpanKind::Server)
            .with_attributes([KeyValue::new("rpc.system", "grpc")]);
        parent.span().span_context().is_sampled().then(|| Self(span.start_with_context(tracer, &parent)))
    }

    /// Adds the ids that locate the request in the audit log. No other part of `entry` is exported.
    pub fn set_audit_ids(&mut self, entry: AuditEntry) {
        let names = [
            ("sandboxd.request", entry.id),
            ("sandboxd.run", entry.run),
            ("sandboxd.session", entry.session),
            ("sandboxd.tenant", entry.tenant),
        ];
        self.0.set_attributes(
            names
                .into_iter()
                .filter(|(_, value)| !value.is_empty())
                .map(|(name, value)| KeyValue::new(name, value)),
        );
    }

    /// Marks the span as failed. Only the error's reason code is exported, because its message may quote the
    /// request's arguments.
    pub fn set_error(&mut self, reason: &str) {
        self.0.set_status(Status::error(reason.to_owned()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_valid_header_has_a_trace_id() {
        let (trace, parent) = ("0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331");
        for flags in ["00", "01"] {
            assert_eq!(trace_id(&format!("00-{trace}-{parent}-{flags}")).as_deref(), Some(trace));
        }
        let zeros = "0".repeat(32);
        for header in ["", trace, &format!("ff-{trace}-{parent}-01"), &format!("00-{zeros}-{parent}-01")] {
            assert_eq!(trace_id(header), None, "{header}");
        }
    }
}
