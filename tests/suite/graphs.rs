//! Graphs against eager runs, on a one-layer model of our ops and candle's.

use crate::support::*;
use candle_fused::scheduler::{Request, Scheduler};
use candle_fused::*;
use rand::Rng;

const VOCAB: u32 = 96;

struct Tiny {
    embedding: Weight,
    qkv: Linear,
    head: Tensor,
    rope: RopeTable,
}

impl Tiny {
    fn new(device: &Device) -> Result<Self> {
        let mut random = Random::new(1);
        let mut matrix = |shape: &[usize], deviation| {
            anyhow::Ok(random.tensor(shape, deviation, DType::F16)?.to_device(device)?)
        };
        Ok(Self {
            embedding: Weight::dense(matrix(&[VOCAB as usize, 128], 1.)?)?,
            qkv: Linear::new(lowbit::Format::Q1_0.quantize(&matrix(&[256, 128], 0.15)?)?, None),
            head: matrix(&[128, VOCAB as usize], 0.1)?,
            rope: RopeTable::new(&RopeConfig::new(64, 1e4), 4200, device)?,
        })
    }

    fn cache(&self, blocks: usize) -> Result<PagedKvCache> {
        Ok(PagedKvCache::new(
            CacheConfig::gqa(1, 1, 64).num_blocks(blocks),
            DType::F16,
            self.head.device(),
        )?)
    }

    fn forward(&self, step: &Step) -> candle_core::Result<Tensor> {
        let hidden = self.embedding.embed(step.token_ids()?, DType::F16)?;
        let qkv = self.qkv.forward(&hidden)?.reshape(((), 4, 64))?;
        let attended = step.attend_qkv(0, &qkv, None, &self.rope, &AttentionOptions::new(0.125))?;
        // A strided candle op, which uploads its dimensions.
        let swapped = attended.transpose(1, 2)?.flatten_from(1)?;
        step.last_tokens(&swapped)?.matmul(&self.head)
    }
}

