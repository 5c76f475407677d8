// Chooses each row's next token. src/kernel/call/sample.rs and steering.rs define the distribution.
//
// Contract: `summarize`, then `choose`, and with proposals `accept`, all with the same parameters.
// A row with NaN or without a finite maximum gives token 0 and a log-probability of NaN. A row that
// comes after a wrong proposal gets one of infinity.
// Tiling: `summarize` gives each slice of a row a block, which also applies the slice's steering.
// `choose` gives each row one, which for a greedy row only merges the summaries. If the likeliest
// tokens are wanted, a second block for each row finds those meanwhile. `accept` gives each row a
// thread. A draw reads only the runs of tokens that can matter: see `Peaks`.
#include "sample/cut_off.cuh"

constexpr int EACH = SAMPLE_SLICE / MAP_THREADS;

// Steers this thread's logits `x` of a slice, and records what has changed for `choose`.
template <class T> DEVICE void steer(const Logits<T> &logits, uint32_t slice, float (&x)[EACH]) {
  constexpr int WORDS = SAMPLE_SLICE / 32;
  __shared__ float tile[SAMPLE_SLICE];
  __shared__ uint32_t changed[WORDS];
  const SampleParams &p = logits.p;
  const SampleTask &task = logits.task;
  const uint32_t first_edit = logits.first_edit(slice), end = logits.first_edit(slice + 1);
  const uint32_t word = slice * WORDS + threadIdx.x;
  if (threadIdx.x < WORDS) {
    const bool listed = word < task.mask_words;
    changed[threadIdx.x] = listed         ? ~global<uint32_t>(p.tasks, task.mask_at + word)
                           : task.mask_at ? ~0u
                                          : 0u;
  }
  __syncthreads();
  UNROLL for (int i = 0; i < EACH; ++i) {
    const int at = threadIdx.x + i * MAP_THREADS;
    tile[at] = changed[at / 32] >> lane_id() & 1 ? -INFINITY : x[i];
  }
  __syncthreads();
  for (uint32_t i = first_edit + threadIdx.x; i < end; i += MAP_THREADS) {
    const LogitEdit edit = global<LogitEdit>(p.edits, i);
    const int at = edit.token % SAMPLE_SLICE;
    float logit = tile[at] + edit.bias;
    if (edit.token & REPEATED)
      logit = logit > 0.f ? logit / task.repetition : logit * task.repetition;
    global<float>(p.edited_logits, i) = tile[at] = logit - edit.off;
    atomicOr(&changed[at / 32], 1u << at % 32);
  }
  __syncthreads();
  if (threadIdx.x < WORDS) logits.changed(word) = changed[threadIdx.x];
  UNROLL for (int i = 0; i < EACH; ++i) x[i] = tile[threadIdx.x + i * MAP_THREADS];
}

template <class T>
DEVICE void record_peaks(const Logits<T> &logits, uint32_t slice, const float (&x)[EACH]) {
  const Peaks peaks(logits.p, logits.row);
  const int warp = threadIdx.x / WARP;
  Ranking strand{-FLT_MAX, 1.f / logits.task.temperature};
  UNROLL for (int i = 0; i < EACH; ++i) {
    const float peak = lanes_max(x[i]);
    if (lane_id() == 0)
      peaks.of_run(slice * Peaks::SLICE_RUNS + i * Peaks::SLICE_STRANDS + warp) = peak;
    strand.max = fmaxf(strand.max, peak);
  }
  float sum = 0.f;
  UNROLL for (float logit : x) sum += fast_exp(-strand.nats(logit));
  sum = lanes_sum(sum);
  if (lane_id() == 0) peaks.of_strand(slice * Peaks::SLICE_STRANDS + warp) = {strand.max, sum};
}

