// Runs llama.cpp on a GGUF file, with all layers on the GPU, flash attention and CUDA graphs.
//
//   llama_cpp_bench MODEL                    loads it, and runs one token
//   llama_cpp_bench MODEL BATCH CONTEXT ...  prints tokens/s in prefill and in decode for each pair
//   llama_cpp_bench MODEL decode             for each line "N TOKEN..." of stdin, prints the
//                                            log-probability of each token after the first N,
//                                            which go in one at a time, as in generation
//   llama_cpp_bench MODEL prefill            the same, with each line in one batch
//
// In a timing, tokens are random and nothing is sampled. Of two rounds, the second counts. On the
// CPU it takes every core, or as many as the variable THREADS says.
#include "llama.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <iterator>
#include <sstream>
#include <thread>
#include <vector>

constexpr int CHUNK = 2048, GENERATED = 128;

static double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

struct Session {
  llama_context *context;
  llama_batch batch = llama_batch_init(CHUNK, 0, 1);

  Session(llama_model *model, int sequences, int length) {
    auto params = llama_context_default_params();
    params.n_ctx = sequences * (length + 256);
    params.n_seq_max = sequences;
    params.n_batch = params.n_ubatch = CHUNK;
    const char *threads = getenv("THREADS");
    params.n_threads = threads ? atoi(threads) : std::thread::hardware_concurrency();
    params.n_threads_batch = params.n_threads;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    context = llama_init_from_model(model, params);
    if (!context) exit(2);
  }
  ~Session() { llama_batch_free(batch), llama_free(context); }

  void add(int token, int position, int sequence, bool wants_logits) {
    if (batch.n_tokens == CHUNK) queue();
    const int i = batch.n_tokens++;
    batch.token[i] = token, batch.pos[i] = position, batch.logits[i] = wants_logits;
    batch.n_seq_id[i] = 1, batch.seq_id[i][0] = sequence;
  }
  void queue() {
    if (llama_decode(context, batch)) exit(3);
    batch.n_tokens = 0;
  }
  void run() { queue(), llama_synchronize(context); }
  void clear() { llama_memory_clear(llama_get_memory(context), false); }
};

static void time_job(llama_model *model, int sequences, int length) {
  Session session(model, sequences, length);
  double prefill = 0, decode = 0;
  for (int round = 0; round < 2; round++) {
    session.clear();
    double start = now();
    for (int i = 0; i < sequences * length; i++)
      session.add(rand() % 30000, i % length, i / length, i % length == length - 1);
    session.run();
    prefill = sequences * length / (now() - start);

    start = now();
    for (int step = 0; step < GENERATED; step++) {
      for (int i = 0; i < sequences; i++) session.add(rand() % 30000, length + step, i, true);
      session.run();
    }
    decode = sequences * GENERATED / (now() - start);
  }
  printf("%f %f\n", prefill, decode);
}

static double log_probability(const float *logits, int vocab, int token) {
  const double largest = *std::max_element(logits, logits + vocab);
  double sum = 0;
  for (int i = 0; i < vocab; i++) sum += std::exp(logits[i] - largest);
  return logits[token] - largest - std::log(sum);
}

static void score_lines(llama_model *model, bool in_one_batch) {
  Session session(model, 1, CHUNK);
  const int vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));
  for (std::string line; std::getline(std::cin, line); printf("\n"), session.clear()) {
    std::istringstream numbers(line);
    int prompt;
    numbers >> prompt;
    const std::vector<int> tokens(std::istream_iterator<int>(numbers), {});
    const int inputs = tokens.size() - 1;
    for (int first = 0, end; first < inputs; first = end) {
      end = std::min(first + CHUNK, in_one_batch ? inputs : std::max(prompt, first + 1));
      for (int i = first; i < end; i++) session.add(tokens[i], i, 0, i >= prompt - 1);
      session.run();
      for (int i = std::max(first, prompt - 1); i < end; i++) {
        const float *logits = llama_get_logits_ith(session.context, i - first);
        printf("%f ", log_probability(logits, vocab, tokens[i + 1]));
      }
    }
  }
}

int main(int argc, char **argv) {
  llama_log_set(
      [](ggml_log_level level, const char *text, void *) {
        if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
      },
      nullptr);
  ggml_backend_load_all();
  llama_backend_init();
  auto params = llama_model_default_params();
  params.n_gpu_layers = -1;
  llama_model *model = argc > 1 ? llama_model_load_from_file(argv[1], params) : nullptr;
  if (!model) return 1;
  if (argc == 2) {
    Session session(model, 1, 1);
    session.add(1, 0, 0, true);
    session.run();
  }
  if (argc == 3) score_lines(model, std::string(argv[2]) == "prefill");
  for (int i = 2; i + 1 < argc; i += 2) time_job(model, atoi(argv[i]), atoi(argv[i + 1]));
}
