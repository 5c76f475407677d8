//! Golden prompts in seeded random mixes, with every feature of the engine at once. Each answer must match
//! its golden file, whatever shares its steps. A new feature of the engine belongs in `Mix`.

use crate::engine::events;
use crate::parallel::{group, outcomes};
use crate::support::goldens::{self, EXACT, Golden, LOSSY, ROUNDED, ROUTED, Stored};
use crate::support::*;
use anyhow::{Context, ensure};
use candle_fused::engine::*;
use candle_fused::models::{Decoder, Pretrained};
use candle_fused::{Sampling, Steering};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, rngs::StdRng};
use std::sync::Arc;

/// Numbers of requests. They lie on both sides of each size at which something changes: 8 for graphs' sizes
/// and few-token kernels, 16 for the block tables' transpose, 10, 24, 40 and 96 for the CPU's products, 32 for the
/// GPU's, 64 for the graphs' arena, 128 for a tile of tokens, and 256 for graphs and running sequences.
const COUNTS: [usize; 25] = [
    1, 2, 3, 7, 8, 9, 15, 16, 17, 24, 25, 31, 32, 33, 63, 64, 65, 96, 97, 128, 129, 255, 256, 257,
    300,
];
/// The same for a step's tokens, with 32 and 1024 for FP8 activations, and 2048 for the packed products.
const STEP_TOKENS: [usize; 25] = [
    3, 8, 9, 15, 16, 17, 24, 25, 32, 33, 63, 64, 65, 96, 97, 255, 256, 257, 512, 1023, 1024, 1025,
    2048, 2049, 4096,
];
const BLOCK_SIZES: [usize; 7] = [1, 4, 5, 16, 16, 17, 64];

#[derive(Clone, Copy, Debug)]
struct Mix {
    seed: u64,
    count: usize,
    step_tokens: usize,
    block_size: usize,
    max_sequences: usize,
    /// Whether the cache is too small for all requests, so that some are preempted.
    is_tight: bool,
    /// Whether no two requests have the same salt, so that every prompt is computed whole.
    is_unshared: bool,
    /// Whether a drafter that knows the answers takes the place of any built-in one.
    drafts: bool,
    always_drafts: bool,
    graphs: bool,
    launches_ahead: bool,
    batch_invariant: bool,
    ranks: usize,
}

impl Mix {
    /// With room for every request in one step, and with nothing else.
    fn plain(count: usize) -> Self {
        Self {
            seed: count as u64,
            count,
            step_tokens: 4096,
            block_size: 16,
            max_sequences: count,
            is_tight: false,
            is_unshared: false,
            drafts: false,
            always_drafts: true,
            graphs: true,
            launches_ahead: true,
            batch_invariant: false,
            ranks: 1,
        }
    }

    fn random(count: usize, step_tokens: usize, random: &mut StdRng, device: &Device) -> Self {
        Self {
            seed: random.random(),
            count,
            step_tokens,
            block_size: *BLOCK_SIZES.choose(random).unwrap(),
            max_sequences: *[256, 300].choose(random).unwrap(),
            is_tight: random.random_bool(0.4),
            is_unshared: false,
            drafts: random.random_bool(0.4),
            always_drafts: !count.is_multiple_of(3),
            graphs: random.random_bool(0.8),
            launches_ahead: random.random_bool(0.8),
            batch_invariant: random.random_bool(0.15),
            // Two ranks on one GPU need two processes: see `llama_paged::ranks`.
            ranks: if device.is_cpu() && random.random_bool(0.25) { 2 } else { 1 },
        }
    }
}

/// Proposes how a golden line goes on, and gets a quarter of the tokens wrong.
struct GoldenDrafter(Vec<Vec<u32>>, StdRng);

impl Drafter for GoldenDrafter {
    fn propose(&mut self, requests: &[Draft]) -> candle_core::Result<Vec<Vec<u32>>> {
        let Self(lines, random) = self;
        let rest = |request: &Draft| {
            let rest =
                lines.iter().find_map(|line| line.strip_prefix(request.tokens)).unwrap_or_default();
            rest.iter().map(|&token| token ^ u32::from(random.random_bool(0.25))).collect()
        };
        Ok(requests.iter().map(rest).collect())
    }
}