template <class T> DEVICE void summarize(const SampleParams &p) {
  const uint32_t slice = blockIdx.x % p.slices, first = slice * SAMPLE_SLICE + threadIdx.x;
  await_previous_kernel();
  const Logits<T> logits{p, blockIdx.x / p.slices};

  float x[EACH];
  const auto best = [&] {
    Key key = 0;
    UNROLL for (int i = 0; i < EACH; ++i) key = max(key, key_of(x[i], first + i * MAP_THREADS));
    return key;
  };
  Summary mine = Summary::empty();
  UNROLL for (int i = 0; i < EACH; ++i) x[i] = logits[first + i * MAP_THREADS];
  UNROLL for (float logit : x) mine.softmax.max = fmaxf(mine.softmax.max, logit);
  UNROLL for (float logit : x) mine.softmax.sum += fast_exp(logit - mine.softmax.max);
  mine.best_steered = mine.best = best();
  if (logits.task.bounds_at) steer(logits, slice, x), mine.best_steered = best();
  if (logits.task.temperature > 0.f) record_peaks(logits, slice, x);

  __shared__ Summary of_warp[MAP_THREADS / WARP];
  mine = mine.over_warp();
  if (lane_id() == 0) of_warp[threadIdx.x / WARP] = mine;
  __syncthreads();
  if (threadIdx.x >= WARP) return;
  mine = (lane_id() < MAP_THREADS / WARP ? of_warp[lane_id()] : Summary::empty()).over_warp();
  if (threadIdx.x == 0) logits.summary(slice) = mine;
}

// Two calls in a row must differ in `turn`, which spares a second barrier.
DEVICE Key block_max(Key mine, int turn) {
  __shared__ Key of_warp[2][SAMPLE_THREADS / WARP];
  mine = warp_max(mine);
  if (lane_id() == 0) of_warp[turn][threadIdx.x / WARP] = mine;
  __syncthreads();
  return warp_max(of_warp[turn][lane_id()]);
}

// A tournament. Each thread holds the best that is left of its slices, and when that has won, the
// whole block searches those slices for the next.
template <class T>
DEVICE void list_likeliest(const Logits<T> &logits, const Summary &row, uint2 *out) {
  const SampleParams &p = logits.p;
  const uint32_t count = row.is_sound() ? min(logits.task.top, p.vocab) : 0;
  Key mine = 0;
  for (uint32_t slice = threadIdx.x; slice < p.slices; slice += SAMPLE_THREADS)
    mine = max(mine, logits.summary(slice).best);
  for (uint32_t place = 0; place < count; ++place) {
    const Key winner = block_max(mine, 0);
    if (threadIdx.x == 0) out[place] = row.scored(token_of(winner), logit_of(winner));
    const uint32_t owner = token_of(winner) / SAMPLE_SLICE % SAMPLE_THREADS;
    Key next = 0;
    for (uint32_t slice = owner; slice < p.slices; slice += SAMPLE_THREADS) {
      UNROLL for (int i = 0; i < SAMPLE_SLICE; i += SAMPLE_THREADS) {
        const uint32_t token = slice * SAMPLE_SLICE + i + threadIdx.x;
        const Key key = key_of(logits[token], token);
        if (key < winner) next = max(next, key);
      }
    }
    next = block_max(next, 1);
    if (threadIdx.x == owner) mine = next;
  }
  for (uint32_t place = count + threadIdx.x; place < p.most_top; place += SAMPLE_THREADS)
    out[place] = {0, __float_as_uint(NAN)};
}

