// Which queries and keys a block attends to. Lengths are read here, on the device, so a launch
// depends only on capacities and can be replayed.
//
// A row is one query token in one head of a KV head's group; a sequence's rows run through the
// heads first. Sequences of at most `short_len` queries are on the short schedule, which splits
// their contexts in proportion to their share of the batch's keys. The others are on the long
// schedule, in tiles of rows. Every function here must be called by a whole warp.
#pragma once
#include "common/index.cuh"
#include "common/sync.cuh"

struct Sequence {
  // Its keys are [context_start, context_len). Only packed sequences start past 0.
  int first_token, query_len, context_start, context_len;
  // False if a length or a start is out of range. Such a sequence has no keys and yields NaN.
  bool valid;

  // Query `token`'s own key.
  DEVICE int position(int token) const { return context_len - query_len + token; }

  // The keys that query `token` may see are [first_key, end_key).
  DEVICE int end_key(const AttentionParams &p, int token) const {
    return max(min(position(token) + 1 + p.ahead, context_len), context_start);
  }
  DEVICE int first_key(const AttentionParams &p, int token) const {
    return max(p.window ? position(token) + 1 - p.window : 0, context_start);
  }
  // The first key of the segment that holds `key`: see segments.cuh.
  DEVICE int segment_start(int key) const {
    return key - uint32_t(key - context_start) % SEGMENT_KEYS;
  }
  // Where the parts of a split context begin.
  DEVICE int split_start(const AttentionParams &p) const {
    return p.invariant ? segment_start(first_key(p, 0)) : first_key(p, 0);
  }
  DEVICE bool is_short(const AttentionParams &p) const { return query_len <= p.short_len; }
};

// Forces the starts to cover the query tensor exactly, whatever they hold.
DEVICE int query_start(const AttentionParams &p, int seq, bool &valid) {
  const RawIndex raw = load_index(p.query_starts, seq);
  const int start = seq == 0 ? 0 : seq < p.seqs && raw.below(p.tokens) ? raw.low : p.tokens;
  valid &= raw.high == 0 && raw.low == start;
  return start;
}

DEVICE Sequence load_sequence(const AttentionParams &p, int seq) {
  Sequence sequence{0, p.query_len, 0, p.capacity, true};
  if (p.context_lens.data) {
    const RawIndex len = load_index(p.context_lens, seq);
    sequence.context_len = len.low;
    sequence.valid = len.below(p.capacity + 1);
  }
  if (p.query_starts.data) {
    sequence.first_token = query_start(p, seq, sequence.valid);
    sequence.query_len = max(query_start(p, seq + 1, sequence.valid) - sequence.first_token, 0);
  }
  if (p.key_starts.data) {
    const RawIndex start = load_index(p.key_starts, seq), end = load_index(p.key_starts, seq + 1);
    sequence.context_start = start.low, sequence.context_len = end.low;
    sequence.valid &= end.below(p.packed_keys + 1) && start.below(end.low + 1);
  }
  if (!sequence.valid) sequence.context_start = sequence.context_len = 0;
  return sequence;
}

constexpr int UNSPLIT = -1;

struct Work {
  Sequence sequence;
  int seq, kv_head, value_slice;
  // Zero if the block has no work.
  int first_row, rows;
  int first_key, end_key;
  // Keys before this one may have left the cache.
  int first_held_key;
  // Keys in [first_common_key, end_common_key) are visible to every row.
  int first_common_key, end_common_key;
  // Where a part of a split context leaves its result, among those of all its parts.
  int slot, first_slot, parts;

  DEVICE void select_rows(const AttentionParams &p, int tile, int tile_rows) {
    first_row = tile * tile_rows;
    rows = min(sequence.query_len * int(p.group.value) - first_row, tile_rows);
    const int first_token = divide(first_row, p.group);
    const int last_token = divide(first_row + max(rows - 1, 0), p.group);
    first_key = sequence.first_key(p, first_token);
    end_key = sequence.end_key(p, last_token);
    first_common_key = sequence.first_key(p, last_token);
    end_common_key = sequence.end_key(p, first_token);
    slot = UNSPLIT, first_held_key = first_key;
    // Under batch invariance, tiles start at fixed positions, so a key's tile doesn't depend on the
    // query.
    if (p.invariant) first_key -= (first_key - sequence.context_start) % INVARIANT_KEYS;
  }

  // Where the parts of these rows count their arrivals. `context` tells the split contexts apart.
  DEVICE Address counter(const AttentionParams &p, int context) const {
    const int head = context * int(p.kv_heads.value) + kv_head;
    return p.arrivals + (head * int(p.row_tiles.value) + first_row / 16) * sizeof(uint32_t);
  }

  DEVICE int key_tiles(int tile_keys) const { return ceil_div(end_key - first_key, tile_keys); }
};