/// A golden line whose first `given` answer tokens are part of the prompt.
struct Case<'a> {
    line: &'a Golden,
    given: usize,
    wanted: usize,
    is_scored: bool,
    hidden_states: Option<HiddenStates>,
    /// These of the prompt's tokens are other ones, and come with the right ones' embeddings.
    embedded: std::ops::Range<usize>,
    /// Its reader leaves after so many tokens.
    read: usize,
}

impl<'a> Case<'a> {
    fn random(stored: &Stored, lines: &'a [Golden], random: &mut StdRng) -> Self {
        let line = lines.choose(random).unwrap();
        let len = line.tokens.len();
        let given =
            if stored.depends_on_prompt_length() { 0 } else { random.random_range(0..len / 2) };
        let wanted = if random.random_bool(0.7) {
            len - given
        } else {
            random.random_range(1..=len - given)
        };
        let read = if random.random_bool(0.05) { random.random_range(0..wanted) } else { wanted };
        // A scored prompt is rotated for its whole length, so past LongRoPE's limit it scores otherwise.
        let is_scored = random.random_bool(0.05) && !stored.model.contains("longrope");
        let hidden_states = random
            .random_bool(0.04)
            .then(|| *[HiddenStates::Last, HiddenStates::All].choose(random).unwrap());
        let start = random.random_range(0..line.prompt_tokens.len());
        let end = if !is_scored && random.random_bool(0.1) {
            random.random_range(start..=line.prompt_tokens.len())
        } else {
            start
        };
        Self { line, given, wanted, is_scored, hidden_states, embedded: start..end, read }
    }

    fn prompt(&self) -> Vec<u32> {
        [&self.line.prompt_tokens, &self.line.tokens[..self.given]].concat()
    }

    fn request(&self, embedding: Option<&Tensor>, random: &mut StdRng) -> Request {
        // Top-k 1 draws the greedy token, through the sampler's other path.
        let sampling = if random.random_bool(0.2) {
            Sampling::random(1., 0).top_k(1)
        } else {
            Sampling::greedy()
        };
        let mut request = Request::new(self.prompt());
        if let Some(table) = embedding.filter(|_| !self.embedded.is_empty()) {
            let mut prompt = self.prompt();
            let rows =
                table.index_select(&Tensor::new(&prompt[self.embedded.clone()], CPU).unwrap(), 0);
            prompt[self.embedded.clone()].fill(1);
            request = Request::new(prompt).embeddings(self.embedded.start, rows.unwrap());
        }
        self.hidden_states
            .into_iter()
            .fold(request, Request::hidden_states)
            .max_tokens(self.wanted)
            .sampling(sampling)
            .steering(Steering::new().top_logprobs(*[0, 0, 0, 2].choose(random).unwrap()))
            .prompt_logprobs(self.is_scored)
            .salt([random.random_range(0..8)])
    }

    /// The errors of its log-probabilities. Another token than the golden one passes only at a near tie.
    fn errors(&self, events: &[Event], tolerance: f64) -> Result<Vec<f64>> {
        let Golden { tokens, logprobs, margins, .. } = self.line;
        let scored = events.iter().take(1).flat_map(|first| first.prompt_logprobs.iter().rev());
        let mut errors = Vec::from_iter(
            scored
                .zip(logprobs[..self.given].iter().rev())
                .map(|(&got, want)| (f64::from(got) - want).abs()),
        );
        for (event, step) in events.iter().zip(self.given..) {
            let rows = match self.hidden_states {
                Some(HiddenStates::All) if step == self.given => self.prompt().len(),
                wanted => usize::from(wanted.is_some()),
            };
            ensure!(
                event.hidden_states.len() == rows,
                "step {step} has {} hidden states",
                event.hidden_states.len()
            );
            let error = (f64::from(event.logprob) - logprobs[step]).abs();
            if event.token != tokens[step] {
                ensure!(
                    margins[step] <= 2. * tolerance && error <= 3. * tolerance,
                    "step {step} is {event:?}"
                );
                return Ok(errors);
            }
            errors.push(error);
        }
        ensure!(events.len() == self.read, "{} tokens of {}", events.len(), self.read);
        Ok(errors)
    }
}

struct Subject<'a> {
    stored: &'a Stored,
    lines: Vec<Golden>,
    model: Arc<Decoder>,
    embedding: Option<Tensor>,
    dtype: DType,
    rounds_activations: bool,
    /// Of the answers so far.
    errors: Vec<f64>,
    /// Prefix hits, preemptions, accepted proposals, steps launched ahead, and proposals that followed a right guess, so far.
    features: [usize; 5],
}