// Calls `finish(token)` on one thread.
template <class T, class Finish> DEVICE void draw(const Logits<T> &raw, float max, Finish finish) {
  const SampleTask &task = raw.task;
  const Ranking ranking{max, 1.f / task.temperature};
  SteeredLogits<T> logits{
      raw, ranking, {raw.p, raw.row}, min(Ranking::LAST_RANK, Ranking::rank_at(task.reach))};
  uint32_t &limit = logits.limit;
  const auto each_token = [&](auto visit) { logits.for_each(visit); };
  const auto weight = [&](float logit) { return ranking.weight(logit); };
  if (task.top_k < raw.p.vocab) {
    const auto one = [](float) { return 1ull; };
    const auto top_k = [&](Weight) { return Weight(task.top_k); };
    // No token under the k-th highest peak is among the k likeliest.
    const auto each_peak = [&](auto visit) {
      for (uint32_t i = threadIdx.x; i < logits.peaks.runs; i += SAMPLE_THREADS)
        visit(i, global<float>(logits.peaks.start, i));
    };
    limit = cut_off(each_peak, ranking, limit, 1, one, top_k);
    limit = cut_off(each_token, ranking, limit, 3, one, top_k);
  }
  if (task.top_p < 1.f) {
    Weight of_row = 0;
    if (limit == Ranking::LAST_RANK) {
      for (uint32_t i = threadIdx.x; i < raw.p.slices * Peaks::SLICE_STRANDS; i += SAMPLE_THREADS) {
        const ExpSum strand = logits.peaks.of_strand(i);
        of_row += ranking.weight(strand.max, strand.sum);
      }
      of_row = running_sum(of_row).total;
      // Even a whole row of tokens from here down would weigh less than what top-p leaves out.
      const float negligible = (1.f - task.top_p) * of_row / raw.p.vocab / 2;
      limit = min(limit, Ranking::rank_at(logf(Ranking::TOP_WEIGHT / negligible)));
    }
    limit = cut_off(each_token, ranking, limit, 3, weight, [&](Weight visited) {
      return Weight(ceil((of_row ? of_row : visited) * double(task.top_p)));
    });
  }

  const auto kept = [&](float logit) { return ranking.rank(logit) <= limit ? weight(logit) : 0; };
  Weight mine = 0;
  logits.for_each([&](uint32_t, float logit) { mine += kept(logit); });
  const Running sums = running_sum(mine);
  Weight point = __umul64hi(sums.total, Weight(task.draw) << 32) - sums.before;
  const bool has_it = point < mine;
  if (!__any_sync(ALL_LANES, has_it)) return;
  // Past the drawn token `point` wraps around, and stays larger than any weight.
  uint32_t drawn = 0;
  logits.for_each([&](uint32_t token, float logit) {
    if (point < kept(logit)) drawn = token;
    point -= kept(logit);
  });
  if (has_it) finish(drawn);
}

template <class T> DEVICE void choose(const SampleParams &p) {
  await_previous_kernel();
  const bool lists = blockIdx.x >= p.rows;
  const Logits<T> logits{p, lists ? blockIdx.x - p.rows : blockIdx.x};
  uint2 *const out = &global<uint2>(p.out, uint64_t(logits.row) * (1 + p.most_top));
  Summary row = Summary::empty();
  for (uint32_t slice = lane_id(); slice < p.slices; slice += WARP)
    row = row.merged(logits.summary(slice));
  row = row.over_warp();
  if (lists) return list_likeliest(logits, row, out + 1);

  const auto finish = [&](uint32_t token) { *out = row.scored(token, logits[token]); };
  const float max = logit_of(row.best_steered);
  if (!row.is_sound() || !isfinite(max)) {
    if (threadIdx.x == 0) *out = {0, __float_as_uint(NAN)};
  } else if (logits.task.temperature > 0.f) {
    draw(logits, max, finish);
  } else if (threadIdx.x == 0) {
    finish(logits.task.forced ? logits.task.forced - 1 : token_of(row.best_steered));
  }
}

// It reads tokens and writes log-probabilities, so no thread waits for another.
extern "C" __global__ void __launch_bounds__(MAP_THREADS)
    accept(const __grid_constant__ SampleParams p) {
  const uint32_t own = blockIdx.x * MAP_THREADS + threadIdx.x;
  const auto choice = [&](uint64_t row) { return &global<uint2>(p.out, row * (1 + p.most_top)); };
  await_previous_kernel();
  if (own >= p.rows) return;
  for (uint32_t row = own;;) {
    const SampleTask &task = global<SampleTask>(p.tasks, row);
    if (!task.proposed_after) return;
    row = task.proposed_after - 1;
    if (choice(row)->x != task.proposal) break;
  }
  choice(own)->y = __float_as_uint(INFINITY);
}

#define SAMPLE_KERNEL(NAME, T, THREADS)                                                            \
  extern "C" __global__ void __launch_bounds__(THREADS)                                            \
      NAME##_##T(const __grid_constant__ SampleParams params) {                                    \
    NAME<T>(params);                                                                               \
  }
#define SAMPLE(T) SAMPLE_KERNEL(summarize, T, MAP_THREADS) SAMPLE_KERNEL(choose, T, SAMPLE_THREADS)
SAMPLE(f32)
SAMPLE(f16)
SAMPLE(bf16)