on_each_device! {
    own_gpu:

    fn replays_follow_growing_contexts_and_changing_batches(device) {
        let model = Tiny::new(device)?;
        // With `afresh`, each step computes its sequences whole, in a new cache.
        let run = |max_batch, afresh: bool| -> Result<(Vec<Tensor>, usize)> {
            let mut histories = vec![Vec::new(); 11];
            let (mut cache, mut outputs) = (model.cache(300)?, Vec::new());
            let mut graphs = DecodeGraphs::new(|step| model.forward(step)).max_batch(max_batch);
            let seqs: Vec<SeqId> = (0..11).map(|_| cache.add_sequence()).collect();
            let tokens: Vec<u32> = (0..4200).map(|i| i * 7 % VOCAB).collect();
            // The first sequence decodes at lengths 15, 16, 17 and 4097.
            let steps = [(1, 14), (1, 1), (1, 1), (1, 1), (1, 4079), (1, 1), (3, 1), (4, 1), (11, 1), (9, 1), (1, 1)];
            for (i, (batch, count)) in steps.into_iter().enumerate() {
                let batch: Vec<_> = seqs[..batch].iter().zip(i..).map(|(&seq, first)| (seq, &tokens[first..first + count])).collect();
                histories.iter_mut().zip(&batch).for_each(|(history, (_, new))| history.extend_from_slice(new));
                outputs.push(if afresh {
                    let mut cache = model.cache(300)?;
                    let whole = Vec::from_iter(histories[..batch.len()].iter().map(|history| (cache.add_sequence(), &history[..])));
                    model.forward(&cache.begin_token_step(&whole)?)?
                } else {
                    graphs.step(&mut cache, &batch)?
                });
                poison(device)?;
            }
            Ok((outputs, graphs.captures()))
        };
        // The CPU has no graphs, so there the eager run would be the same run.
        let ((replayed, captures), (eager, none)) = (run(256, false)?, run(0, device.is_cpu())?);
        // One sequence has a graph for short contexts too.
        assert_eq!((captures, none), (if device.is_cuda() { 4 } else { 0 }, 0));
        for (replayed, eager) in replayed.iter().zip(&eager) {
            // Padding and capacity change the order of some sums.
            assert!(values(&(replayed - eager)?.abs()?.max_all()?)?[0] < 4e-3);
        }
    }

    fn a_result_of_candles_ops_may_be_strided_or_large(device) {
        let model = Tiny::new(device)?;
        let strided = |logits: Tensor| logits.narrow(1, 3, 90);
        // A row has 3 MiB, and the graphs' arena treats results of over 4 MiB differently.
        let large = |logits: Tensor| logits.unsqueeze(1)?.broadcast_as((logits.dim(0)?, 1 << 14, VOCAB as usize))?.flatten_from(1);
        for end in [strided, large] {
            let mut plain = DecodeGraphs::new(|step| model.forward(step)).max_batch(2);
            let mut ended = DecodeGraphs::new(|step| end(model.forward(step)?)).max_batch(2);
            let mut caches = [model.cache(2)?, model.cache(2)?];
            let seqs = caches.each_mut().map(|cache| [(); 2].map(|()| cache.add_sequence()));
            for (count, tokens) in [(2, [5, 6]), (1, [7, 8]), (2, [9, 10])] {
                let batches = seqs.map(|seqs| Vec::from_iter(seqs.into_iter().zip(tokens.chunks(1)).take(count)));
                let wanted = end(plain.step(&mut caches[0], &batches[0])?)?;
                assert!(values(&ended.step(&mut caches[1], &batches[1])?)? == values(&wanted)?, "{wanted:?}");
            }
            assert_eq!((ended.warning(), ended.captures()), (None, if device.is_cuda() { 2 } else { 0 }));
        }
    }

    fn a_failed_step_rolls_back(device) {
        let model = Tiny::new(device)?;
        let mut cache = model.cache(2)?;
        let seq = cache.add_sequence();
        let mut failing = DecodeGraphs::new(|step| model.forward(step)?.narrow(1, 0, 500));
        assert_error(failing.step(&mut cache, &[(seq, &[1])]), &["narrow"]);
        assert_eq!((cache.sequence_len(seq)?, cache.usage().used_blocks), (0, 0));
        let mut graphs = DecodeGraphs::new(|step| model.forward(step));
        assert_eq!(graphs.step(&mut cache, &[(seq, &[1])])?.dims(), [1, 96]);
        if device.is_cuda() {
            let mut other = model.cache(2)?;
            let seq = other.add_sequence();
            assert_error(graphs.step(&mut other, &[(seq, &[1])]), &["another cache"]);
        }
    }

    fn many_requests_leave_nothing_behind(device) {
        let (model, Random(mut rng)) = (Tiny::new(device)?, Random::new(2));
        let (mut cache, mut scheduler) = (model.cache(40)?, Scheduler::new(256).max_sequences(48));
        let mut graphs = DecodeGraphs::new(|step| model.forward(step));
        let mut memory = Vec::new();
        for _ in 0..10 {
            let mut submit = |_| {
                let shared = vec![rng.random_range(0..4); 16 * rng.random_range(0..3)];
                let own: Vec<u32> = (0..rng.random_range(1..30)).map(|_| rng.random_range(0..VOCAB)).collect();
                scheduler.submit(&cache, Request::new([shared, own].concat(), rng.random_range(1..30)))
            };
            let ids = (0..if device.is_cuda() { 1000 } else { 60 }).map(&mut submit).collect::<Result<Vec<_>, _>>()?;
            while !scheduler.is_idle() {
                let plan = scheduler.plan(&mut cache)?;
                let settings = vec![Sampling::random(1., rng.random()).top_p(0.9); plan.entries().len()];
                let samples = sample(&graphs.step(&mut cache, &plan.batch())?, &settings)?;
                for (entry, sample) in plan.entries().iter().zip(samples).filter(|(entry, _)| entry.wants_token) {
                    assert!(sample.logprob.is_finite());
                    scheduler.append(&mut cache, entry.request, sample.token)?;
                }
                scheduler.remove(&mut cache, ids[rng.random_range(0..ids.len())])?;
            }
            assert_eq!((cache.usage().free_blocks, cache.usage().sequences), (40, 0));
            memory.push((graphs.captures(), free_memory(device)?));
        }
        assert!(scheduler.stats().preemptions > 0 && scheduler.stats().prefix_hit_tokens > 0);
        if device.is_cpu() {
            return Ok(());
        }
        let settled: Vec<_> = memory.iter().filter(|round| round.0 == memory[9].0).collect();
        assert!(settled.len() >= 5 && settled[1..].iter().all(|round| round.1 >= settled[0].1), "{memory:?}");
    }
}