// A row of a Work, as a token of its sequence and a query head.
struct QueryRow {
  int token, head;

  DEVICE QueryRow(const AttentionParams &p, const Work &work, int row) {
    token = divide(work.first_row + row, p.group);
    head = work.first_row + row + (work.kv_head - token) * int(p.group.value);
  }
  DEVICE Address in(const Heads &tensor, const Work &work) const {
    return head_address(tensor, work.seq, work.sequence.first_token + token, head);
  }
};

DEVICE float of_head(const PerHead &numbers, int head) {
  return load_as_f32(numbers.data + head * numbers.stride, numbers.dtype);
}

// How the short schedule cuts up contexts. Parts take consecutive slots, in sequence order.
struct Splits {
  static constexpr int KEPT_ROUNDS = 2;
  const AttentionParams &p;
  int spans[KEPT_ROUNDS];
  float slots_per_key = 0.f;
  bool any = false;

  DEVICE explicit Splits(const AttentionParams &p) : p(p) {
    if (p.split_slots == 0) return;
    float total = 0.f;
    int longest = 0;
    // The first lengths are loaded together and kept in registers. Most batches have no more.
    UNROLL for (int round = 0; round < KEPT_ROUNDS; ++round) {
      const int seq = round * WARP + lane_id();
      spans[round] = span(min(seq, p.seqs - 1));
      if (seq >= p.seqs) spans[round] = 0;
    }
    UNROLL for (int keys : spans) total += keys, longest = max(longest, keys);
#pragma unroll 2
    for (int seq = KEPT_ROUNDS * WARP + lane_id(); seq < p.seqs; seq += WARP) {
      const int keys = span(seq);
      total += keys;
      longest = max(longest, keys);
    }
    UNROLL for (int step = WARP / 2; step > 0; step /= 2) {
      total += __shfl_xor_sync(ALL_LANES, total, step);
    }
    // The half slot absorbs rounding in both directions: an even share is not missed by a hair,
    // and the whole parts still add up to no more than the slots.
    const int shared_out = p.split_slots - (p.slots_cover_all ? p.seqs : 0);
    slots_per_key = __fdividef(shared_out + 0.5f, fmaxf(total, 1.f));
    any = __any_sync(ALL_LANES, p.invariant ? longest > SEGMENT_KEYS : parts_of(longest) > 0);
  }

  DEVICE int span(int seq) const {
    const Sequence sequence = load_sequence(p, seq);
    const bool ours = sequence.query_len > 0 && sequence.is_short(p);
    return ours ? sequence.context_len - sequence.split_start(p) : 0;
  }

  // Zero for a context that stays whole.
  DEVICE int parts_of(int keys) const {
    const int share = int(keys * slots_per_key) + p.slots_cover_all;
    if (p.invariant) {
      const int segments = ceil_div(keys, SEGMENT_KEYS);
      return segments > 1 && segments <= share ? segments : 0;
    }
    int parts = min(share, divide(keys, p.min_split_keys));
    // Where one block merges all the parts, merging should take no longer than computing one part.
    // A row of a part has as many bytes as a key and its value.
    if (p.arrivals) parts = min(parts, int(fast_sqrt(divide(keys, p.group))));
    return parts > 1 ? parts : 0;
  }

  struct Found {
    int seq, first_slot, parts;
  };

  // Finds the split sequence that owns slot `wanted` or, with BY_RANK, the `wanted`th split
  // sequence. If there is none, `parts` is zero and `first_slot` counts the slots in use.
  template <bool BY_RANK> DEVICE Found find(int wanted) const {
    int slots = 0, rank = 0;
    for (int first = 0; any && first < p.seqs; first += WARP) {
      int keys = spans[0];
      UNROLL for (int round = 1; round < KEPT_ROUNDS; ++round) {
        if (first == round * WARP) keys = spans[round];
      }
      const int seq = first + lane_id();
      if (first >= KEPT_ROUNDS * WARP) keys = seq < p.seqs ? span(seq) : 0;
      const int parts = parts_of(keys);
      int end = parts;
      UNROLL for (int step = 1; step < WARP; step *= 2) {
        const int before = __shfl_up_sync(ALL_LANES, end, step);
        if (lane_id() >= step) end += before;
      }
      end += slots;
      const unsigned split = __ballot_sync(ALL_LANES, parts > 0);
      const int ranks = rank + __popc(split << (WARP - 1 - lane_id()));
      if (const unsigned past = __ballot_sync(ALL_LANES, (BY_RANK ? ranks : end) > wanted)) {
        const int owner = __ffs(past) - 1;
        return {first + owner, __shfl_sync(ALL_LANES, end - parts, owner),
                __shfl_sync(ALL_LANES, parts, owner)};
      }
      slots = __shfl_sync(ALL_LANES, end, WARP - 1);
      rank += __popc(split);
    }
    return {0, slots, 0};
  }

