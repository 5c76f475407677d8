"""Trains the tiny drafters of `tests/data/drafters`, and records what they propose."""

import json
import random
from pathlib import Path

import safetensors.torch
import torch
import transformers
from support import GEMMA_4, SHAPE, VOCAB, add_greedy_token, unanswered
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

DATA = Path(__file__).parent.parent / "data"
DEPTH, ANSWER = 3, 24
SYMBOLS = 20
PREDICTING = SHAPE | {
    "vocab_size": 256,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "tie_word_embeddings": True,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}


def pattern(count, length, rng):
    """Each letter follows from the two before it, so a drafter needs more than the latest."""
    table = random.Random(0)
    rows = [table.sample(range(SYMBOLS), SYMBOLS) for _ in range(SYMBOLS)]
    lines = [[rng.randrange(SYMBOLS), rng.randrange(SYMBOLS)] for _ in range(count)]
    for line in lines:
        while len(line) < length:
            line.append(rows[line[-1]][line[-2]])
    return torch.tensor(lines)[:, :length] + ord("a")


class Head(torch.nn.Module):
    """Qwen3.5's, which `transformers` leaves out. Its input at a position is the token there, and
    the hidden state of the position before."""

    def __init__(self, config):
        super().__init__()
        width = config.hidden_size
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            qwen.Qwen3_5RMSNorm(width, config.rms_norm_eps) for _ in range(3)
        )
        full = config.layer_types.index("full_attention")
        self.layers = torch.nn.ModuleList([qwen.Qwen3_5DecoderLayer(config, full)])

    def forward(self, model, tokens, before):
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(tokens))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(before)], -1))
        length = tokens.shape[1]
        angles = model.model.rotary_emb(x, torch.arange(length).expand(3, 1, -1))
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        return self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=mask))


def shifted(hidden):
    return torch.nn.functional.pad(hidden, (0, 0, 1, 0))[:, :-1]


def train(parameters, steps, loss):
    optimizer = torch.optim.AdamW(parameters, 1e-2, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1)
        optimizer.step()
        schedule.step()


def surprise(logits, tokens):
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), tokens.flatten())


def best(logits):
    """The likeliest token, and its log-probability."""
    logprob, token = logits.flatten().double().log_softmax(-1).max(-1)
    return int(token), round(float(logprob), 4)


def make_predicting_model(folder):
    config = transformers.Qwen3_5TextConfig(**PREDICTING, attn_implementation="eager")
    model, head, rng = transformers.Qwen3_5ForCausalLM(config), Head(config), random.Random(1)

    def model_loss():
        tokens = pattern(16, 64, rng)
        return surprise(model(tokens[:, :-1]).logits[:, 1:], tokens[:, 2:])

    def head_loss():
        tokens, total = pattern(16, 64, rng), 0
        with torch.no_grad():
            hidden = model.model(tokens).last_hidden_state
        for _ in range(2):
            hidden = head(model, tokens, shifted(hidden))
            total += surprise(model.lm_head(hidden)[:, 2:-1], tokens[:, 3:])
        return total

    train(model.parameters(), 300, model_loss)
    # It stops while it is still wrong now and then.
    train(head.parameters(), 110, head_loss)
    model.bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors |= {f"mtp.{name}": values for name, values in head.bfloat16().state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model = transformers.Qwen3_5ForCausalLM.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32
    )
    head.float()

    def propose(tokens):
        tokens = torch.tensor([tokens])
        before = shifted(model.model(tokens).last_hidden_state)
        for _ in range(DEPTH):
            hidden = head(model, tokens, before)[:, -1:]
            yield (proposal := best(model.lm_head(hidden)))
            tokens = torch.cat([tokens, torch.tensor([proposal[:1]])], 1)
            before = torch.cat([before, hidden], 1)

    prompts = [pattern(1, length, rng)[0].tolist() for length in (2, 5, 15, 17, 32, 37)]
    record(folder / "expected.jsonl", [answer(model, prompt) for prompt in prompts], propose)