fn free_memory(device: &Device) -> Result<usize> {
    device.synchronize()?;
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) => Ok(gpu.cuda_stream().context().mem_get_info()?.0),
        _ => Ok(0),
    }
}

#[cfg(feature = "cuda")]
#[test]
fn cuda_survives_what_cannot_be_captured() -> Result<()> {
    let _gpu = own_gpu();
    let device = &Device::new_cuda(0)?;
    let (x, calls) = (Tensor::new(&[0f32, 0.], device)?, std::cell::Cell::new(0f32));
    let sound = || -> Result<()> {
        let mut graph = Graph::capture(device, || ops::softmax_last_dim(&x)? * 2.)?;
        assert_eq!([values(&graph.replay()?)?, values(&graph.replay()?)?], [[1., 1.]; 2]);
        Ok(())
    };
    let offenders: [Op<()>; 4] = [
        &|y| y.to_vec1::<f32>().map(drop),
        &|y| y.device().synchronize(),
        &|y| Tensor::new(calls.replace(calls.get() + 1.), y.device()).map(drop),
        &|y| Graph::capture(y.device(), || ops::silu(y)).map(drop),
    ];
    for offend in offenders {
        sound()?;
        let work = || ops::silu(&(&x + 1.)?).and_then(|y| offend(&y).map(|()| y));
        assert_error(Graph::capture(device, work), &["cannot capture a CUDA graph"]);
    }
    sound()?;
    let tracking = &Device::new_cuda_with_stream(0)?;
    assert_error(
        Graph::capture(tracking, || Tensor::zeros(1, DType::F32, tracking)),
        &["disable_event_tracking"],
    );
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn cuda_graphs_outlast_the_growth_of_their_scratch() -> Result<()> {
    use crate::support::paged_case::PagedCase;
    use candle_core::quantized::{GgmlDType, QTensor};
    let _gpu = own_gpu();
    let (device, workspace) = (&Device::new_cuda(0)?, Workspace::new());
    let inputs = |len| PagedCase::new(&[]).placed(&PagedCase::new(&[(1, len)]).inputs()?, device);
    let dense = Random::new(1).tensor(&[64, 1024], 0.03, DType::F32)?.to_device(device)?;
    let quantized =
        Linear::new(Weight::quantized(QTensor::quantize(&dense, GgmlDType::Q4_0)?)?, None);
    let work = |x: &[Tensor], tokens| {
        let batch = paged::PagedBatch::new(&x[3], &x[4]).workspace(&workspace);
        let attended =
            paged::paged_attention_with(&x[0], &x[1], &x[2], &batch, &AttentionOptions::new(0.1))?;
        quantized.forward(&attended.flatten_from(1)?.broadcast_as((tokens, 1024))?)
    };
    let (small, large) = (inputs(300)?, inputs(5000)?);
    let mut graph = Graph::capture(device, || work(&small, 12))?;
    let (before, bytes) = (bits(&graph.replay()?)?, workspace.bytes());
    work(&large, 4000)?;
    poison(device)?;
    assert!(workspace.bytes() > bytes && bits(&graph.replay()?)? == before);
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn cuda_a_capture_runs_no_live_step() -> Result<()> {
    let _gpu = own_gpu();
    let device = &Device::new_cuda(0)?;
    let (model, total) = (Tiny::new(device)?, Tensor::zeros(1, DType::U32, device)?);
    let mut graphs = DecodeGraphs::new(|step| {
        total.slice_set(&(&total + step.token_ids()?.sum_keepdim(0)?)?, 0, 0)?;
        model.forward(step)
    });
    let mut cache = model.cache(8)?;
    let seqs = [(); 3].map(|()| cache.add_sequence());
    for count in [1, 3, 2, 3] {
        graphs
            .step(&mut cache, &Vec::from_iter(seqs[..count].iter().map(|&seq| (seq, &[5][..]))))?;
    }
    assert_eq!((total.to_vec1::<u32>()?, graphs.captures()), (vec![45], 3));
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn cuda_a_size_that_cannot_be_captured_runs_eagerly() -> Result<()> {
    let _gpu = own_gpu();
    let device = &Device::new_cuda(0)?;
    let (model, runs) = (Tiny::new(device)?, std::cell::Cell::new(0));
    let mut graphs = DecodeGraphs::new(|step| {
        runs.set(runs.get() + 1);
        if step.positions().elem_count() == 2 {
            device.synchronize()?;
        }
        model.forward(step)
    });
    let mut cache = model.cache(8)?;
    let [a, b] = [(); 2].map(|()| cache.add_sequence());
    let alone = graphs.step(&mut cache, &[(a, &[5])])?;
    assert_eq!((graphs.warning(), runs.take()), (None, 2));
    for expected_runs in [3, 1] {
        cache.truncate(b, 0)?;
        let both = graphs.step(&mut cache, &[(a, &[6]), (b, &[5])])?;
        assert!(values(&(both.get(1)? - alone.get(0)?)?.abs()?.max_all()?)?[0] < 4e-3);
        assert_eq!(runs.take(), expected_runs);
    }
    assert!(graphs.warning().is_some_and(|text| text.contains("cannot capture")));
    assert_eq!((graphs.captures(), cache.sequence_len(a)?), (1, 3));
    Ok(())
}

/// A hundred results of 1 MiB at the largest size, and logits of 64 MiB.
#[cfg(feature = "cuda")]
struct Deep(Weight, Linear);

#[cfg(feature = "cuda")]
impl Deep {
    fn new(device: &Device) -> Result<Self> {
        let weight =
            |rows| anyhow::Ok(Weight::dense(filled(0.5, &[rows, 2048], DType::F16, device)?)?);
        Ok(Self(weight(8)?, Linear::new(weight(1 << 17)?, None)))
    }
}

#[cfg(feature = "cuda")]
impl engine::Model for Deep {
    fn info(&self) -> engine::ModelInfo {
        engine::ModelInfo::new(
            CacheConfig::gqa(8, 8, 128),
            1 << 17,
            4096,
            DType::F16,
            &self.0.device(),
        )
    }

    fn forward(&self, step: &Step) -> candle_core::Result<Tensor> {
        let embedded = self.0.embed(step.token_ids()?, DType::F16)?;
        let hidden = (0..100).try_fold(embedded, |x, _| ops::silu(&x))?;
        self.1.forward(&step.last_tokens(&hidden)?)
    }
}

#[cfg(feature = "cuda")]
#[test]
fn cuda_an_engine_short_of_memory_captures_every_size_beside_a_large_cache() -> Result<()> {
    use engine::{Engine, EngineConfig, Request};
    let _gpu = own_gpu();
    let (device, left) = (&Device::new_cuda(0)?, 4 << 30);
    let model = Deep::new(device)?;
    let _taken = Tensor::zeros(free_memory(device)? - left, DType::U8, device)?;
    let engine = Engine::new(model, EngineConfig::new())?;
    let requests = (1..=256).map(|count| Request::new(vec![1; 20]).max_tokens(count));
    for generation in engine.submit_all(requests) {
        generation?.try_for_each(|event| event.map(drop))?;
    }
    let cache = engine.stats().cache;
    assert_eq!(engine.warning(), None);
    assert!(cache.total_blocks * cache.block_bytes > left / 100 * 85, "{cache:?}");
    Ok(())
}