  // The `wanted`th sequence among those that follow the parts. It may be past the last.
  DEVICE int whole(int wanted) const {
    if (!p.slots_cover_all || !any) return wanted;
    const unsigned unsplit = __ballot_sync(ALL_LANES, parts_of(spans[0]) == 0);
    return __popc(__ballot_sync(ALL_LANES, __popc(unsplit << (WARP - 1 - lane_id())) <= wanted));
  }

  // Parts and sequences together.
  DEVICE int pieces() const { return find<false>(INT_MAX).first_slot + p.seqs; }
};

// Parts of split contexts come first, being the longest items, then the whole ones. Items that
// read the same pages are neighbours. Parts begin on multiples of `key_step`.
DEVICE Work short_work(const AttentionParams &p, const Splits &splits, int item, int tile_rows,
                       int key_step) {
  Work work{};
  work.value_slice = split_off(item, p.value_slices);
  const int tile = split_off(item, p.row_tiles);
  work.kv_head = split_off(item, p.kv_heads);

  const Splits::Found found = splits.find<false>(item);
  work.seq = found.parts ? found.seq : splits.whole(item - found.first_slot);
  if (work.seq >= p.seqs) return work;
  work.sequence = load_sequence(p, work.seq);
  const int start = work.sequence.split_start(p), span = work.sequence.context_len - start;
  if (!work.sequence.is_short(p) || (!found.parts && splits.parts_of(span))) return work;

  work.select_rows(p, tile, tile_rows);
  if (found.parts) {
    const int steps = ceil_div(span, key_step), part = item - found.first_slot;
    const int each = steps / found.parts, extra = steps % found.parts;
    const auto edge = [&](int i) { return start + (i * each + min(i, extra)) * key_step; };
    work.first_key = max(work.first_key, edge(part));
    work.end_key = max(min(work.end_key, edge(part + 1)), work.first_key);
    work.end_common_key = min(work.end_common_key, work.end_key);
    work.slot = item, work.first_slot = found.first_slot, work.parts = found.parts;
  }
  return work;
}

// A section of KV heads is finished before the next begins, so that its keys stay in the L2 cache.
// Within it a sequence's last tiles, which see the most keys, come first.
DEVICE Work long_work(const AttentionParams &p, int item, int tile_rows) {
  Work work{};
  work.value_slice = split_off(item, p.value_slices);
  work.kv_head = split_off(item, p.section_heads);
  int tile = int(p.row_tiles.value) - 1 - split_off(item, p.row_tiles);
  work.kv_head += item * int(p.section_heads.value);

  if (p.query_starts.data) {
    // One spare tile for each sequence makes this monotonic without a prefix sum.
    const auto first_tile = [&](int seq) {
      bool valid = true;
      return query_start(p, seq, valid) * int(p.group.value) / tile_rows + seq;
    };
    for (int count = p.seqs; count > 1;) {
      const int step = ceil_div(count, WARP), offset = lane_id() * step;
      const bool reached = offset < count && first_tile(work.seq + offset) <= tile;
      const int skipped = (WARP - 1 - __clz(__ballot_sync(ALL_LANES, reached))) * step;
      work.seq += skipped;
      count = min(step, count - skipped);
    }
    tile -= first_tile(work.seq);
  } else {
    const int tiles = int(p.row_tiles.value) / p.seqs;
    work.seq = tile / tiles, tile %= tiles;
  }
  work.sequence = load_sequence(p, work.seq);
  if (!work.sequence.is_short(p)) work.select_rows(p, tile, tile_rows);
  return work;
}

// Waits for the previous kernel. No key can move until the lengths and then the table are read, so
// those start on their way before the wait.
DEVICE void await_lengths(const AttentionParams &p) {
  const uint32_t index = threadIdx.x * (LINE_BYTES / sizeof(uint32_t));
  if (p.block_tables.data && threadIdx.x < WARP) {
    const Address row = p.block_tables.data + blockIdx.x % p.seqs * p.table_row_stride;
    if (index < p.seqs) prefetch_line(p.context_lens.data + index * p.context_lens.stride);
    if (index < divide(p.capacity, p.block_size))
      prefetch_line(row + index * p.block_tables.stride);
  }
  // Decode blocks take the multiprocessors that a prefill leaves as it ends. One still waits, as
  // the next kernel waits for this one alone.
  p.follows_long &&blockIdx.x + 1 < gridDim.x ? release_next_kernel() : await_previous_kernel();
}

// The same, and finds this block's work on either schedule.
DEVICE Work await_work(const AttentionParams &p, int tile_rows, int key_step) {
  await_lengths(p);
  return p.schedule == SCHEDULE_SHORT ? short_work(p, Splits(p), blockIdx.x, tile_rows, key_step)
                                      : long_work(p, blockIdx.x, tile_rows);
}
