//! Counts, for Prometheus.

use super::served::Served;
use crate::engine::Stats;
use axum::http::StatusCode;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::metrics::{family::Family, gauge::ConstGauge};
use prometheus_client::registry::Registry;
use std::{fmt, sync::Arc, time::Duration};
use tokio::sync::Semaphore;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Metrics {
    registry: Registry,
    responses: Family<[(&'static str, u16); 1], Counter>,
    pub answers: Counter,
    first_token: Histogram,
}

impl Metrics {
    pub fn new(model: Served, places: Arc<Semaphore>, max_queue: usize) -> Self {
        let (mut registry, responses, answers) =
            (Registry::with_prefix("llama_serve"), Family::default(), Counter::default());
        let first_token = Histogram::new(exponential_buckets(0.005, 2., 15));
        registry.register("responses", "HTTP responses, by status", responses.clone());
        registry.register("answers", "Answers that were begun", answers.clone());
        registry.register(
            "first_token_seconds",
            "From a request's arrival to its first token",
            first_token.clone(),
        );
        registry.register_collector(Box::new(ModelCounts { model, places, max_queue }));
        Self { registry, responses, answers, first_token }
    }

    pub fn count_response(&self, status: StatusCode) {
        self.responses.get_or_create(&[("code", status.as_u16())]).inc();
    }

    pub fn count_first_token(&self, waited: Duration) {
        self.first_token.observe(waited.as_secs_f64());
    }

    pub fn render(&self) -> Result<String, fmt::Error> {
        let mut page = String::new();
        text::encode(&mut page, &self.registry).map(|()| page)
    }
}

/// What the model and the queue count themselves.
#[derive(Debug)]
struct ModelCounts {
    model: Served,
    places: Arc<Semaphore>,
    max_queue: usize,
}

impl Collector for ModelCounts {
    #[rustfmt::skip]
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let count = |value: usize| Box::new(ConstCounter::new(value as u64)) as Box<dyn EncodeMetric>;
        let seconds = |time: Duration| Box::new(ConstCounter::new(time.as_secs_f64())) as _;
        let gauge = |value: usize| Box::new(ConstGauge::new(value as u64)) as _;
        let own = match &self.model {
            Served::Engine(engine) => {
                let stats @ Stats { cache, scheduler, prefill, decode, .. } = engine.stats();
                vec![
                    ("ended_answers", "Answers that finished, failed or were cancelled.", count(stats.ended_requests)),
                    ("running_answers", "Answers that are in the cache.", gauge(cache.sequences)),
                    ("generated_tokens", "Tokens that were sampled.", count(stats.generated_tokens)),
                    ("prefill_tokens", "Tokens of steps with a prompt.", count(prefill.tokens)),
                    ("prefill_seconds", "Time in those steps.", seconds(prefill.time)),
                    ("decode_seconds", "Time in the other steps.", seconds(decode.time)),
                    ("proposed_tokens", "Tokens that were drafted.", count(stats.proposed_tokens)),
                    ("accepted_tokens", "Drafted tokens that were right.", count(stats.accepted_tokens)),
                    ("encoded_images", "Images that went through the vision tower.", count(stats.encoded_images)),
                    ("prefix_hit_tokens", "Tokens that were found in the cache.", count(scheduler.prefix_hit_tokens)),
                    ("preemptions", "Times that an answer lost its blocks.", count(scheduler.preemptions)),
                    ("out_of_memory_steps", "Steps that ran out of memory and were rolled back.", count(stats.steps_out_of_memory)),
                    ("cache_blocks", "Blocks in the cache.", gauge(cache.total_blocks)),
                    ("used_cache_blocks", "Blocks that answers hold.", gauge(cache.used_blocks)),
                ]
            }
            Served::Embedder(embedder) => {
                let stats = embedder.stats();
                vec![
                    ("embedded_texts", "Texts, or pairs, that the model has read.", count(stats.texts)),
                    ("embedded_tokens", "Their tokens.", count(stats.tokens)),
                    ("batches", "Batches that they went in.", count(stats.batches)),
                    ("batch_seconds", "Time in those batches.", seconds(stats.time)),
                    ("waiting_texts", "Texts that are running or waiting.", gauge(stats.waiting_texts)),
                ]
            }
        };
        let taken = gauge(self.max_queue - self.places.available_permits());
        let mut all = own.into_iter().chain([("queue_places", "Places in the queue that are taken.", taken)]);
        all.try_for_each(|(name, help, metric)| {
            metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
        })
    }
}