impl<'a> Subject<'a> {
    fn load(stored: &'a Stored, dtype: DType, device: &Device) -> Result<Self> {
        let model = stored.open()?.load(dtype, device)?.into();
        Ok(Self {
            stored,
            lines: stored.lines()?,
            model,
            embedding: plain_embedding(stored),
            dtype,
            rounds_activations: false,
            errors: Vec::new(),
            features: [0; 5],
        })
    }

    fn rounding_activations(self, device: &Device) -> Result<Self> {
        let model = self.stored.open()?.round_activations(true).load(self.dtype, device)?;
        Ok(Self { model: model.into(), rounds_activations: true, ..self })
    }

    fn run(&mut self, mix: Mix) -> Result<()> {
        let context = format!("{} in {:?}: {mix:?}", self.stored.model, self.dtype);
        // A model that is split has no built-in drafter.
        if mix.ranks == 1 || self.stored.golden.contains("/drafters/") {
            return self.serve(self.model.clone(), mix).context(context);
        }
        let (path, dtype, rounds) =
            (self.stored.model.clone(), self.dtype, self.rounds_activations);
        let share = move |group| {
            Pretrained::open(&path)?.round_activations(rounds).split(&group)?.load(dtype, CPU)
        };
        let of_other = share.clone();
        let (first, others) = group(mix.ranks, move |group| follow(of_other(group)?))?;
        self.serve(share(first)?.into(), mix).context(context)?;
        Ok(outcomes(others).into_iter().try_for_each(|outcome| outcome)?)
    }

    fn serve(&mut self, model: Arc<Decoder>, mix: Mix) -> Result<()> {
        let random = &mut Random::new(mix.seed).0;
        let cases =
            Vec::from_iter((0..mix.count).map(|_| Case::random(self.stored, &self.lines, random)));
        let mut lengths =
            Vec::from_iter(cases.iter().map(|case| case.prompt().len() + case.wanted));
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        lengths[1..].iter_mut().filter(|_| mix.is_tight).for_each(|len| *len /= 8);
        let config = EngineConfig::new()
            .room_for(lengths)
            .block_size(mix.block_size)
            .max_batch_tokens(mix.step_tokens)
            .max_sequences(mix.max_sequences)
            .graphs(mix.graphs)
            .launch_ahead(mix.launches_ahead)
            .batch_invariant(mix.batch_invariant)
            .always_draft(mix.always_drafts);
        let whole = self.lines.iter().map(|line| [&line.prompt_tokens[..], &line.tokens].concat());
        let engine = match mix.drafts {
            true => {
                Engine::with_drafter(model, GoldenDrafter(whole.collect(), random.clone()), config)?
            }
            false => Engine::new(model, config)?,
        };

        let tolerance = match self.dtype {
            DType::F32 if !self.rounds_activations => EXACT,
            _ if self.stored.has_router() => f64::INFINITY,
            _ if self.stored.model.contains("fp8") && mix.step_tokens > 32 => LOSSY,
            _ => ROUNDED,
        };
        let requests = cases.iter().enumerate().map(|(index, case)| {
            let request = case.request(self.embedding.as_ref(), random);
            if mix.is_unshared { request.salt(index.to_le_bytes()) } else { request }
        });
        let generations = engine.submit_all(Vec::from_iter(requests));
        for (index, (case, generation)) in cases.iter().zip(generations).enumerate() {
            let events = generation?.take(case.read).collect::<Result<Vec<_>, _>>()?;
            let errors =
                case.errors(&events, tolerance).with_context(|| format!("request {index}"))?;
            ensure!(
                errors.iter().all(|&error| error <= tolerance),
                "request {index} is off by {errors:?}"
            );
            self.errors.extend(errors);
        }
        let Stats { scheduler, proposed_tokens, accepted_tokens, steps_launched_ahead, .. } =
            engine.stats();
        let used = [
            scheduler.prefix_hit_tokens,
            scheduler.preemptions,
            accepted_tokens,
            steps_launched_ahead,
            if mix.drafts || mix.always_drafts { 0 } else { proposed_tokens },
        ];
        self.features.iter_mut().zip(used).for_each(|(total, more)| *total += more);
        self.check_mean()
    }