@torch.no_grad()
def answer(model, prompt):
    line = unanswered(prompt)
    for _ in range(ANSWER):
        add_greedy_token(line, model(torch.tensor([prompt + line["tokens"]])).logits)
    return line


@torch.no_grad()
def record(path, lines, propose):
    """Adds the proposals that follow each token of each answer."""
    for line in lines:
        prompt, tokens = line["prompt_tokens"], line["tokens"]
        line["proposals"] = [list(propose(prompt + tokens[: at + 1])) for at in range(len(tokens))]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def assistant_config(clusters):
    own = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    own |= {"layer_types": ["sliding_attention", "full_attention"], "num_kv_shared_layers": 2}
    own |= {"vocab_size_per_layer_input": 0, "hidden_size_per_layer_input": 0}
    text = SHAPE | GEMMA_4 | own | {"use_double_wide_mlp": False, "model_type": "gemma4_text"}
    return transformers.Gemma4AssistantConfig(
        text_config=text,
        backbone_hidden_size=SHAPE["hidden_size"],
        use_ordered_embeddings=clusters,
        # The vocabulary's size is a prime.
        num_centroids=VOCAB,
        centroid_intermediate_top_k=100,
        attn_implementation="eager",
    )


def make_assistants(folder):
    """One learns some of `tiny-gemma4`'s answers by heart, and its twin also has clusters."""
    target = DATA / "tiny-gemma4"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        target, attn_implementation="eager", dtype=torch.float32
    ).requires_grad_(False)
    lines = [json.loads(line) for line in (target / "expected.jsonl").read_text().splitlines()]

    def chain(assistant, tokens, given=None):
        """The logits of each proposal. It goes on from the `given` tokens, or else its own."""
        known = model.model(
            torch.tensor([tokens[:-1]]), return_shared_kv_states=True, use_cache=False
        )
        hidden, token = known.last_hidden_state[:, -1:], tokens[-1]
        for depth in range(DEPTH if given is None else len(given)):
            output = assistant(
                inputs_embeds=torch.cat(
                    [model.model.embed_tokens(torch.tensor([[token]])), hidden], -1
                ),
                position_ids=torch.tensor([[len(tokens) - 1]]),
                shared_kv_states=known.shared_kv_states,
            )
            yield output.logits
            hidden = output.last_hidden_state
            token = best(output.logits)[0] if given is None else given[depth]

    plain, rng = transformers.Gemma4AssistantForCausalLM(assistant_config(False)), random.Random(2)

    def loss():
        total = 0
        for line in lines:
            at = rng.randrange(1, len(line["tokens"]) - 1)
            given = line["tokens"][at : at + 2]
            logits = chain(plain, line["prompt_tokens"] + line["tokens"][:at], given)
            total += surprise(torch.cat(list(logits)), torch.tensor(given))
        return total

    train(plain.parameters(), 60, loss)
    clustered = transformers.Gemma4AssistantForCausalLM(assistant_config(True))
    clustered.load_state_dict(plain.state_dict(), strict=False)
    clustered.masked_embedding.token_ordering.copy_(torch.randperm(VOCAB))
    for name, assistant in [("assistant", plain), ("assistant-clusters", clustered)]:
        assistant.bfloat16().save_pretrained(folder / name)
        (folder / name / "generation_config.json").unlink()
        assistant = type(assistant).from_pretrained(
            folder / name, attn_implementation="eager", dtype=torch.float32
        )

        def propose(tokens, assistant=assistant):
            for logits in chain(assistant, tokens):
                # The tokens of other clusters get a logit below all that were scored.
                is_unscored = (logits == logits.min()) & assistant.config.use_ordered_embeddings
                yield best(logits.masked_fill(is_unscored, -torch.inf))

        record(folder / name / "expected.jsonl", lines, propose)


if __name__ == "__main__":
    torch.manual_seed(0)
    make_predicting_model(DATA / "drafters" / "qwen3.5")
    make_assistants(DATA / "drafters")