    /// A mean of a few errors says little, so they are pooled until there are enough.
    fn check_mean(&mut self) -> Result<()> {
        if let count @ 200.. = self.errors.len() {
            let mean = self.errors.drain(..).sum::<f64>() / count as f64;
            ensure!(mean < ROUTED, "the mean error is {mean}");
        }
        Ok(())
    }
}

/// The table of a folder whose first layer takes its rows as they are.
fn plain_embedding(stored: &Stored) -> Option<Tensor> {
    let is_scaled = ["gemma", "granite"].iter().any(|family| stored.model.contains(family));
    let mut tensors =
        candle_core::safetensors::load(format!("{}/model.safetensors", stored.model), CPU).ok()?;
    tensors.remove("model.embed_tokens.weight").filter(|_| !is_scaled)
}

/// On a GPU, f32 has general kernels, and half precision the tuned ones.
fn dtypes(device: &Device) -> &'static [DType] {
    if device.is_cpu() { &[DType::F32] } else { &[DType::F32, DType::BF16] }
}

/// Each model gets every `stride`th count, and one of the step sizes with it.
fn run_mixes(models: &[Stored], stride: usize, device: &Device) -> Result<()> {
    let (mut random, mut features) = (Random::new(models.len() as u64).0, [0; 5]);
    for (index, stored) in models.iter().enumerate() {
        for &dtype in dtypes(device) {
            let (mut subject, mut sizes) = (Subject::load(stored, dtype, device)?, STEP_TOKENS);
            // A large batch in small steps would never have many sequences in one.
            sizes[..9].shuffle(&mut random);
            sizes[9..].shuffle(&mut random);
            for (count, step_tokens) in
                COUNTS.into_iter().zip(sizes).skip(index % stride).step_by(stride)
            {
                subject.run(Mix::random(count, step_tokens, &mut random, device))?;
            }
            features.iter_mut().zip(subject.features).for_each(|(total, more)| *total += more);
        }
    }
    let [hits, preemptions, accepted, ahead, after_guesses] = features;
    assert_eq!(after_guesses > 0, models.iter().any(|stored| stored.golden.contains("/drafters/")));
    assert!(hits > 0 && preemptions > 0 && accepted > 0 && ahead > 0, "{features:?}");
    Ok(())
}

/// A stored folder, with room for longer sequences than its config has.
fn lengthened(name: &str, dtype: DType, device: &Device) -> Result<Arc<Decoder>> {
    let folder = Stored::named(name).model;
    let mut config: serde_json::Value =
        serde_json::from_slice(&std::fs::read(format!("{folder}/config.json"))?)?;
    config["max_position_embeddings"] = 4096.into();
    let weights = candle_fused::safetensors::Safetensors::open(folder)?;
    Ok(Pretrained::from_checkpoint(&config.to_string(), weights)?.load(dtype, device)?.into())
}

on_each_device! {
    own_gpu:

    fn of_every_dense_family(device) {
        run_mixes(&goldens::dense_families(), 1, device)?;
    }

    fn of_every_mixture_of_experts(device) {
        run_mixes(&goldens::mixtures(), 1, device)?;
    }

    fn of_every_built_in_drafter(device) {
        run_mixes(&goldens::with_drafters(), 1, device)?;
    }

    fn of_every_format(device) {
        run_mixes(&[goldens::low_bit(), goldens::quantized()].concat(), 5, device)?;
    }

    // A GPU rounds only in a build for a GeForce card, and only in a step of more than 64 tokens. The int8 kernel's tiles have 128 tokens.
    fn with_rounded_activations(device) {
        let random = &mut Random::new(5).0;
        for stored in [goldens::low_bit(), goldens::quantized(), goldens::mixtures(), goldens::dense_families()].concat() {
            let mut subject = Subject::load(&stored, *dtypes(device).last().unwrap(), device)?.rounding_activations(device)?;
            for count in [1, 9, 65] {
                let step_tokens = *STEP_TOKENS.choose(random).unwrap();
                subject.run(Mix::random(count, step_tokens, random, device))?;
            }
            for step_tokens in [64, 65, 128, 129] {
                subject.run(Mix { step_tokens, is_unshared: true, ..Mix::plain(16) })?;
            }
        }
    }

    // With a context no longer than its period, Ministral 3 leaves the scaling of its queries out.
    fn a_short_context_changes_no_answer(device) {
        let stored = goldens::dense_families().into_iter().find(|stored| stored.model.ends_with("ministral3")).unwrap();
        let mut subject = Subject::load(&stored, DType::F32, device)?;
        let config: serde_json::Value = serde_json::from_slice(&std::fs::read(format!("{}/config.json", stored.model))?)?;
        let period = config["rope_parameters"]["original_max_position_embeddings"].as_u64().unwrap() as usize;
        subject.model = Pretrained::open(&stored.model)?.max_context(period).load(DType::F32, device)?.into();
        subject.lines.retain(|line| line.prompt_tokens.len() + 2 <= period);
        subject.lines.iter_mut().for_each(|line| line.tokens.truncate(period - line.prompt_tokens.len()));
        subject.run(Mix::plain(20))?;
    }

    // In a random mix, a step need not hold all of the requests. Attention splits contexts for up to 1024.
    fn steps_of_just_so_many_sequences(device) {
        for stored in ["tiny-gemma3", "tiny-qwen3.5", "experts/gpt-oss"].map(Stored::named) {
            let mut subject = Subject::load(&stored, *dtypes(device).last().unwrap(), device)?;
            subject.lines.retain(|line| line.prompt_tokens.len() <= 20);
            for count in COUNTS.into_iter().chain([1023, 1024, 1025]) {
                subject.run(Mix { step_tokens: 1 << 15, ..Mix::plain(count) })?;
            }
        }
    }

    // A random mix may never fill a step. These prompts fill the first, on both sides of three sizes at which a packed product changes its kernel.
    fn steps_of_just_so_many_tokens(device) {
        for stored in [goldens::quantized(), vec![Stored::named("experts/gpt-oss")]].concat() {
            let mut subject = Subject::load(&stored, *dtypes(device).last().unwrap(), device)?;
            let longest = subject.lines.iter().map(|line| line.prompt_tokens.len()).max().unwrap();
            subject.lines.retain(|line| line.prompt_tokens.len() == longest);
            for step_tokens in [64usize, 65, 1024, 1025, 2048, 2049] {
                subject.run(Mix { step_tokens, is_unshared: true, ..Mix::plain(step_tokens.div_ceil(longest)) })?;
            }
        }
    }

    // No golden prompt is so long. The contexts pass 64 keys for a tile, 192 for a split, 256 for a saved
    // state and for scored chunks, 1024, and 2048 for the graphs of short ones. The reference is one whole pass on the CPU.
    fn contexts_that_grow_past_each_constant(device) {
        let mut random = Random::new(9).0;
        let text = Vec::from_iter((0..2060).map(|_| random.random_range(0..200)));
        for name in ["tiny-llama3", "tiny-gemma4", "tiny-qwen3.5"] {
            let lens = [61, 125, 189, 253, 269, 285, 509, 1021, 2045];
            let forced = |len: usize| [&text[..len], &[7; 7]].concat();
            let alone = Engine::new(lengthened(name, DType::F32, CPU)?, EngineConfig::new().room_for(vec![2060]).max_batch_tokens(4096))?;
            let scored = events(&alone, lens.map(|len| Request::new(forced(len)).max_tokens(1).prompt_logprobs(true)))?;
            // The forced token is an unlikely one, whose log-probability bf16 blurs. f16 takes the same
            // kernels with three more bits.
            let cases = [(DType::F32, EXACT), (DType::F16, ROUNDED / 4.)];
            for &(dtype, tolerance) in &cases[..dtypes(device).len()] {
                let engine = Engine::new(lengthened(name, dtype, device)?, EngineConfig::new().room_for(vec![2060; 9]).max_batch_tokens(200))?;
                let request = |len: usize| Request::new(text[..len].to_vec()).max_tokens(7).steering(Steering::new().allowed_tokens(vec![7]));
                let singly = lens.map(|len| anyhow::Ok(events(&engine, [request(len).salt("alone")])?.remove(0)));
                for answers in [singly.into_iter().collect::<Result<_>>()?, events(&engine, lens.map(request))?] {
                    for ((len, want), got) in lens.iter().zip(&scored).zip(answers) {
                        let pairs = got.iter().zip(&want[0].prompt_logprobs[len - 1..]);
                        let errors = Vec::from_iter(pairs.map(|(got, want)| f64::from(got.logprob - want).abs()));
                        assert!(errors.len() == 7 && errors.iter().all(|&e| e <= tolerance), "{name} {dtype:?} {len}: {errors:?}");
                    }
                }
            }
        }
    }
}
